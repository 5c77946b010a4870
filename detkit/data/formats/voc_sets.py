"""Divides a Pascal VOC set into splits, by the lists in its `ImageSets` folder."""

import os
from pathlib import Path
from typing import NamedTuple

from detkit.data.formats.base import Listing
from detkit.data.formats.image_finder import listed_path
from detkit.data.formats.roles import ROLES
from detkit.utils.files import decode_text, read_bytes

_MAX_LIST_BYTES = 1 << 28
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names} | {"trainval": "both"}


class Gaps(NamedTuple):
    """Where a split's list and the label files disagree."""

    unknown: list[str]  # entries that have no label file
    unlisted: list[str]  # label files that are in no list; only one split has them


def _names(folder: Path | None) -> list[str]:
    try:
        return sorted(os.listdir(folder)) if folder else []  # noqa: PTH208 (pathlib is slow)
    except OSError:
        return []


def child(folder: Path, name: str) -> Path | None:
    """Return the entry of `folder` that has the lower-case `name`, in any letter case."""
    return next((folder / own for own in _names(folder) if own.lower() == name), None)


def entries(folder: Path | None, suffix: str) -> list[Path]:
    """Return the entries of `folder` that end with `suffix`, or none if it cannot be listed."""
    names = (own for own in _names(folder) if own.lower().endswith(suffix) and own[0] != ".")
    return [folder / own for own in names] if folder else []


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines of a text file that are neither blank nor comments, with their numbers."""
    lines = decode_text(read_bytes(path, _MAX_LIST_BYTES), path).splitlines()
    return [(at, line.strip()) for at, line in enumerate(lines, 1) if line.strip()[:1] not in "#"]


def read_list(path: Path, files: list[Path], role: str | None) -> Listing:
    """Return those of the label `files` that the list at `path` names."""
    by_stem: dict[str, list[tuple[str, Path]]] = {}
    for file in files:
        by_stem.setdefault(file.stem.casefold(), []).append((file.parent.name.casefold(), file))
    chosen, unknown = set(), []
    for at, line in read_lines(path):
        # An entry is a stem, or else a file's name or path, which a flag or a path may follow.
        names = [listed_path(text.casefold()) for text in (line, line.split()[0])]
        keys = ((key, name.parent.name) for name in names for key in (name.name, name.stem))
        if match := next((pair for pair in keys if pair[0] in by_stem), None):
            alike = by_stem[match[0]]
            chosen.add(next((file for folder, file in alike if folder == match[1]), alike[0][1]))
        else:
            unknown.append(f"{path.name}, line {at}: {line}")
    return Listing(role, path, sorted(chosen), Gaps(unknown, []))


def split_by_lists(root: Path, files: list[Path]) -> list[Listing]:
    """Return the splits of the label `files` of the set at `root`, or none if it has no lists.

    A set with instance masks follows `ImageSets/Segmentation`, whose images have them.
    """
    if (sets := child(root, "imagesets")) is None:
        return []
    kinds = ["segmentation", "main"] if child(root, "segmentationobject") else ["main"]
    for folder in [*(child(sets, kind) for kind in kinds), sets]:
        paths = [path for path in entries(folder, ".txt") if path.stem.lower() in _ROLE_OF]
        read = [read_list(path, files, _ROLE_OF[path.stem.lower()]) for path in paths]
        if lists := {own.role: own for own in read if own.files}:
            return _with_training_split(lists, files)
    return []


def _with_training_split(lists: dict[str | None, Listing], files: list[Path]) -> list[Listing]:
    """Take as the training split its own list, or else what the other lists leave.

    What `test` alone leaves may be test images too. It gets no role, so any `train` comes first.
    """
    both = lists.pop("both", None)
    if both and "val" not in lists:
        lists["train"] = both  # from which validation images are held out
    taken = {file for own in lists.values() for file in own.files}
    rest = [file for file in (both.files if both else files) if file not in taken]
    if rest and "train" not in lists:
        role = "train" if "val" in lists else None
        lists[role] = Listing(role, rest[0].parent, rest, both.detail if both else Gaps([], []))
        taken.update(rest)
    first = lists.get("train") or next(iter(lists.values()))
    first.detail.unlisted.extend(file.name for file in files if file not in taken)
    return [own._replace(role=role) for role, own in lists.items()]
