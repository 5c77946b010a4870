"""Joins the splits of several roots or label files into one, with their classes matched by name."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detkit.data.attributes import Column
from detkit.data.checks.problems import Problems
from detkit.data.classes import join_classes, match_classes, normalize_name
from detkit.data.formats.coco_keypoints import disjoint_pairs
from detkit.data.masks import Segmentations
from detkit.data.split import Keypoints, Split, string_array
from detkit.structures import Category


def join_splits(splits: Sequence[Split], places: Sequence[Path], problems: Problems) -> Split:
    """Return one split with the images of all `splits`, in their order and with ids from 1.

    A name that several of them use gets the end of its split's entry in `places` as a folder.
    """
    if len(splits) == 1:
        return splits[0]
    classes = join_classes([split.classes for split in splits])
    first_images = np.cumsum([0, *map(len, splits)])
    first_rows = np.cumsum([0, *(len(split.shapes) for split in splits)])
    objects = [split.objects.copy() for split in splits]
    labels = [_labels_in(classes, split, problems) for split in splits]
    for own, label_of, image, row in zip(objects, labels, first_images, first_rows, strict=False):
        own["label"] = label_of[own["label"]]
        own["image"] += image
        own["row"] += row
    if any(split.has_masks for split in splits):
        for split in (own for own in splits if not own.has_masks):
            problems.add(split.file, "mask_missing", [], len(split.non_crowd))
    ids = [split.annotation_ids for split in splits if split.annotation_ids is not None]
    return Split(
        Path(" + ".join(dict.fromkeys(str(split.file) for split in splits))),
        classes,
        ids=string_array([str(id) for id in range(1, first_images[-1] + 1)]),
        names=string_array(_distinct_names(splits, places)),
        aliases=np.concatenate([split.aliases for split in splits]),
        paths=np.concatenate([split.paths for split in splits]),
        sizes=np.concatenate([split.sizes for split in splits]),
        objects=np.concatenate(objects),
        shapes=Segmentations.concatenate([split.shapes for split in splits]),
        image_folder="",
        keypoints=_join_keypoints(splits, labels, classes),
        attributes=_join_attributes(splits, first_rows),
        annotation_ids=np.concatenate(ids) if ids else None,
        ignores_exif=any(split.ignores_exif for split in splits),
        format="+".join(dict.fromkeys(split.format for split in splits)),
        has_class_ids=False,
        parts=tuple(split.file for split in splits),
    )


def _labels_in(classes: list[Category], split: Split, problems: Problems) -> np.ndarray:
    """Return the label in `classes` of each of the split's own, as [K]."""
    matches = match_classes(split.classes, classes, by_id=False)
    pairs = [(own.name, classes[matches[label]].name) for label, own in enumerate(split.classes)]
    respelt = [f"'{own}' is '{other}'" for own, other in pairs if own != other]
    problems.add(split.file, "category_respelt", respelt, len(respelt))
    return np.array(list(matches.values()), np.int32)


def _distinct_names(splits: Sequence[Split], places: Sequence[Path]) -> list[str]:
    """Prefix only the names that repeat, so that a held-out list outlives a further root."""
    names = [split.names.tolist() for split in splits]
    uses = collections.Counter(itertools.chain.from_iterable(map(set, names)))
    for depth in range(1, max(len(place.parts) for place in places) + 1):
        prefixes = ["/".join(place.parts[-depth:]).lstrip("/") for place in places]
        if len(set(prefixes)) == len(set(places)):
            break
    return [
        f"{prefix}/{name}" if uses[name] > 1 else name
        for prefix, own in zip(prefixes, names, strict=True)
        for name in own
    ]


def _join_keypoints(
    splits: Sequence[Split], labels: list[np.ndarray], classes: list[Category]
) -> Keypoints | None:
    names: list[str] = []
    by_class: dict[str, dict[str, None]] = {category.name: {} for category in classes}
    blocks, edges, flips = [], [], []
    for split, label_of in zip(splits, labels, strict=True):
        if (own := split.keypoints) is None:
            return None
        known = {normalize_name(name): name for name in names} | {name: name for name in names}
        renamed = {n: known.get(n) or known.get(normalize_name(n), n) for n in own.names}
        names = list(dict.fromkeys([*names, *renamed.values()]))
        blocks.append((own.points, [names.index(name) for name in renamed.values()]))
        edges += [(renamed[first], renamed[last]) for first, last in own.edges]
        flips += [(renamed[first], renamed[last]) for first, last in own.flip_pairs or ()]
        for category, label in zip(split.classes, label_of, strict=True):
            listed = map(renamed.__getitem__, own.by_class[category.name])
            by_class[classes[label].name] |= dict.fromkeys(listed)
    points = [np.zeros((len(block), len(names), 3)) for block, _ in blocks]
    for wide, (block, columns) in zip(points, blocks, strict=True):
        wide[:, columns] = block
    has_flips = any(split.keypoints and split.keypoints.flip_pairs is not None for split in splits)
    return Keypoints(
        names,
        np.concatenate(points),
        [list(edge) for edge in dict.fromkeys(edges)],
        {name: list(listed) for name, listed in by_class.items()},
        list(range(len(names))),
        flip_pairs=disjoint_pairs(flips) if has_flips else None,
    )


def _join_attributes(splits: Sequence[Split], first_rows: np.ndarray) -> dict[str, Column]:
    found = collections.defaultdict(list)
    for split, first in zip(splits, first_rows, strict=False):
        for name, column in split.attributes.items():
            found[name].append(column._replace(rows=column.rows + first))
    return {name: _join_columns(columns) for name, columns in found.items()}


def _join_columns(columns: list[Column]) -> Column:
    values = list(dict.fromkeys(value for column in columns for value in column.values))
    code_of = {value: code for code, value in enumerate(values)}
    codes = [np.array([code_of[value] for value in own.values])[own.codes] for own in columns]
    rows = np.concatenate([column.rows for column in columns])
    return Column(rows, np.concatenate(codes), values, any(own.has_numbers for own in columns))
