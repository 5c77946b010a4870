"""Finds the detections of two overlapping tiles that show the same object.

Only the overlap is compared, as both tiles see it. Masks decide where there are any: the box of a
slanted or curved object says little about where it runs.
"""

from typing import NamedTuple

import numpy as np

OUTWARD = np.array([-1, -1, 1, 1])  # the direction in which each side of a box faces

_MATCH_IOU = 0.5
_MIN_SHARE = 0.5  # of the smaller detection's part in the overlap, for a fragment to match
_MIN_CONTINUED_SHARE = 0.1  # the same, for two fragments that both go on beyond the overlap
_MIN_PROBABILITY = 0.1  # relative to a mask's highest
_MAX_GAP = 0.05  # of the overlap: by how much a box without a mask may stop short of a seam
_PAIRS_AT_ONCE = 256


class TileView(NamedTuple):
    """The N detections of one tile, in the whole image's pixels."""

    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    masks: np.ndarray | None  # [N, M, M]
    is_truncated: np.ndarray  # bool [N]: it reaches an edge that has another tile beyond it

    def select(self, rows: slice) -> "TileView":
        masks = None if self.masks is None else self.masks[rows]
        fields = (self.boxes[rows], self.scores[rows], self.labels[rows])
        return TileView(*fields, masks, self.is_truncated[rows])

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """Return masks [R, M, M] scaled to a maximum of 1. Without a mask, the box is filled.

        A thin object covers little of each cell, and would otherwise count as absent.
        """
        if self.masks is None:
            return np.ones((len(rows), 1, 1), np.float32)
        masks = self.masks[rows].astype(np.float32)
        peaks = masks.max((1, 2), keepdims=True)
        masks = np.divide(masks, peaks, out=np.ones_like(masks), where=peaks > 0)
        return masks * (masks >= _MIN_PROBABILITY)


class SeamMatches(NamedTuple):
    """Pairs of rows, one of each tile."""

    candidates: np.ndarray  # [P, 2]: of one class, with boxes that intersect
    links: list[tuple[int, int]]  # those that are one object


class _Cropped:
    """Some detections' shapes, cropped to the overlap."""

    def __init__(self, view: TileView, rows: np.ndarray, overlap: np.ndarray) -> None:
        self.shapes = view.shapes(rows)
        low, high = view.boxes[rows, :2, None], view.boxes[rows, 2:, None]
        edges = low + (high - low) * np.linspace(0, 1, self.shapes.shape[-1] + 1)
        edges = edges.clip(overlap[:2, None], overlap[2:, None]) - overlap[:2, None]
        self.edges = edges.astype(np.float32)  # [R, 2, M + 1]: of the cells, along x and y
        sides = np.diff(self.edges)
        self.unmatched = self.shapes * sides[:, 1, :, None] * sides[:, 0, None]  # area by cell
        self.areas = self.unmatched.sum((1, 2))
        self.norms = (self.unmatched * self.shapes).sum((1, 2))
        self.is_linked = np.zeros(len(rows), bool)


def match_across_seam(first: TileView, second: TileView, overlap: np.ndarray) -> SeamMatches:
    """Match two tiles' detections within the box `overlap`, greedily from the most similar pair.

    A fragment can have several matches, each for another part of its mask: one tile may see a U
    whose two arms are separate in the next.
    """
    low, high = np.tile(overlap[:2], 2), np.tile(overlap[2:], 2)
    iou = box_ious(first.boxes.clip(low, high)[:, None], second.boxes.clip(low, high)[None])
    pairs = np.argwhere((iou > 0) & (first.labels[:, None] == second.labels))
    if len(pairs) == 0:
        return SeamMatches(pairs, [])
    (rows, ours), (columns, theirs) = (np.unique(side, return_inverse=True) for side in pairs.T)
    a, b = _Cropped(first, rows, overlap), _Cropped(second, columns, overlap)
    chunks = (slice(at, at + _PAIRS_AT_ONCE) for at in range(0, len(pairs), _PAIRS_AT_ONCE))
    compared = [_compare(a, ours[chunk], b, theirs[chunk]) for chunk in chunks]
    similarity, touched_a, touched_b = map(np.concatenate, zip(*compared, strict=True))

    iou = iou[*pairs.T]
    scores = np.stack([first.scores[pairs[:, 0]], second.scores[pairs[:, 1]]])
    is_cut = np.stack([first.is_truncated[pairs[:, 0]], second.is_truncated[pairs[:, 1]]])
    boxes = np.stack([first.boxes[pairs[:, 0]], second.boxes[pairs[:, 1]]])
    # Looser rules would merge touching objects through a weak detection that spans both.
    is_alike = 2 * scores.min(0) >= scores.max(0)
    may_continue = is_alike & (is_cut & ((boxes - overlap) * OUTWARD > 0).any(2)).all(0)
    needed = np.where(may_continue, _MIN_CONTINUED_SHARE, _MIN_SHARE)
    needed = needed * np.minimum(a.areas[ours], b.areas[theirs])
    needed[~(is_alike & is_cut.any(0))] = np.inf
    # Weighted by score, so that a weak duplicate does not take a detection's match away.
    affinity = (similarity + 0.01 * iou) * scores.prod(0)
    if first.masks is None:
        gaps = _gaps(boxes[0], boxes[1], overlap)
        affinity, needed = (
            affinity / (1 + gaps / _MAX_GAP),
            np.where(gaps > _MAX_GAP, np.inf, needed),
        )

    links = []
    for pair in np.argsort(-affinity, kind="stable").tolist():
        i, j = ours[pair], theirs[pair]
        is_first = not (a.is_linked[i] or b.is_linked[j])
        if not (is_first or (may_continue[pair] and first.masks is not None)):
            continue
        shared = min(a.unmatched[i][touched_a[pair]].sum(), b.unmatched[j][touched_b[pair]].sum())
        if shared > needed[pair] or (is_first and iou[pair] > _MATCH_IOU):
            a.unmatched[i][touched_a[pair]] = b.unmatched[j][touched_b[pair]] = 0
            a.is_linked[i] = b.is_linked[j] = True
            links.append((int(rows[i]), int(columns[j])))
    return SeamMatches(pairs, links)


def _compare(
    a: _Cropped, ours: np.ndarray, b: _Cropped, theirs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return P pairs' squared cosine similarity, and each shape's cells that the other touches."""
    own, other = a.edges[ours][..., None], b.edges[theirs][..., None, :]
    ends = np.minimum(own[..., 1:, :], other[..., 1:])
    lengths = (ends - np.maximum(own[..., :-1, :], other[..., :-1])).clip(0)  # [P, 2, M, M]
    across, down = lengths[:, 0], lengths[:, 1]  # what each two cells have in common
    b_on_a, a_on_b = down @ b.shapes[theirs] @ across.mT, down.mT @ a.shapes[ours] @ across
    product = (a.shapes[ours] * b_on_a).sum((1, 2))
    return product**2 / (a.norms[ours] * b.norms[theirs]).clip(1e-12), b_on_a > 0, a_on_b > 0


def _gaps(first: np.ndarray, second: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Return how far pairs of boxes [P, 4] are from being one object's, relative to `overlap`.

    Where one box leaves the overlap, the other must reach that side. One that stays in it must
    lie inside the other.
    """
    sides = np.tile(overlap[2:] - overlap[:2], 2)
    gaps = []
    for own, other in ((first, second), (second, first)):
        leaves = (own - overlap) * OUTWARD > 0
        short = (own.clip(np.tile(overlap[:2], 2), np.tile(overlap[2:], 2)) - other) * OUTWARD
        gaps.append(short / sides * (leaves | ~leaves.any(1, keepdims=True)))
    return np.max(gaps, axis=(0, 2)).clip(0)


def box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU [...] of boxes [..., 4] that broadcast together; 0 if both are empty."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        sides = (high - low).clip(0)
        return sides[..., 0] * sides[..., 1]

    lows, highs = (first[..., :2], second[..., :2]), (first[..., 2:], second[..., 2:])
    shared = area(np.maximum(*lows), np.minimum(*highs))
    return shared / (area(lows[0], highs[0]) + area(lows[1], highs[1]) - shared).clip(1e-12)
