"""The class table: built from a file's categories, and matched to another table by name."""

import collections
import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.checks.problems import Problems
from detkit.data.formats.json_file import as_id
from detkit.data.split import Split
from detkit.errors import InputError, suggest
from detkit.structures import Category

Key = int | str | None  # a category id as annotations give it

_BACKGROUNDS = ("background", "bg")


def normalize_name(name: str) -> str:
    """Return `name` in a form that ignores letter case, Unicode form, underscores and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def as_text(value: Any) -> str:
    """Return `value` as a string that can be encoded as UTF-8."""
    # JSON can hold half of a surrogate pair, which no file or terminal can.
    return str(value).encode(errors="replace").decode()


def make_class_table(
    entries: list[Any], used: Mapping[Key, int], file: Path, problems: Problems
) -> tuple[list[Category], dict[Key, int]]:
    """Return the classes sorted by id, and the label (class index) of each category id.

    `entries` are the file's categories, and `used` counts the annotations of each id. Unused
    placeholders, such as a background or a supercategory, are dropped; repeated names are merged.
    """
    names = _read_names(entries, file, problems)
    if not names:
        names = {key: "object" if key is None else f"class {key}" for key in used}
        problems.add(file, "category_unnamed", names.values(), len(names))
    parent_of = {as_id(entry["id"]): as_text(entry.get("supercategory")) for entry in entries}
    parents = set(parent_of.values())
    used_names = {names[key] for key in used if key in names}

    table: dict[str, Category] = {}
    labels: dict[Key, str] = {}
    total = sum(used.values())
    spare_id = max((key for key in names if isinstance(key, int)), default=0) + 1
    for key in sorted(names, key=lambda key: (0, key) if isinstance(key, int) else (1, 0)):
        name = names[key]
        is_placeholder = normalize_name(name) in _BACKGROUNDS or name in used_names
        # COCO's `person` is its own supercategory, as is a Roboflow class named like its project.
        is_parent = name in parents and parent_of.get(key) != name
        if key not in used and (is_placeholder or is_parent):
            problems.add(file, "category_placeholder", [f"{name}, id {key}"])
            continue
        is_stray = used.get(key) == 1 and total >= 20
        if is_stray and (normalize_name(name) in _BACKGROUNDS or is_parent):
            problems.add(file, "category_stray", [f"{name}, id {key}"])
        if name in table:
            problems.add(file, "category_repeated", [f"{name}, id {key}"])
        else:
            table[name] = Category(key if isinstance(key, int) else spare_id + len(table), name)
            if isinstance(key, str):
                problems.add(file, "category_ids_replaced", [f"{key} is {table[name].id}"])
        labels[key] = name
    order = {name: label for label, name in enumerate(table)}
    by_key = {key: order[name] for key, name in labels.items()}
    if len(table) == 1 and None not in by_key:
        by_key[None] = 0  # with one class, an annotation need not name it
        problems.add(file, "category_missing", table, used.get(None, 0))
    return list(table.values()), by_key


def _read_names(entries: list[Any], file: Path, problems: Problems) -> dict[Key, str]:
    names: dict[Key, str] = {}
    for position, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise InputError(f"{file}: category {position} must be an object with 'id' and 'name'.")
        key = as_id(entry.get("id"))
        name = "" if entry.get("name") is None else as_text(entry["name"]).strip()
        if key is None:
            raise InputError(f"{file}: category {position} ('{name}') has no usable 'id'.")
        if not name:
            name = f"class {key}"
            problems.add(file, "category_unnamed", [name])
        if key in names:
            if names[key] != name:
                raise InputError(
                    f"{file}: category id {key} is used for both '{names[key]}' and '{name}'. "
                    "Give each class its own id."
                )
            problems.add(file, "category_repeated", [f"{name}, id {key}"])
        names[key] = name
    return names


def match_classes(
    classes: Sequence[Category], table: Sequence[Category], by_id: bool = True
) -> dict[int, int]:
    """Map each label of `classes` to the label of the class with the same name in `table`.

    Labels without a match are omitted. With `by_id`, an unnamed class of `table` ("class 7") is
    matched by its id.
    """
    exact = {category.name: label for label, category in enumerate(table)}
    folded = collections.defaultdict(list)
    for label, category in enumerate(table):
        folded[normalize_name(category.name)].append(label)
    matches = {}
    for label, (id, name) in enumerate(classes):
        unnamed = exact.get(f"class {id}") if by_id else None
        for found in (exact.get(name), _only(folded, normalize_name(name)), unnamed):
            if found is not None:
                matches[label] = found
                break
    return matches


def _only(groups: Mapping[str, list[int]], key: str) -> int | None:
    return groups[key][0] if len(groups.get(key, ())) == 1 else None


def join_classes(tables: Sequence[Sequence[Category]]) -> list[Category]:
    """Return the classes of all `tables`, each name once. One keeps its id if that is free."""
    joined = list(tables[0])
    for table in tables[1:]:
        matches, ids = match_classes(table, joined, by_id=False), {own.id or 0 for own in joined}
        for label, (id, name) in enumerate(table):
            if label not in matches:
                id = max(ids) + 1 if id is None or id in ids else id
                ids.add(id)
                joined.append(Category(id, name))
    return joined


def with_classes_of(split: Split, other: Split) -> Split:
    """Return `split` with the classes that only `other` has, after its own."""
    classes, points = join_classes([split.classes, other.classes]), split.keypoints
    if points:
        points = points._replace(by_class={c.name: [] for c in classes} | points.by_class)
    return dataclasses.replace(split, classes=classes, keypoints=points)


def remap_classes(split: Split, table: Sequence[Category], problems: Problems) -> Split:
    """Return `split` with the labels of `table`, keeping the category ids of its own file.

    A class that the file does not list gets the id None, unless the file lists none at all.
    Labels without ids of their own take those of `table`.
    """
    keeps_ids = bool(split.classes) and split.has_class_ids
    matches = match_classes(split.classes, table, by_id=split.has_class_ids)
    present = np.bincount(split.objects["label"], minlength=len(split.classes))
    classes = [Category(None if keeps_ids else id, name) for id, name in table]
    for label, category_in_file in reversed(list(enumerate(split.classes))):
        if label in matches:
            other = table[matches[label]].name
            if keeps_ids:
                name = category_in_file.name if other.startswith("class ") else other
                classes[matches[label]] = Category(category_in_file.id, name)
            if other != category_in_file.name and normalize_name(other) == normalize_name(
                category_in_file.name
            ):
                problems.add(
                    split.file, "category_respelt", [f"'{category_in_file.name}' is '{other}'"]
                )
            elif other != category_in_file.name:
                example = f"'{category_in_file.name}' is '{other}'"
                problems.add(split.file, "category_by_id", [example])
        elif present[label]:
            hint = suggest(category_in_file.name, [category.name for category in table])
            problems.add(split.file, "class_unknown", [f"'{category_in_file.name}'. {hint}"])
    labels = np.array([matches.get(label, -1) for label in range(len(split.classes))], np.int32)
    objects = split.objects.copy()
    objects["label"] = labels[objects["label"]]
    return dataclasses.replace(split, classes=classes, objects=objects[objects["label"] >= 0])
