"""Turns masks into polygons that have exactly their pixels.

A ring is [P, 2] of x and y, and runs along the pixels' edges. Formats without holes get them by a
bridge: a cut of no width to the outer ring and back.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data import rasterizing
from detkit.ops.masks import MaskPatch, decode_rle


def trace(patch: MaskPatch) -> list[list[np.ndarray]]:
    """Return each 8-connected part of a mask as its outer ring, followed by those of its holes.

    On the screen, outer rings run clockwise and holes the other way.
    """
    padded = np.pad(patch.pixels, 1)
    parts: dict[int, list[np.ndarray]] = {}
    # For each upright pixel edge on a ring, the number of its part.
    owners = np.full(padded.shape, -1, np.int32)
    for number, ring in enumerate(_rings(padded)):
        x, y = ring[0]
        is_hole = not padded[y + 1, x + 1]
        if is_hole:  # the next edge to its left is of the same part, and was met before
            number = int(owners[y, np.flatnonzero(owners[y, :x] >= 0)[-1]])
        for (x, start), (_, end) in zip(ring[1::2], np.roll(ring[::2], -1, 0), strict=True):
            owners[min(start, end) : max(start, end), x] = number
        placed = ring + np.array([patch.left, patch.top])
        parts.setdefault(number, []).append(placed[::-1] if is_hole else placed)
    return list(parts.values())


def _rings(padded: np.ndarray) -> list[np.ndarray]:
    """Return the rings from top to bottom. Each starts at its top left, and goes right."""
    top_left, top_right = padded[:-1, :-1], padded[:-1, 1:]
    low_left, low_right = padded[1:, :-1], padded[1:, 1:]
    is_diagonal = (top_left == low_right) & (top_right == low_left) & (top_left != top_right)
    y, x = np.nonzero((top_left ^ top_right ^ low_left ^ low_right) | is_diagonal)
    y, x = (own.repeat(1 + is_diagonal[y, x]) for own in (y, x))  # two rings turn there
    # Corners pair off along each row, and along each column. That gives all edges.
    corners = np.arange(len(x))
    by_column = np.lexsort((np.where(top_left[y, x], -corners, corners), y, x))
    below_or_above = by_column[by_column.argsort() ^ 1].tolist()
    rings, points, is_free = [], np.stack([x, y], axis=1), [True] * len(x)
    for corner in range(0, len(x), 2):
        path = []
        while is_free[corner]:
            path += [corner, corner ^ 1]
            is_free[corner] = is_free[corner ^ 1] = False
            corner = below_or_above[corner ^ 1]
        if path:
            rings.append(points[path])
    return rings


def bridge(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return one ring whose even-odd fill is that of all `rings`, each joined to the first."""
    main = rings[0]
    detours: dict[int, list[np.ndarray]] = collections.defaultdict(list)  # by point of `main`
    for ring in rings[1:]:
        entry = _nearest(ring, main[_nearest(main, ring[0])])
        at = _nearest(main, ring[entry])
        detours[at] += [ring[entry:], ring[: entry + 1], main[at : at + 1]]
    pieces, start = [], 0
    for at in sorted(detours):
        pieces += [main[start : at + 1], *detours[at]]
        start = at + 1
    return np.concatenate([*pieces, main[start:]])


def _nearest(ring: np.ndarray, point: np.ndarray) -> int:
    return int(np.square(ring - point).sum(1).argmin())


def patch_of(rle: dict[str, Any]) -> MaskPatch:
    """Decode a compressed RLE inside its box alone."""
    left, top, width, height = map(int, coco_mask.toBbox(rle))
    counts = rle["counts"]
    runs = decode_rle(counts if isinstance(counts, str) else counts.decode("ascii"))
    boxes = rasterizing.run_rectangles(runs, rle["size"][0]) - (left, top, left, top)
    return MaskPatch(rasterizing.rectangle_footprint(boxes, (height, width)), top, left)


def as_rings(segmentation: Any) -> list[np.ndarray]:
    """Return a COCO polygon or RLE as rings whose union is the mask."""
    if isinstance(segmentation, dict):
        return [bridge(part) for part in trace(patch_of(segmentation))]
    return [np.reshape(ring, (-1, 2)) for ring in segmentation]


def as_one_ring(segmentation: Any, height: int, width: int) -> np.ndarray | None:
    """Return a COCO polygon or RLE as a single ring, or None if it has no pixel."""
    rings = as_rings(segmentation)
    if len(rings) > 1 and not isinstance(segmentation, dict):
        union = rasterizing.encode(segmentation, height, width)
        if rasterizing.encode([bridge(rings).ravel().tolist()], height, width) != union:
            rings = as_rings(union)  # where rings overlap, they would cancel
    return bridge(rings) if rings else None
