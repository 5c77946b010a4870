"""Rasterises and clips polygons and RLE, in memory that does not depend on their coordinates.

A polygon is a list of rings [P, 2] of x and y: the union of their even-odd fills, as in COCO.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from detkit.ops.masks import MaskRuns, decode_rle
from detkit.structures import Size

# pycocotools walks along every edge, with 80 bytes for each pixel of the way. To merge rings it
# takes 4 bytes for each pixel of the image, and quadratic time. It crashes if memory runs out.
_LENGTH_AT_ONCE, _PIXELS_AT_ONCE, _RINGS_AT_ONCE = 500_000, 1 << 25, 256
_REACH = 4  # times the image's longer side: a ring that reaches further is clipped


def edge_lengths(ring: np.ndarray) -> np.ndarray:
    """Return the pixels [P] along each edge of a ring, from each point to the next."""
    return np.abs(np.diff(ring, axis=0, append=ring[:1])).max(1)


def to_polygon(rings: Sequence[np.ndarray], height: int, width: int) -> list[list[float]]:
    """Return `rings` as a COCO polygon, without the parts that lie far outside the image."""
    limit, window = _REACH * max(height, width), np.array([-2, -2, width + 2, height + 2])
    near = (ring if np.abs(ring).max() <= limit else clip_ring(ring, window) for ring in rings)
    return [ring.ravel().tolist() for ring in near if len(ring) > 2] or [[0.0] * 6]


def clip_ring(ring: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Clip a ring to the box `window` (Sutherland-Hodgman)."""
    for side, bound in enumerate(window):
        depth = (ring[:, side % 2] - bound) * (1 if side < 2 else -1)
        following, next_depth = (np.concatenate([own[1:], own[:1]]) for own in (ring, depth))
        crosses = (depth >= 0) != (next_depth >= 0)
        share = depth / np.where(crosses, depth - next_depth, 1)
        points = np.stack([ring, ring + share[:, None] * (following - ring)], axis=1)
        ring = points[np.stack([depth >= 0, crosses], axis=1)]
    return ring


def is_heavy(polygon: list[list[float]], height: int, width: int) -> bool:
    """Return whether a polygon from `to_polygon` is too much to hand to a COCO library whole."""
    if len(polygon) > 1 and (len(polygon) > _RINGS_AT_ONCE or height * width > _PIXELS_AT_ONCE):
        return True
    if sum(map(len, polygon)) * _REACH * max(height, width) <= _LENGTH_AT_ONCE:
        return False  # even if each edge were as long as it can be
    return sum(edge_lengths(np.reshape(ring, (-1, 2))).sum() for ring in polygon) > _LENGTH_AT_ONCE


def encode(segmentation: Any, height: int, width: int) -> dict[str, Any]:
    """Return a validated polygon or RLE as RLE, with the pixels that pycocotools gives it."""
    if isinstance(segmentation, dict):
        return segmentation
    if is_heavy(segmentation, height, width):
        fills = [_fill(np.reshape(ring, (-1, 2)), height, width) for ring in segmentation]
        rle = MaskRuns.union(fills).to_rle(height, width)
        return rle | {"counts": rle["counts"].encode("ascii")}
    rings = coco_mask.frPyObjects(segmentation, height, width)
    return rings[0] if len(rings) == 1 else coco_mask.merge(rings)


def _fill(ring: np.ndarray, height: int, width: int) -> MaskRuns:
    """Rasterise a long ring as the exclusive or of a fan of short ones, whose chords cancel."""
    pieces = edge_lengths(ring).cumsum() // _LENGTH_AT_ONCE
    cuts = [0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(ring)]
    changes = np.zeros(0, np.int64)
    for first, last in itertools.pairwise(cuts):
        piece = np.concatenate([ring[:1], ring[first : last + 1], ring[:1]]).ravel().tolist()
        (rle,) = coco_mask.frPyObjects([piece], height, width)
        runs = decode_rle(rle["counts"].decode("ascii"))
        changes = np.concatenate([changes, runs.cumsum()[: len(runs) // 2 * 2]])
        changes.sort(kind="stable")  # merges two sorted runs
        is_new = np.diff(changes, prepend=-1, append=-1) != 0
        changes = changes[is_new[:-1] & is_new[1:]]
    return MaskRuns(changes[0::2], changes[1::2])


def polygon_bounds(rings: Sequence[np.ndarray], window: np.ndarray) -> np.ndarray | None:
    """Return the box of a polygon's part inside the box `window`, or None if there is none."""
    # A little smaller, so that an edge which only touches it from outside does not count.
    low, high = window[:2] + 1e-6, window[2:] - 1e-6
    corners = np.array([low, (low[0], high[1]), (high[0], low[1]), high])
    points = []
    for start in rings:
        step = np.diff(start, axis=0, append=start[:1])
        step[step == 0] = 1e-30
        to_low, to_high = (low - start) / step, (high - start) / step
        enters = np.minimum(to_low, to_high).max(1, initial=0)
        leaves = np.maximum(to_low, to_high).min(1, initial=1)
        seen = enters <= leaves
        points += [start[seen] + share[seen, None] * step[seen] for share in (enters, leaves)]
        # A corner is inside if a ray from it to the left crosses an odd number of edges.
        heights = corners[:2, 1:]
        crosses = (start[:, 1] > heights) != (np.append(start[1:, 1], start[0, 1]) > heights)
        at = start[:, 0] + np.stack([to_low[:, 1], to_high[:, 1]]) * step[:, 0]
        crossings = (crosses & (at < corners[::2, :1, None])).sum(2)
        points.append(corners[crossings.ravel() % 2 == 1])
    found = np.concatenate(points)
    return np.concatenate([found.min(0), found.max(0)]) if len(found) else None


def polygon_footprint(rings: Sequence[np.ndarray], size: Size) -> np.ndarray:
    """Return the pixels [H, W] that a polygon fills or that its outline passes through."""
    polygon = to_polygon(rings, *size)
    image = Image.fromarray(np.ascontiguousarray(coco_mask.decode(encode(polygon, *size)))).copy()
    draw = ImageDraw.Draw(image)
    for ring in polygon:
        draw.line(np.floor(ring + ring[:2]).tolist(), fill=1)
    return np.asarray(image) > 0


def run_rectangles(runs: np.ndarray, height: int) -> np.ndarray:
    """Return boxes [R, 4] that together make up the mask of uncompressed RLE counts."""
    changes = runs.cumsum()[: len(runs) // 2 * 2]
    (x1, y1), (x2, y2) = np.divmod(changes[0::2], height), np.divmod(changes[1::2], height)
    first = np.stack([x1, y1, x1 + 1, np.where(x2 > x1, height, y2)], axis=1)
    # A run that leaves its first column goes on through whole ones, and ends in a last.
    x1, x2, y2 = (own[x2 > x1] for own in (x1, x2, y2))
    whole = np.stack([x1 + 1, 0 * y2, x2, 0 * y2 + height], axis=1)
    boxes = np.concatenate([first, whole, np.stack([x2, 0 * y2, x2 + 1, y2], axis=1)])
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def rectangle_bounds(boxes: np.ndarray, window: np.ndarray) -> np.ndarray | None:
    """Return the box of the parts of `boxes` inside the box `window`, or None if there are none."""
    low, high = np.maximum(boxes[:, :2], window[:2]), np.minimum(boxes[:, 2:], window[2:])
    seen = (high - low > 1e-3).all(1)
    return np.concatenate([low[seen].min(0), high[seen].max(0)]) if seen.any() else None


def rectangle_footprint(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Return the pixels [H, W] that any of `boxes` overlaps."""
    x1, y1 = np.floor(boxes[:, :2] + 1e-3).clip(0, size[::-1]).astype(int).T
    x2, y2 = np.ceil(boxes[:, 2:] - 1e-3).clip(0, size[::-1]).astype(int).T
    steps = np.zeros((size[0] + 1, size[1] + 1), np.int32)
    for y, x, sign in ((y1, x1, 1), (y1, x2, -1), (y2, x1, -1), (y2, x2, 1)):
        np.add.at(steps, (y, x), sign)
    return steps.cumsum(0, np.int32).cumsum(1, np.int32)[:-1, :-1] > 0
