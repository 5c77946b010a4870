"""Reads the keypoints of a COCO file into one array."""

import array
import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema.keypoints import numbered_points
from detkit.data.classes import Key, as_text
from detkit.data.formats.json_file import as_id, as_number
from detkit.data.masks import MAX_COORDINATE
from detkit.data.split import Keypoints
from detkit.errors import InputError
from detkit.structures import Category

MAX_POINTS = 1000
Report = Callable[[str, np.ndarray], None]  # a kind of problem, and the annotations [A] it is in


class KeypointReader:
    """Listens in on the annotations as they are read, so that other models pay nothing for it."""

    def __init__(self) -> None:
        self._values, self._lengths = array.array("d"), array.array("q")
        self._odd_layout: list[int] = []

    def watch(self, entries: Iterable[Any]) -> Iterator[Any]:
        for entry in entries:
            yield entry  # whoever takes it refuses all but objects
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
    ) -> Keypoints:
        """`labels` [A] are the annotations'. Classes share the points that have the same name."""
        lengths = np.array(self._lengths, np.int64)
        values, starts = np.array(self._values), lengths.cumsum() - lengths
        entries: dict[int, Any] = {}
        for entry in categories:
            if entry.get("keypoints") or entry.get("skeleton"):
                entries.setdefault(label_of.get(as_id(entry.get("id")), -1), entry)
        own = [
            _names(entries.get(label, {}), lengths[labels == label], category.name, file)
            for label, category in enumerate(classes)
        ]
        names = list(dict.fromkeys(name for listed in own for name in listed))
        if len(names) > MAX_POINTS:
            raise InputError(f"{file} has {len(names):,} kinds of keypoint; {MAX_POINTS:,} may be.")

        points = np.zeros((len(lengths), len(names), 3))
        unread, is_odd = lengths > 0, np.isin(np.arange(len(lengths)), self._odd_layout)
        for label, listed in enumerate(own):
            columns = [names.index(name) for name in listed]
            for width in (3, 2) if listed else ():
                rows = np.flatnonzero((labels == label) & (lengths == width * len(listed)))
                block = values[starts[rows, None] + np.arange(width * len(listed))]
                block = block.reshape(len(rows), len(listed), width)
                if width == 2:  # a point that is not labelled is then at 0, 0
                    block = np.dstack([block, 2 * block.any(2)])
                    is_odd[rows] = True
                points[rows[:, None], columns], unread[rows] = block, False
        is_sound = (np.abs(points) <= MAX_COORDINATE).all(2)
        is_damaged = unread | (~is_sound & (points[..., 2] != 0)).any(1)
        report("keypoints_layout", is_odd & ~is_damaged)
        report("keypoints_invalid", is_damaged)
        points[~is_sound | ~(points[..., 2] > 0)] = 0

        edges = [e for at, listed in enumerate(own) for e in _edges(entries.get(at, {}), listed)]
        by_class = {category.name: listed for category, listed in zip(classes, own, strict=True)}
        distinct = [list(edge) for edge in dict.fromkeys(edges)]
        return Keypoints(names, points, distinct, by_class, list(range(len(names))))


def _flatten(given: Any) -> list[float]:
    """Takes numbers as text, and a list for each point."""
    parts = given if isinstance(given, list) else [math.nan]
    return [as_number(v) for part in parts for v in (part if isinstance(part, list) else [part])]


def _names(category: Any, lengths: np.ndarray, name: str, file: Path) -> list[str]:
    """The category's own, or else numbers for as many as most of its annotations have."""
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


def _edges(category: Any, names: list[str]) -> list[tuple[str, str]]:
    """COCO counts the ends of an edge from 1, and some tools from 0. Only pictures use them."""
    listed = category.get("skeleton")
    pairs = [p for p in listed if isinstance(p, list)] if isinstance(listed, list) else []
    ends = [(as_id(pair[0]), as_id(pair[1])) for pair in pairs if len(pair) == 2]
    first = 0 if any(0 in pair for pair in ends) else 1
    known: dict[Key, str] = {name: name for name in names}
    known |= dict(enumerate(names, first))
    return [(known[a], known[b]) for a, b in ends if a in known and b in known]
