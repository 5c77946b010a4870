"""The kernels as `torch.library` custom operators, with fake implementations and autograd.

`Backend` defines their semantics, and the model calls them directly. They check shapes and dtypes,
which is free, but never values, which would synchronise a GPU. Autocast casts nothing:
half-precision features are used with fp32 boxes as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detkit.ops import backends
from detkit.ops.contract import Pooling, empty_map, is_channels_last, memory_format

MAX_SAMPLING_RATIO = 1024


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_boxes(boxes: Tensor, dims: int, columns: int, *companions: Tensor) -> None:
    _require(
        boxes.ndim == dims and boxes.shape[-1] == columns,
        f"boxes must have {dims} dimensions and {columns} columns",
    )
    _require(boxes.dtype in (torch.float32, torch.float64), "boxes must be float32 or float64")
    _require(
        all(tensor.device == boxes.device for tensor in companions),
        "all tensors must be on one device",
    )


def _check_pooling(
    shapes: Sequence[Sequence[int]], rois: Tensor, levels: Tensor, pooling: Pooling
) -> None:
    _require(0 < len(shapes) == len(pooling.scales), "give one spatial scale for each feature map")
    _require(
        all(len(shape) == 4 and shape[:2] == shapes[0][:2] for shape in shapes),
        "feature maps must be [N, C, H, W], with the same N and C",
    )
    _require(
        levels.shape == rois.shape[:1] and levels.dtype == torch.int64, "levels must be int64 [K]"
    )
    _require(pooling.height > 0 and pooling.width > 0, "output_size must be positive")
    _require(
        0 <= pooling.sampling_ratio <= MAX_SAMPLING_RATIO,
        f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}",
    )


def _as(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    return tensor.to(dtype).contiguous(memory_format=memory_format(channels_last))


@torch.library.custom_op("detkit::roi_align", mutates_args=())
def roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
    channels_last: bool,
) -> Tensor:
    """Pool `rois` [K, 5] from `features[levels]` into [K, C, height, width]."""
    pooling = Pooling(scales, height, width, sampling_ratio, aligned)
    _check_boxes(rois, 2, 5, levels, *features)
    _check_pooling([level.shape for level in features], rois, levels, pooling)
    dtype = features[0].dtype
    _require(
        dtype.is_floating_point and all(level.dtype == dtype for level in features),
        "feature maps must share one floating-point dtype",
    )
    kernels = backends.choose(rois.device).kernels
    with torch.autocast(rois.device.type, enabled=False):
        pooled = kernels.roi_align(features, rois, levels, pooling, channels_last)
    return _as(pooled, dtype, channels_last)


@roi_align.register_fake
def _(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
    channels_last: bool,
) -> Tensor:
    shape = (rois.shape[0], features[0].shape[1], height, width)
    return empty_map(features[0], shape, channels_last)


def _level_shapes(grad: Tensor, images: int, sizes: Sequence[int]) -> list[tuple[int, ...]]:
    return [(images, grad.shape[1], *sizes[at : at + 2]) for at in range(0, len(sizes), 2)]


@torch.library.custom_op("detkit::roi_align_backward", mutates_args=())
def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    images: int,
    sizes: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
    channels_last: bool,
) -> list[Tensor]:
    """Return RoIAlign's gradient for each level. `sizes` is each level's height, width in turn."""
    _check_boxes(rois, 2, 5, levels, grad)
    _require(grad.ndim == 4 and len(grad) == len(rois), "the gradient must be [K, C, H, W]")
    pooling = Pooling(scales, grad.shape[2], grad.shape[3], sampling_ratio, aligned)
    shapes = _level_shapes(grad, images, sizes)
    _check_pooling(shapes, rois, levels, pooling)
    kernels = backends.choose(rois.device).kernels
    with torch.autocast(rois.device.type, enabled=False):
        maps = kernels.roi_align_backward(grad, shapes, rois, levels, pooling, channels_last)
    return [_as(level, grad.dtype, channels_last) for level in maps]


@roi_align_backward.register_fake
def _(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    images: int,
    sizes: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
    channels_last: bool,
) -> list[Tensor]:
    return [empty_map(grad, shape, channels_last) for shape in _level_shapes(grad, images, sizes)]


@torch.library.custom_op("detkit::roi_align_accumulate", mutates_args=["totals"])
def roi_align_accumulate(
    totals: Sequence[Tensor],
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Add RoIAlign's gradient to `totals`: [N, H, W, C] for each level, in the boxes' dtype."""
    _check_boxes(rois, 2, 5, levels, grad, *totals)
    _require(grad.ndim == 4 and len(grad) == len(rois), "the gradient must be [K, C, H, W]")
    _require(
        all(t.ndim == 4 and t.shape[3] == grad.shape[1] and t.dtype == rois.dtype for t in totals),
        "totals must be [N, H, W, C], in the dtype of the boxes",
    )
    pooling = Pooling(scales, grad.shape[2], grad.shape[3], sampling_ratio, aligned)
    maps = [total.permute(0, 3, 1, 2) for total in totals]
    _check_pooling([level.shape for level in maps], rois, levels, pooling)
    kernels = backends.choose(rois.device).kernels
    with torch.autocast(rois.device.type, enabled=False):
        kernels.roi_align_accumulate(maps, grad, rois, levels, pooling)


@roi_align_accumulate.register_fake
def _(*arguments: Any) -> None:
    return None


def _save_pooling_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, rois, levels, scales, _, _, sampling_ratio, aligned, _ = inputs
    sizes = [side for level in features for side in level.shape[2:]]
    layout = is_channels_last(features[0])
    ctx.save_for_backward(rois, levels)
    ctx.pooling = (scales, features[0].shape[0], sizes, sampling_ratio, aligned, layout)


def _pooling_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return roi_align_backward(grad, *ctx.saved_tensors, *ctx.pooling), *[None] * 8


roi_align.register_autograd(_pooling_gradient, setup_context=_save_pooling_context)


@torch.library.custom_op("detkit::nms", mutates_args=())
def nms(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Return the kept indices [B, limit] of score-sorted `boxes` [B, N, 4]; see `Backend.nms`."""
    _check_boxes(boxes, 3, 4, groups)
    _require(
        groups.shape == boxes.shape[:2] and groups.dtype == torch.int64,
        "groups must be int64 [B, N]",
    )
    _require(limit >= 0, "limit must not be negative")
    return backends.choose(boxes.device).kernels.nms(boxes, groups, threshold, limit)


@nms.register_fake
def _(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    return groups.new_empty((boxes.shape[0], limit))


@torch.library.custom_op("detkit::match", mutates_args=())
def match(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each candidate's best IoU, best object and best-match flag; see `Backend.match`."""
    _check_boxes(candidates, 3, 4, objects)
    _check_boxes(objects, 3, 4)
    _require(len(candidates) in (1, len(objects)), "candidates must be shared or given per image")
    kernels = backends.choose(objects.device).kernels
    return kernels.match(candidates, objects.to(candidates.dtype))


@match.register_fake
def _(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    iou = candidates.new_empty((objects.shape[0], candidates.shape[1]))
    return iou, torch.empty_like(iou, dtype=torch.int64), torch.empty_like(iou, dtype=torch.bool)


@torch.library.custom_op("detkit::in_crowd", mutates_args=())
def in_crowd(candidates: Tensor, crowds: Tensor) -> Tensor:
    """Return [B, N]: whether over half of a candidate lies in one of `crowds` [B, R, 4]."""
    _check_boxes(candidates, 3, 4, crowds)
    _check_boxes(crowds, 3, 4)
    _require(len(candidates) in (1, len(crowds)), "candidates must be shared or given per image")
    return backends.choose(crowds.device).kernels.in_crowd(candidates, crowds.to(candidates.dtype))


@in_crowd.register_fake
def _(candidates: Tensor, crowds: Tensor) -> Tensor:
    return candidates.new_empty((crowds.shape[0], candidates.shape[1]), dtype=torch.bool)
