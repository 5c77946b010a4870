"""Tiled inference for images too large to downscale, and the merging of the tiles' detections."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from detkit.images.windowed import AnyImage, crop
from detkit.inference.seams import OUTWARD, TileView, box_ious, match_across_seam
from detkit.ops.masks import MaskRuns, paste_mask, reframe_masks
from detkit.structures import Instances, MaskFragments, Size

_EDGE_MARGIN = 0.015  # of a tile's side: a box this near an inner edge may be truncated


def tile_boxes(height: int, width: int, side: int, overlap: float) -> Tensor:
    """Return the boxes [T, 4] of evenly spaced, equally sized tiles that cover the image."""

    def spans(length: int) -> list[tuple[int, int]]:
        steps = max(0, math.ceil((length - side) / (side * (1 - overlap))))
        starts = [round(step * (length - side) / max(steps, 1)) for step in range(steps + 1)]
        return [(start, min(start + side, length)) for start in starts]

    grid = itertools.product(spans(height), spans(width))
    return torch.tensor([[left, top, right, bottom] for (top, bottom), (left, right) in grid])


def detect_in_tiles(
    detect: Callable[[AnyImage], Instances],
    image: AnyImage,
    side: int,
    overlap: float,
    nms_iou: float,
    class_agnostic: bool = False,
) -> Instances:
    """Run `detect` on each tile, and return the merged detections in the image's pixels."""
    tiles = tile_boxes(image.height, image.width, side, overlap)
    if len(tiles) == 1:
        return detect(image)
    parts = (translate(detect(crop(image, tuple(tile))), *tile[:2]) for tile in tiles.tolist())
    return merge_tiles(parts, tiles.float(), nms_iou, class_agnostic)


def translate(found: Instances, left: int, top: int) -> Instances:
    """Move the detections of a crop whose corner is at `left`, `top` into the whole image."""
    shift = torch.tensor([left, top, left, top])
    if (points := found.keypoints) is not None:
        found = found._replace(
            keypoints=points + torch.tensor([left, top, 0]) * (points[..., 2:] > 0)
        )
    if found.mask_frames is not None:
        found = found._replace(mask_frames=found.mask_frames + shift)
    fragments = {row: own._replace(boxes=own.boxes + shift) for row, own in found.fragments.items()}
    return found._replace(boxes=found.boxes + shift, fragments=fragments)


class _Grid:
    """The tiles of `tile_boxes` as rows and columns, so that no tile is compared with all."""

    def __init__(self, tiles: np.ndarray) -> None:
        self.tiles, self._columns = tiles, int((tiles[:, 1] == tiles[0, 1]).sum())
        self.margin = max(2.0, _EDGE_MARGIN * float((tiles[0, 2:] - tiles[0, :2]).max()))
        is_outer = tiles == np.concatenate([tiles[0, :2], tiles[-1, 2:]])
        # Inside these, a box is clear of every seam.
        self.interiors = np.where(is_outer, OUTWARD * math.inf, tiles - OUTWARD * self.margin)

    def _spans(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the x1, x2 [columns, 2] and y1, y2 [rows, 2] of a box for each tile."""
        return boxes[: self._columns, 0::2], boxes[:: self._columns, 1::2]

    def seams(self) -> Iterator[tuple[int, int, bool]]:
        """Yield each two tiles that overlap, and whether they are side by side or stacked."""
        across, down = (
            [range(*reach) for reach in zip(*_reaches(spans), strict=True)]
            for spans in self._spans(self.tiles)
        )
        for first in range(len(self.tiles)):
            row, column = divmod(first, self._columns)
            for y, x in itertools.product(down[row], across[column]):
                if (second := y * self._columns + x) > first:
                    yield first, second, abs(y - row) + abs(x - column) == 1

    def is_inside_a_tile(self, box: np.ndarray) -> bool:
        """Return whether some tile's interior contains `box`."""
        return all(
            box[axis + 2] < spans[spans[:, 0].searchsorted(box[axis]) - 1, 1]
            for axis, spans in enumerate(self._spans(self.interiors))
        )


def _reaches(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for sorted `spans` [S, 2], the first that overlaps each and one past the last."""
    starts, ends = spans.T
    return ends.searchsorted(starts, side="right"), starts.searchsorted(ends)


class TileResults:
    """Collects the tiles' detections, given in the whole image's pixels, in the tiles' order.

    The masks go into one buffer that grows in place, so that they are never held twice.
    """

    def __init__(self) -> None:
        self._parts: list[Instances] = []
        self._masks = bytearray()
        self._like: np.ndarray | None = None

    def add(self, part: Instances) -> None:
        """Append the next tile's."""
        if part.masks is not None:
            self._masks += part.masks.numpy().tobytes()
            self._like = part.masks.new_empty((0, *part.masks.shape[1:])).numpy()
        self._parts.append(part._replace(masks=None))

    def merge(
        self, tiles: Tensor, nms_iou: float, class_agnostic: bool, min_score: float = -math.inf
    ) -> Instances:
        """Do as `merge_tiles` does, but leave out objects of which no part is above `min_score`."""
        objects = Instances.concatenate(self._parts)
        if (like := self._like) is not None:
            masks = np.frombuffer(self._masks, like.dtype).reshape(-1, *like.shape[1:])
            objects = objects._replace(masks=torch.from_numpy(masks))
        tile_ids = np.arange(len(tiles)).repeat([len(part.boxes) for part in self._parts])
        return _merge(objects, tile_ids, tiles, nms_iou, class_agnostic, min_score)


def merge_tiles(
    parts: Iterable[Instances], tiles: Tensor, nms_iou: float, class_agnostic: bool = False
) -> Instances:
    """Merge the tiles' detections, given in the whole image's pixels, into one for each object.

    An object that some tile sees whole is taken from that tile. A larger one is joined from its
    fragments. Time and memory grow in proportion to the tiles and detections.
    """
    results = TileResults()
    for part in parts:
        results.add(part)
    return results.merge(tiles, nms_iou, class_agnostic)


def _merge(
    objects: Instances,
    tile_ids: np.ndarray,
    tiles: Tensor,
    nms_iou: float,
    class_agnostic: bool,
    min_score: float,
) -> Instances:
    grid, boxes, scores = _Grid(tiles.numpy()), objects.boxes.numpy(), objects.scores.numpy()
    is_truncated = ((boxes - grid.interiors[tile_ids]) * OUTWARD > 0).any(1)
    masks = None if objects.masks is None else objects.masks.numpy()
    labels = objects.labels.numpy() * (not class_agnostic)
    view = TileView(boxes, scores, labels, masks, is_truncated)
    groups, candidates = _group(view, tile_ids, grid)

    whole, joined = [], []  # each object's rows, and those that its shape comes from
    for rows in (rows for rows in groups if scores[rows].max() > min_score):
        extent = _union(boxes[rows[2 * scores[rows] >= scores[rows].max()]])
        # An occluded object can end inside a tile, and go on beyond it.
        fits = ((extent - grid.tiles[tile_ids[rows]]) * OUTWARD <= grid.margin).all(1)
        if len(complete := rows[~is_truncated[rows] & fits]):
            whole.append((rows, complete[scores[complete].argmax(keepdims=True)]))
        # It is a sliver if another tile contains all of it and detected nothing there.
        elif not grid.is_inside_a_tile(_union(boxes[rows])):
            joined.append((rows, rows))
    merged = Instances.concatenate(
        [
            objects.select(torch.tensor([best[0] for _, best in whole], dtype=torch.int64)),
            *(_join(objects.select(torch.from_numpy(rows))) for rows, _ in joined),
        ]
    )

    owners = np.full(len(boxes), -1)
    for index, (rows, _) in enumerate(whole + joined):
        owners[rows] = index
    members, sources = [own for own, _ in whole + joined], [own for _, own in whole + joined]
    mask_iou = _MaskIou(view, sources, (int(tiles[-1, 3]), int(tiles[-1, 2])))

    def is_duplicate(first: int, second: int) -> bool:
        # Two that one tile sees whole have been through the model's own suppression.
        seen_by = (
            {*tile_ids[own[~is_truncated[own]]]} for own in (members[first], members[second])
        )
        return not set.intersection(*seen_by) and mask_iou(first, second) > nms_iou

    return merged.select(_suppress(merged, owners[candidates], nms_iou, is_duplicate))


def _union(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _group(
    view: TileView, tile_ids: np.ndarray, grid: _Grid
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the rows of each object, and the pairs of rows [P, 2] that overlap across tiles."""
    starts = tile_ids.searchsorted(np.arange(len(grid.tiles) + 1)).tolist()
    views = [view.select(slice(*span)) for span in itertools.pairwise(starts)]
    links, candidates = [], [np.zeros((0, 2), np.int64)]
    for first, second, is_direct in grid.seams():
        if len(views[first].boxes) and len(views[second].boxes):
            pair = grid.tiles[[first, second]]
            overlap = np.concatenate([pair[:, :2].max(0), pair[:, 2:].min(0)])
            found = match_across_seam(views[first], views[second], overlap)
            candidates.append(found.candidates + np.array([starts[first], starts[second]]))
            links += [
                (not is_direct, starts[first] + a, starts[second] + b) for a, b in found.links
            ]

    groups = [[row] for row in range(len(tile_ids))]  # by row; an object's rows share one list
    for is_indirect, first, second in sorted(links):
        small, large = sorted((groups[first], groups[second]), key=len)
        # A corner shows too little to overrule a tile that saw two objects.
        if small is large or (is_indirect and {*tile_ids[small]} & {*tile_ids[large]}):
            continue
        large += small
        for row in small:
            groups[row] = large
    distinct = [np.sort(rows) for row, rows in enumerate(groups) if rows[0] == row]
    return distinct, np.concatenate(candidates)


class _MaskIou:
    """The IoU of two merged objects, each the union of the shapes of its `sources` rows."""

    def __init__(self, view: TileView, sources: list[np.ndarray], size: Size) -> None:
        self._view, self._sources, self._size = view, sources, size
        self._runs = functools.cache(self._paste)

    def _paste(self, index: int) -> MaskRuns:
        rows = self._sources[index]
        shapes, boxes = torch.tensor(self._view.shapes(rows)), torch.tensor(self._view.boxes[rows])
        if self._view.masks is None:
            shapes = shapes.expand(-1, 28, 28)  # a single cell would be pasted with round corners
        patches = (paste_mask(*own, *self._size) for own in zip(shapes, boxes, strict=True))
        return MaskRuns.union([patch.to_runs(self._size[0]) for patch in patches])

    def __call__(self, first: int, second: int) -> float:
        masks = self._runs(first), self._runs(second)
        union = MaskRuns.union(masks).area
        return (masks[0].area + masks[1].area - union) / union if union else 1.0


def _suppress(
    objects: Instances, pairs: np.ndarray, nms_iou: float, is_duplicate: Callable[[int, int], bool]
) -> Tensor:
    """Apply NMS among `pairs` [P, 2] of rows, and return the kept rows by descending score.

    Crossing or parallel objects can have the same box, so `is_duplicate` must agree.
    """
    boxes = objects.boxes.numpy()
    pairs = pairs[(pairs >= 0).all(1) & (pairs[:, 0] != pairs[:, 1])]
    rivals = collections.defaultdict(set)
    for first, second in pairs[box_ious(boxes[pairs[:, 0]], boxes[pairs[:, 1]]) > nms_iou].tolist():
        rivals[first].add(second)
        rivals[second].add(first)
    kept: dict[int, None] = {}  # an ordered set
    for row in objects.scores.argsort(descending=True, stable=True).tolist():
        if not any(other in kept and is_duplicate(row, other) for other in rivals.get(row, ())):
            kept[row] = None
    return torch.tensor(list(kept), dtype=torch.int64)


def _join(fragments: Instances) -> Instances:
    """Merge one object's fragments: the union of their boxes and masks, with the best score."""
    box = torch.cat([fragments.boxes[:, :2].amin(0), fragments.boxes[:, 2:].amax(0)])[None]
    joined = fragments.select(fragments.scores.argmax(keepdim=True))._replace(boxes=box)
    if fragments.keypoints is not None:  # each from the fragment that scores it highest
        best = fragments.keypoints[..., 2:].argmax(0, keepdim=True).expand(-1, -1, 3)
        joined = joined._replace(keypoints=fragments.keypoints.gather(0, best))
    if fragments.masks is None:
        return joined
    masks = reframe_masks(
        fragments.masks, fragments.boxes, box.expand_as(fragments.boxes), fragments.masks.shape[-1]
    )
    parts = [
        fragments.fragments.get(row, MaskFragments([mask], fragments.boxes[row : row + 1]))
        for row, mask in enumerate(fragments.masks)
    ]
    whole = MaskFragments(
        [mask for own in parts for mask in own.masks], torch.cat([own.boxes for own in parts])
    )
    pieces = {0: whole} if len(masks) > 1 else fragments.fragments
    return joined._replace(masks=masks.amax(0, keepdim=True), fragments=pieces)
