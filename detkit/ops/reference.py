"""The reference backend: every kernel in plain PyTorch, as test oracle and last fallback.

It is written for clarity, not speed. `contract.Backend` documents the functions.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from detkit.ops.boxes import box_area, box_intersection, box_iou
from detkit.ops.contract import Pooling, accumulate_with

_MATCH_CHUNK = 1 << 22  # IoU values held at once
_CROWD_CHUNK = 8  # regions compared at once


def _axis_weights(edges: Tensor, size: int, bins: int, pooling: Pooling) -> Tensor:
    """Return each pixel's weight in each bin, [bins, size], between two `edges` on one axis."""
    weights = edges.new_zeros((bins, size))
    start, end = edges - 0.5 if pooling.aligned else edges
    length = end - start
    if size == 0 or not length.isfinite():
        return weights
    step = (length if pooling.aligned else length.clamp(min=1)) / bins
    samples = float(pooling.sampling_ratio or math.ceil(step))
    if samples < 1:
        return weights

    origin = start + torch.arange(bins).to(edges)[:, None] * step
    if pooling.sampling_ratio:
        sample = torch.arange(samples).to(edges)
    else:
        # Adaptive samples are over half a pixel apart, so only this window can fall on the map.
        first = (((-1 - origin) / (step / samples)).floor() - 1).clamp(min=0)
        sample = first + torch.arange(min(samples, 2 * size + 8)).to(edges)
    position = origin + (sample + 0.5) * step / samples  # [bins, samples]
    inside = (sample < samples) & (position >= -1) & (position <= size)

    position = torch.where(inside, position, 0).clamp(0, size - 1)
    low = position.long()
    fraction = position - low
    weights.scatter_add_(1, low, (1 - fraction) * inside)
    weights.scatter_add_(1, (low + 1).clamp(max=size - 1), fraction * inside)
    return weights / samples


def _weighted_rois(
    shapes: Sequence[Sequence[int]], rois: Tensor, levels: Tensor, pooling: Pooling
) -> Iterator[tuple[int, int, int, Tensor, Tensor]]:
    """Yield each valid RoI's index, level, image, row weights and column weights."""
    for row, (image, level) in enumerate(zip(rois[:, 0].tolist(), levels.tolist(), strict=True)):
        if 0 <= level < len(shapes) and 0 <= image < shapes[level][0]:
            box = rois[row, 1:] * pooling.scales[level]
            down = _axis_weights(box[1::2], shapes[level][2], pooling.height, pooling)
            across = _axis_weights(box[0::2], shapes[level][3], pooling.width, pooling)
            yield row, level, int(image), down, across


def roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor, pooling: Pooling, channels_last: bool
) -> Tensor:
    pooled = rois.new_zeros((len(rois), features[0].shape[1], pooling.height, pooling.width))
    shapes = [level.shape for level in features]
    for row, level, image, down, across in _weighted_rois(shapes, rois, levels, pooling):
        pooled[row] = down @ features[level][image].to(rois.dtype) @ across.T
    return pooled


def roi_align_backward(
    grad: Tensor,
    shapes: Sequence[Sequence[int]],
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    channels_last: bool,
) -> list[Tensor]:
    maps = [rois.new_zeros(shape) for shape in shapes]
    for row, level, image, down, across in _weighted_rois(shapes, rois, levels, pooling):
        maps[level][image] += down.T @ grad[row].to(rois.dtype) @ across
    return maps


roi_align_accumulate = partial(accumulate_with, roi_align_backward)


def nms(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    kept = groups.new_full((len(boxes), limit), -1)
    for image in range(len(boxes)):
        remaining = (groups[image] >= 0).nonzero()[:, 0]
        for slot in range(limit):
            if len(remaining) == 0:
                break
            best, remaining = remaining[0], remaining[1:]
            kept[image, slot] = best
            overlaps = box_iou(boxes[image, best, None], boxes[image, remaining])[0] > threshold
            remaining = remaining[~(overlaps & (groups[image, remaining] == groups[image, best]))]
    return kept


def match(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = (len(objects), candidates.shape[1])
    best_iou = candidates.new_zeros(shape)
    best_index = torch.zeros_like(best_iou, dtype=torch.int64)
    is_best = torch.zeros_like(best_iou, dtype=torch.bool)
    if best_iou.numel() == 0:
        return best_iou, best_index, is_best
    chunk = max(1, _MATCH_CHUNK // best_iou.numel())
    for first in range(0, objects.shape[1], chunk):
        iou = box_iou(objects[:, first : first + chunk], candidates)  # [B, chunk, N]
        iou = torch.where(iou > 0, iou, 0)  # two empty boxes give NaN
        is_best |= ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
        chunk_iou, chunk_index = iou.max(1)
        best_index = torch.where(chunk_iou > best_iou, chunk_index + first, best_index)
        best_iou = torch.maximum(best_iou, chunk_iou)
    return best_iou, best_index, is_best


def in_crowd(candidates: Tensor, crowds: Tensor) -> Tensor:
    found = crowds.new_zeros((len(crowds), candidates.shape[1]), dtype=torch.bool)
    half = box_area(candidates)[:, None] / 2
    crowds = crowds[:, (box_area(crowds) > 0).any(0)]  # most rows are padding
    for regions in crowds.split(_CROWD_CHUNK, dim=1):
        overlap = box_intersection(regions, candidates)  # [B, chunk, N]
        found |= ((overlap > half) & (overlap > 0)).any(1)
    return found
