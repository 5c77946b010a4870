"""Prediction on overlapping tiles, for images too large to shrink, and merging across the seams."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from PIL import Image
from torch import Tensor

from detkit.ops.boxes import box_intersection, box_iou
from detkit.ops.masks import reframe_masks
from detkit.ops.pairing import mutual_best_matches
from detkit.ops.suppression import batched_nms
from detkit.structures import Instances

_SAME_IOU = 0.5
_EDGE = 0.015  # of a tile: a box that ends this near an inner edge may go on beyond it


def lay_tiles(height: int, width: int, side: int, overlap: float) -> Tensor:
    """[T, 4]: evenly spread boxes of one size that cover the image."""

    def spans(length: int) -> list[tuple[int, int]]:
        steps = max(0, math.ceil((length - side) / (side * (1 - overlap))))
        starts = [round(step * (length - side) / max(steps, 1)) for step in range(steps + 1)]
        return [(start, min(start + side, length)) for start in starts]

    grid = itertools.product(spans(height), spans(width))
    return torch.tensor([[left, top, right, bottom] for (top, bottom), (left, right) in grid])


def detect_in_tiles(
    detect: Callable[[Image.Image], Instances],
    image: Image.Image,
    side: int,
    overlap: float,
    nms_iou: float,
) -> Instances:
    tiles = lay_tiles(image.height, image.width, side, overlap)
    if len(tiles) == 1:
        return detect(image)
    parts = []
    for tile in tiles:
        found = detect(image.crop(tuple(tile.tolist())))
        if (points := found.keypoints) is not None:
            shift = torch.nn.functional.pad(tile[:2], (0, 1)) * (points[..., 2:] > 0)
            found = found._replace(keypoints=points + shift)
        parts.append(found._replace(boxes=found.boxes + tile[:2].repeat(2)))
    return merge_tiles(parts, tiles.float(), nms_iou)


def merge_tiles(parts: list[Instances], tiles: Tensor, nms_iou: float) -> Instances:
    """One detection for each object, from each tile's detections in the whole image's pixels.

    An object that some tile sees whole is taken from that tile. A larger one is joined from its
    pieces.
    """
    objects = Instances.concatenate(parts)
    owners = torch.arange(len(parts)).repeat_interleave(torch.tensor([len(p.boxes) for p in parts]))
    margin = max(2.0, _EDGE * float((tiles[0, 2:] - tiles[0, :2]).max()))
    outward = torch.tensor([-1.0, -1.0, 1.0, 1.0])
    whole_image = torch.cat([tiles[0, :2], tiles[-1, 2:]])
    # Inside these, a box is clear of every seam.
    cores = torch.where(tiles == whole_image, outward * math.inf, tiles - outward * margin)
    is_cut = ((objects.boxes - cores[owners]) * outward > 0).any(1)

    whole, joined = [], []
    for group in _group(objects, owners, tiles):
        rows = torch.tensor(group)
        if len(uncut := rows[~is_cut[rows]]):
            whole.append(int(uncut[objects.scores[uncut].argmax()]))
            continue
        union = _join(objects.select(rows))
        # If another tile has a clear view of all of it and saw nothing, it is a mere sliver.
        if not ((union.boxes - cores) * outward < 0).all(1).any():
            joined.append(union)
    merged = Instances.concatenate(
        [objects.select(torch.tensor(whole, dtype=torch.int64)), *joined]
    )
    return merged.select(batched_nms(merged.boxes, merged.scores, merged.labels, nms_iou))


def _matches_across_tiles(
    objects: Instances, owners: Tensor, tiles: Tensor
) -> Iterator[tuple[int, int]]:
    """Pairs of rows that are each other's best match within the area that their tiles share."""
    members = torch.arange(len(owners)).split(owners.bincount(minlength=len(tiles)).tolist())
    for first, second in box_intersection(tiles, tiles).triu(1).nonzero().tolist():
        ours, theirs = members[first], members[second]
        if len(ours) == 0 or len(theirs) == 0:
            continue
        low = torch.maximum(tiles[first, :2], tiles[second, :2]).repeat(2)
        high = torch.minimum(tiles[first, 2:], tiles[second, 2:]).repeat(2)
        iou = box_iou(*(objects.boxes[rows].clamp(low, high) for rows in (ours, theirs)))
        allowed = (iou > _SAME_IOU) & (objects.labels[ours, None] == objects.labels[theirs])
        # Weighted by score, so that a weak duplicate does not take a detection's match away.
        affinity = iou * objects.scores[ours, None] * objects.scores[theirs]
        rows, columns = mutual_best_matches(affinity, allowed)
        yield from zip(ours[rows].tolist(), theirs[columns].tolist(), strict=True)


def _group(objects: Instances, owners: Tensor, tiles: Tensor) -> list[list[int]]:
    leaders = list(range(len(owners)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            row = leaders[row]
        return row

    for first, second in _matches_across_tiles(objects, owners, tiles):
        leaders[leader(first)] = leader(second)
    groups = collections.defaultdict(list)
    for row in range(len(leaders)):
        groups[leader(row)].append(row)
    return list(groups.values())


def _join(pieces: Instances) -> Instances:
    box = torch.cat([pieces.boxes[:, :2].amin(0), pieces.boxes[:, 2:].amax(0)])[None]
    joined = pieces.select(pieces.scores.argmax(keepdim=True))._replace(boxes=box)
    if pieces.keypoints is not None:  # each from the piece that is surest of it
        surest = pieces.keypoints[..., 2:].argmax(0, keepdim=True).expand(-1, -1, 3)
        joined = joined._replace(keypoints=pieces.keypoints.gather(0, surest))
    if pieces.masks is None:
        return joined
    masks = reframe_masks(
        pieces.masks, pieces.boxes, box.expand_as(pieces.boxes), pieces.masks.shape[-1]
    )
    return joined._replace(masks=masks.amax(0, keepdim=True))
