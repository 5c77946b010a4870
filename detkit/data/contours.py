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
from detkit.ops.masks import MaskPatch, MaskRuns

_HAIR = 2**-7  # of a pixel
_HARMLESS_TOLERANCE = 0.3  # the centre of a pixel is at least 0.35 from such an outline
_STRAY_PER_THICKNESS, _MIN_THICKNESS, _FEW_POINTS = 0.03, 1.5, 12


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


def open_pinches(rings: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a traced part's rings as floats, and parted by a hair where they meet at a corner.

    A GIS takes a ring that touches itself as invalid.
    """
    points = np.concatenate(rings)
    _, index, counts = np.unique(points @ [1, 1 << 32], return_inverse=True, return_counts=True)
    # Both rings turn around a background pixel there, and each moves into its own.
    inward = np.concatenate(
        [sum(np.sign(np.roll(ring, shift, 0) - ring) for shift in (1, -1)) for ring in rings]
    )
    moved = points + _HAIR * inward * (counts[index] > 1)[:, None]
    return np.split(moved, np.cumsum([len(ring) for ring in rings[:-1]]))


def simplify(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a traced ring with fewer points, that strays by at most `tolerance` pixels.

    It strays less on a small or thin shape, so that about 99% of the pixels stay right.
    """
    following = np.roll(ring, -1, 0)
    area = abs((ring[:, 0] * following[:, 1] - ring[:, 1] * following[:, 0]).sum()) / 2
    lengths = np.abs(following - ring).sum(1)
    thickness = area / lengths.sum()
    if tolerance == 0 or thickness < _MIN_THICKNESS or len(ring) <= _FEW_POINTS:
        return ring
    # Through the middles of the pixels' edges, a staircase is a straight line.
    half = np.sign(following - ring) / 2
    points = np.stack([ring + half, following - half], 1).reshape(-1, 2)
    limit = min(tolerance, max(_HARMLESS_TOLERANCE, _STRAY_PER_THICKNESS * thickness))
    return _douglas_peucker(np.vstack([points, points[:1]]), limit)[:-1]


def _douglas_peucker(points: np.ndarray, tolerance: float) -> np.ndarray:
    kept, spans = [0], [(0, len(points) - 1)]
    line = points @ np.array([1, 1j])
    while spans:
        first, last = spans.pop()
        offsets, chord = line[first : last + 1] - line[first], line[last] - line[first]
        along = (offsets / chord).real.clip(0, 1) if chord else 0
        distances = np.abs(offsets - along * chord)
        if distances[farthest := int(distances.argmax())] > tolerance:
            spans += [(first + farthest, last), (first, first + farthest)]
        else:
            kept.append(last)
    return points[kept]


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
    runs = MaskRuns.from_rle({"counts": counts if isinstance(counts, str) else counts.decode()})
    return runs.crop(rle["size"][0], (left, top, left + width, top + height))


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
