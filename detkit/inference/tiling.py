"""Tiled inference for images too large to downscale, and the merging of detections at seams."""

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

_MATCH_IOU = 0.5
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
    detect: Callable[[Image.Image], Instances],
    image: Image.Image,
    side: int,
    overlap: float,
    nms_iou: float,
) -> Instances:
    """Run `detect` on each tile, and return the merged detections in the image's pixels."""
    tiles = tile_boxes(image.height, image.width, side, overlap)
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
    """Merge the tiles' detections, given in the whole image's pixels, into one for each object.

    An object that some tile sees whole is taken from that tile. A larger one is joined from its
    fragments.
    """
    objects = Instances.concatenate(parts)
    tile_ids = torch.arange(len(parts)).repeat_interleave(
        torch.tensor([len(p.boxes) for p in parts])
    )
    margin = max(2.0, _EDGE_MARGIN * float((tiles[0, 2:] - tiles[0, :2]).max()))
    outward = torch.tensor([-1.0, -1.0, 1.0, 1.0])
    whole_image = torch.cat([tiles[0, :2], tiles[-1, 2:]])
    # Inside these, a box is clear of every seam.
    interiors = torch.where(tiles == whole_image, outward * math.inf, tiles - outward * margin)
    is_truncated = ((objects.boxes - interiors[tile_ids]) * outward > 0).any(1)

    whole, joined = [], []
    for group in _group(objects, tile_ids, tiles):
        rows = torch.tensor(group)
        if len(complete := rows[~is_truncated[rows]]):
            whole.append(int(complete[objects.scores[complete].argmax()]))
            continue
        union = _join(objects.select(rows))
        # Drop it as a sliver if another tile contains all of it and detected nothing there.
        if not ((union.boxes - interiors) * outward < 0).all(1).any():
            joined.append(union)
    merged = Instances.concatenate(
        [objects.select(torch.tensor(whole, dtype=torch.int64)), *joined]
    )
    return merged.select(batched_nms(merged.boxes, merged.scores, merged.labels, nms_iou))


def _matches_across_tiles(
    objects: Instances, tile_ids: Tensor, tiles: Tensor
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of rows that are mutual best matches within the overlap of their tiles."""
    members = torch.arange(len(tile_ids)).split(tile_ids.bincount(minlength=len(tiles)).tolist())
    for first, second in box_intersection(tiles, tiles).triu(1).nonzero().tolist():
        ours, theirs = members[first], members[second]
        if len(ours) == 0 or len(theirs) == 0:
            continue
        low = torch.maximum(tiles[first, :2], tiles[second, :2]).repeat(2)
        high = torch.minimum(tiles[first, 2:], tiles[second, 2:]).repeat(2)
        iou = box_iou(*(objects.boxes[rows].clamp(low, high) for rows in (ours, theirs)))
        allowed = (iou > _MATCH_IOU) & (objects.labels[ours, None] == objects.labels[theirs])
        # Weighted by score, so that a weak duplicate does not take a detection's match away.
        affinity = iou * objects.scores[ours, None] * objects.scores[theirs]
        rows, columns = mutual_best_matches(affinity, allowed)
        yield from zip(ours[rows].tolist(), theirs[columns].tolist(), strict=True)


def _group(objects: Instances, tile_ids: Tensor, tiles: Tensor) -> list[list[int]]:
    """Return the rows that belong to each object, by union-find over the matches."""
    parents = list(range(len(tile_ids)))

    def find_root(row: int) -> int:
        while parents[row] != row:
            row = parents[row]
        return row

    for first, second in _matches_across_tiles(objects, tile_ids, tiles):
        parents[find_root(first)] = find_root(second)
    groups = collections.defaultdict(list)
    for row in range(len(parents)):
        groups[find_root(row)].append(row)
    return list(groups.values())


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
    return joined._replace(masks=masks.amax(0, keepdim=True))
