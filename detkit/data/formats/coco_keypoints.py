"""Reads the keypoints of a COCO file into one array."""

import array
import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema.keypoints import numbered_points
from detkit.data.checks.problems import Problems
from detkit.data.classes import Key, as_text
from detkit.data.formats.json_file import as_id, as_number
from detkit.data.masks import MAX_COORDINATE
from detkit.data.split import Keypoints
from detkit.errors import InputError
from detkit.structures import Category

MAX_POINTS = 1000
Report = Callable[[str, np.ndarray], None]  # takes a problem kind and a mask [A] of annotations


class KeypointReader:
    """Collects keypoints while a COCO file's annotations are read.

    It wraps the stream of annotations, so that models without keypoints pay nothing for it.
    """

    def __init__(self) -> None:
        self._values, self._lengths = array.array("d"), array.array("q")
        self._odd_layout: list[int] = []

    def watch(self, entries: Iterable[Any]) -> Iterator[Any]:
        """Yield `entries` unchanged, and record the keypoints of each."""
        for entry in entries:
            yield entry  # the consumer raises unless it is a dict
            given, before = entry.get("keypoints") or [], len(self._values)
            try:
                self._values.fromlist(given)
            except (TypeError, OverflowError):
                self._odd_layout.append(len(self._lengths))
                self._values.fromlist(_flatten(given))
            self._lengths.append(len(self._values) - before)

    def finish(
        self,
        categories: list[Any],
        classes: Sequence[Category],
        label_of: Mapping[Key, int],
        labels: np.ndarray,
        file: Path,
        report: Report,
        problems: Problems,
    ) -> Keypoints:
        """Return the recorded keypoints, and report those that are malformed.

        `labels` [A] holds each annotation's class. Classes share the keypoints of the same name.
        """
        lengths = np.array(self._lengths, np.int64)
        values, starts = np.array(self._values), lengths.cumsum() - lengths
        entries: dict[int, Any] = {}
        for entry in categories:
            if entry.get("keypoints") or entry.get("skeleton"):
                entries.setdefault(label_of.get(as_id(entry.get("id")), -1), entry)
        class_points = [
            _names(entries.get(label, {}), lengths[labels == label], category.name, file)
            for label, category in enumerate(classes)
        ]
        names = list(dict.fromkeys(name for listed in class_points for name in listed))
        if len(names) > MAX_POINTS:
            raise InputError(
                f"{file} has {len(names):,} keypoint names; the limit is {MAX_POINTS:,}."
            )

        unnamed = [
            category.name
            for category, listed in zip(classes, class_points, strict=True)
            if listed and listed == numbered_points(len(listed))
        ]
        problems.add(file, "keypoints_unnamed", unnamed, len(unnamed))

        points = np.zeros((len(lengths), len(names), 3))
        unread, is_odd = lengths > 0, np.isin(np.arange(len(lengths)), self._odd_layout)
        for label, listed in enumerate(class_points):
            columns = [names.index(name) for name in listed]
            for width in (3, 2) if listed else ():
                rows = np.flatnonzero((labels == label) & (lengths == width * len(listed)))
                block = values[starts[rows, None] + np.arange(width * len(listed))]
                block = block.reshape(len(rows), len(listed), width)
                if width == 2:  # no visibility flags, so an unlabelled point is at 0, 0
                    block = np.dstack([block, 2 * block.any(2)])
                    is_odd[rows] = True
                points[rows[:, None], columns], unread[rows] = block, False
        is_valid = (np.abs(points) <= MAX_COORDINATE).all(2)
        is_damaged = unread | (~is_valid & (points[..., 2] != 0)).any(1)
        report("keypoints_layout", is_odd & ~is_damaged)
        report("keypoints_invalid", is_damaged)
        points[~is_valid | ~(points[..., 2] > 0)] = 0

        edges = [
            e
            for label, listed in enumerate(class_points)
            for e in _edges(entries.get(label, {}), listed, file, problems)
        ]
        by_class = {
            category.name: listed for category, listed in zip(classes, class_points, strict=True)
        }
        distinct = [list(edge) for edge in dict.fromkeys(edges)]
        flips = _flip_pairs(entries.values(), names)
        return Keypoints(names, points, distinct, by_class, list(range(len(names))), (), flips)


def disjoint_pairs(pairs: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return those of `pairs` that share no name with an earlier one."""
    kept: list[list[str]] = []
    taken: set[str] = set()
    for pair in pairs:
        if len(set(pair) - taken) == 2:
            kept.append(list(pair))
            taken.update(pair)
    return kept


def _flip_pairs(categories: Iterable[Any], names: list[str]) -> list[list[str]] | None:
    """Return the pairs of `names` in the categories' `flip_pairs`, a field that detkit adds."""
    lists = [own["flip_pairs"] for own in categories if isinstance(own.get("flip_pairs"), list)]
    pairs = (pair for listed in lists for pair in listed if isinstance(pair, list))
    known = (pair for pair in pairs if len(pair) == 2 and all(name in names for name in pair))
    return disjoint_pairs(known) if lists else None


def _flatten(given: Any) -> list[float]:
    """Return keypoints as a flat list, accepting numbers as text and one list per point."""
    parts = given if isinstance(given, list) else [math.nan]
    return [as_number(v) for part in parts for v in (part if isinstance(part, list) else [part])]


def _names(category: Any, lengths: np.ndarray, name: str, file: Path) -> list[str]:
    """Return the category's keypoint names, or numbered ones for its most common point count."""
    listed = category.get("keypoints")
    if not (listed and isinstance(listed, list)):
        whole = lengths[(lengths > 0) & (lengths % 3 == 0)].tolist()
        count = collections.Counter(whole).most_common(1)[0][0] // 3 if whole else 0
        return numbered_points(min(count, MAX_POINTS + 1))
    names = [as_text(point).strip() for point in listed]
    if len(set(names)) < len(names):
        repeated = collections.Counter(names).most_common(1)[0][0]
        raise InputError(
            f"{file}: '{name}' has two keypoints called '{repeated}'. Give each its own name."
        )
    return names


def _edges(
    category: Any, names: list[str], file: Path, problems: Problems
) -> list[tuple[str, str]]:
    """Return the skeleton as pairs of keypoint names, which only drawing uses.

    COCO counts keypoints from 1 here, and some tools from 0.
    """
    listed = category.get("skeleton")
    pairs = listed if isinstance(listed, list) else []
    ends = [(as_id(p[0]), as_id(p[1])) for p in pairs if isinstance(p, list) and len(p) == 2]
    # Only a count from 0 has a point 0, and only a count from 1 has a point K.
    uses = collections.Counter(end for pair in ends for end in pair)
    first = 0 if uses[0] > uses[len(names)] else 1
    known: dict[Key, str] = {name: name for name in names}
    known |= dict(enumerate(names, first))
    edges = [(known[a], known[b]) for a, b in ends if a in known and b in known]
    name = [as_text(category.get("name"))]
    problems.add(file, "skeleton_from_zero", name, first == 0)
    problems.add(file, "skeleton_invalid", name, len(pairs) - len(edges))
    return edges
