"""The masks of a whole data set in flat arrays: polygons and RLE, validated before use.

pycocotools' C code trusts its input, so every mask passes through here before it gets there.
"""

import array
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.data import rasterizing
from detkit.data.formats.json_file import as_number
from detkit.data.rasterizing import encode as encode
from detkit.images.decoding import MAX_PIXELS
from detkit.ops.masks import decode_rle, encode_rle
from detkit.structures import MASK_SIDE, Size

MAX_RING_POINTS = 1_000_000
MAX_COORDINATE = 1e6
# Rasterising takes time for each pixel of a polygon's outline, at whatever scale it is drawn.
MAX_OUTLINE_PIXELS, MAX_OUTLINE_SIDES = 20_000_000, 10_000  # the latter, times its longer side
_FINE_SIDE = 2 * MASK_SIDE  # polygons are rasterised at this size, then averaged 2 x 2
_LOOKUP_SIDE = 1024  # polygons are run-length encoded at this size, to look points up
_QUARTERS = np.array([0, 64, 128, 191, 255], np.uint8)

Report = Callable[[str], None]  # takes a problem kind


class SegmentationsBuilder:
    """Validates COCO `segmentation` fields one by one, and packs them into `Segmentations`."""

    def __init__(self) -> None:
        self._points = array.array("d")
        self._ring_ends = array.array("q", [0])
        self._ring_starts = array.array("q", [0])
        self._runs: dict[int, tuple[int, int, str]] = {}

    def add(self, segmentation: Any, report: Report) -> None:
        """Append one row, which stays empty if `segmentation` holds no usable mask."""
        if type(segmentation) is list:
            self._add_polygon(segmentation, report)
        elif segmentation:
            try:
                self._runs[len(self._ring_starts) - 1] = check_rle(segmentation)
            except ValueError:
                report("mask_invalid")
        self._ring_starts.append(len(self._ring_ends) - 1)

    def _add_polygon(self, rings: list[Any], report: Report) -> None:
        if rings and (type(rings[0]) is not list or len(rings[0]) < 6):
            rings = _as_rings(rings, report)
        for ring in rings:
            if type(ring) is list and ring and type(ring[0]) is list:
                ring = _as_rings(ring, report)[0]
            if type(ring) is not list or len(ring) > 2 * MAX_RING_POINTS:
                report("mask_invalid")
                continue
            if len(ring) < 6:
                if ring:
                    report("ring_short")
                continue
            if len(ring) % 2:
                report("ring_odd")
                ring = ring[:-1]
            try:
                self._points.fromlist(ring)
            except (TypeError, OverflowError):
                report("numbers_as_text")
                self._points.fromlist([as_number(value) for value in ring])
            self._ring_ends.append(len(self._points))

    def finish(self) -> "Segmentations":
        return Segmentations(
            np.frombuffer(self._points, np.float64),
            np.frombuffer(self._ring_ends, np.int64),
            np.frombuffer(self._ring_starts, np.int64),
            self._runs,
        )


def _as_rings(items: list[Any], report: Report) -> list[Any]:
    """Read a flat list of numbers, or a list of x, y pairs, as a polygon of one ring."""
    if not any(isinstance(item, list | dict) for item in items):
        ring = items
    elif len(items) > 2 and all(isinstance(item, list) and len(item) == 2 for item in items):
        ring = list(itertools.chain.from_iterable(items))
    else:
        return items if all(isinstance(item, list) for item in items) else [None]
    report("polygon_layout")
    return [ring]


def check_rle(rle: Any) -> tuple[int, int, str]:
    """Validate a COCO RLE, and return its height, width and compressed counts.

    Raises:
        ValueError: It is malformed, or its counts do not add up to its size.
    """
    try:
        height, width = (int(float(side)) for side in rle["size"])
        counts = rle["counts"]
        runs = decode_rle(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    except (TypeError, KeyError, OverflowError) as error:
        raise ValueError("it is not an RLE mask") from error
    if not (min(height, width) > 0 and height * width <= MAX_PIXELS and runs.ndim == 1):
        raise ValueError("its RLE size is invalid")
    if not (len(runs) and 0 <= runs.min() <= runs.max() <= runs.sum() == height * width):
        raise ValueError("its RLE counts do not add up to its size")
    if not isinstance(counts, str):
        counts = encode_rle(runs, height, width)["counts"]
    return height, width, counts


class Segmentations:
    """The masks of one annotation file: a row for each annotation, in the file's order."""

    def __init__(
        self,
        points: np.ndarray,
        ring_ends: np.ndarray,
        ring_starts: np.ndarray,
        runs: dict[int, tuple[int, int, str]],
    ) -> None:
        self._points, self._ring_ends, self._ring_starts = points, ring_ends, ring_starts
        rows = len(ring_starts) - 1
        self.rle_sizes = np.zeros((rows, 2), np.int32)  # zeros for a polygon
        self._counts = np.zeros(rows, np.dtypes.StringDType())
        for row, (height, width, counts) in runs.items():
            self.rle_sizes[row], self._counts[row] = (height, width), counts

    def __len__(self) -> int:
        return len(self._counts)

    @classmethod
    def concatenate(cls, parts: Sequence["Segmentations"]) -> "Segmentations":
        """Return the rows of all `parts`, in order."""
        ends, starts = (
            np.cumsum(np.concatenate([[0], *map(np.diff, offsets)]))
            for offsets in zip(*((own._ring_ends, own._ring_starts) for own in parts), strict=True)
        )
        joined = cls(np.concatenate([own._points for own in parts]), ends, starts, {})
        joined.rle_sizes[:] = np.concatenate([own.rle_sizes for own in parts])
        joined._counts[:] = np.concatenate([own._counts for own in parts])
        return joined

    def replaced(self, masks: Mapping[int, Any], rows: int) -> "Segmentations":
        """Return `rows` rows: these, but for the valid COCO segmentations, or None, in `masks`."""
        builder = SegmentationsBuilder()
        for row in range(rows):
            if row in masks or row >= len(self):
                mask = masks.get(row)
            elif self.rle_sizes[row, 0]:
                mask = self._rle(row)
            else:
                mask = [ring.ravel().tolist() for ring in self._rings(row)]
            builder.add(mask, lambda kind: None)
        return builder.finish()

    def extents(self) -> np.ndarray:
        """Return each mask's XYXY box as [rows, 4]: NaN without a mask, inf for an invalid one."""
        extents = np.full((len(self._counts), 4), np.nan)
        polygons = np.flatnonzero(np.diff(self._ring_starts))
        if len(polygons):
            starts = self._ring_ends[self._ring_starts[polygons]] // 2
            x, y = self._points[0::2], self._points[1::2]
            corners = [f.reduceat(v, starts) for f in (np.minimum, np.maximum) for v in (x, y)]
            found = np.stack(corners, axis=1)
            is_valid = (np.abs(found) <= MAX_COORDINATE).all(1, keepdims=True)
            extents[polygons] = np.where(is_valid, found, np.inf)
            counts = np.diff(starts, append=len(x))
            extents[self._too_long(polygons[is_valid[:, 0]], counts[is_valid[:, 0]], extents)] = (
                np.inf
            )
        for row in np.flatnonzero(self.rle_sizes[:, 0]).tolist():
            left, top, width, height = coco_mask.toBbox(self._rle(row))
            extents[row] = left, top, left + width, top + height
        return extents

    def _too_long(self, rows: np.ndarray, points: np.ndarray, extents: np.ndarray) -> list[int]:
        """Return those of `rows`, which have so many `points`, whose outline is past the limit."""
        sides = (extents[rows, 2:] - extents[rows, :2]).max(1)
        limits = np.minimum(MAX_OUTLINE_PIXELS, MAX_OUTLINE_SIDES * sides)
        may_be = points * sides > limits
        return [
            row
            for row, limit in zip(rows[may_be].tolist(), limits[may_be], strict=True)
            if sum(rasterizing.edge_lengths(ring).sum() for ring in self._rings(row)) > limit
        ]

    def _rectangles(self, row: int) -> np.ndarray:
        runs = decode_rle(self._counts[row])
        return rasterizing.run_rectangles(runs, int(self.rle_sizes[row, 0]))

    def _rle(self, row: int) -> dict[str, Any]:
        return {"size": self.rle_sizes[row].tolist(), "counts": self._counts[row]}

    def _rings(self, row: int) -> list[np.ndarray]:
        ends = self._ring_ends[self._ring_starts[row] : self._ring_starts[row + 1] + 1]
        return [self._points[start:end].reshape(-1, 2) for start, end in itertools.pairwise(ends)]

    def scale(self, row: int, factors: np.ndarray) -> None:
        """Multiply a polygon's x and y by `factors` [2], in place."""
        for ring in self._rings(row):
            ring *= factors

    def scale_all(self, factors: np.ndarray) -> None:
        """Multiply every polygon's x and y by its row of `factors` [rows, 2], in place."""
        counts = np.diff(self._ring_ends[self._ring_starts]) // 2
        for axis in (0, 1):
            self._points[axis::2] *= factors[:, axis].repeat(counts)

    def segmentation(self, row: int, height: int, width: int) -> Any:
        """Return the mask as a COCO polygon or RLE, for an image of this size."""
        if self.rle_sizes[row, 0]:
            return self._rle(row)
        return rasterizing.to_polygon(self._rings(row), height, width)

    def bounds(self, row: int, window: np.ndarray) -> np.ndarray | None:
        """Return the box of the mask's part inside the box `window`, or None if there is none."""
        if self.rle_sizes[row, 0]:
            return rasterizing.rectangle_bounds(self._rectangles(row), window)
        return rasterizing.polygon_bounds(self._rings(row), window)

    def footprint(self, row: int, box: np.ndarray, size: Size) -> np.ndarray:
        """Rasterise the mask inside `box` as bool `size`: each pixel that it touches.

        So a thin object stays connected at any scale.
        """
        scale = size[::-1] / (box[2:] - box[:2])
        if self.rle_sizes[row, 0]:
            boxes = (self._rectangles(row).reshape(-1, 2, 2) - box[:2]) * scale
            return rasterizing.rectangle_footprint(boxes.reshape(-1, 4), size)
        return rasterizing.polygon_footprint(
            [(r - box[:2]) * scale for r in self._rings(row)], size
        )

    def contains(self, row: int, box: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return whether each of `points` [P, 2], which lie in `box`, is inside the mask."""
        height, width = self.rle_sizes[row].tolist()
        counts = self._counts[row]
        if not height:
            height = width = _LOOKUP_SIDE
            scale = _LOOKUP_SIDE / (box[2:] - box[:2])
            rings = [(ring - box[:2]) * scale for ring in self._rings(row)]
            counts = encode(rasterizing.to_polygon(rings, height, width), height, width)["counts"]
            counts, points = counts.decode(), (points - box[:2]) * scale
        x, y = points.clip(0, (width - 1, height - 1)).astype(np.int64).T
        return np.cumsum(decode_rle(counts)).searchsorted(x * height + y, side="right") % 2 == 1

    def in_box(self, row: int, box: np.ndarray) -> np.ndarray:
        """Rasterise the mask inside `box` as uint8 [M, M]: each cell's coverage, from 0 to 255."""
        if self.rle_sizes[row, 0]:
            return runs_in_box(decode_rle(self._counts[row]), int(self.rle_sizes[row, 0]), box)
        scale = _FINE_SIDE / (box[2:] - box[:2])
        rings = [(ring - box[:2]) * scale for ring in self._rings(row)]
        rle = encode(rasterizing.to_polygon(rings, _FINE_SIDE, _FINE_SIDE), _FINE_SIDE, _FINE_SIDE)
        columns = coco_mask.decode(rle).T  # as they lie in memory
        pairs = columns[0::2] + columns[1::2]
        return _QUARTERS.take(pairs[:, 0::2] + pairs[:, 1::2]).T


def area_of(bbox: Sequence[float], segmentation: Any, size: Size) -> float:
    """Return the pixels of a mask in an image of `size`, or without one the area of the box."""
    if segmentation is None:
        return bbox[2] * bbox[3]
    return float(coco_mask.area(encode(segmentation, *size)))


def runs_in_box(runs: np.ndarray, height: int, box: np.ndarray) -> np.ndarray:
    """Rasterise uncompressed RLE counts inside `box` as uint8 [M, M], from 0 to 255.

    Only the pixels under the box, or a grid of them, are looked up: the full mask is never decoded.
    """
    ends = np.cumsum(runs)
    axes, window = [], []
    for low, high, size in ((box[0], box[2], ends[-1] // height), (box[1], box[3], height)):
        first, last = math.floor(low) - 1, math.ceil(high) + 1
        count = min(last - first, _FINE_SIDE)
        step = (last - first) / count
        axes.append((first + (np.arange(count) + 0.5) * step).astype(np.int64).clip(0, size - 1))
        window.append(((low - first) / step, (high - first) / step))
    inside = np.searchsorted(ends, axes[0] * height + axes[1][:, None], side="right") % 2
    (left, right), (top, bottom) = window
    grid = Image.fromarray((inside * 255).astype(np.uint8))
    region = (left, top, right, bottom)
    return np.asarray(grid.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR, region))
