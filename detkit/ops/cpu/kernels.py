"""The C++ backend: prepares tensors for the kernels and calls them through ctypes.

`contract.Backend` documents the kernels. The structures mirror those of the same names in the .cpp
files, field for field.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from detkit.ops import reference
from detkit.ops.contract import Pooling, accumulate_with, is_channels_last
from detkit.ops.cpu import buffers, library
from detkit.utils import torch_private


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Return ctypes `_fields_` entries of one type for the space-separated `names`."""
    return [(name, kind) for name in names.split()]


class _Level(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "height width planar"), ("scale", c_double))


class _RoiAlignArgs(ctypes.Structure):
    _fields_ = (
        ("levels", ctypes.POINTER(_Level)),
        *fields(c_void_p, "rois roi_levels pooled"),
        *fields(c_int64, "level_count images channels roi_count out_height out_width"),
        *fields(c_int64, "sampling_ratio aligned pooled_planar backward accumulate"),
        *fields(c_int64, "is_double threads"),
    )


class _NmsTally(ctypes.Structure):
    _fields_ = fields(c_int64, "kept is_finite")


class _NmsArgs(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "boxes scores groups kept tallies"),
        *fields(c_int64, "images count limit"),
        ("threshold", c_double),
        *fields(c_int64, "is_double threads"),
    )


class _MatchArgs(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "candidates objects iou index is_best"),
        *fields(c_int64, "images count object_count candidate_stride is_double threads"),
    )


def call(kernel: str, layout: type[ctypes.Structure], dtype: torch.dtype, **fields: Any) -> None:
    """Call the C function `kernel` with `fields` packed into the structure `layout`.

    Tensors are passed by address, and stay alive until the kernel returns.
    """
    values = {
        name: value.data_ptr() if isinstance(value, Tensor) else value
        for name, value in fields.items()
    }
    args = layout(**values, is_double=dtype == torch.float64, threads=torch.get_num_threads())
    if getattr(library.load(), kernel)(ctypes.byref(args)):
        raise MemoryError(f"{kernel} ran out of memory")


def can_read(*tensors: Tensor) -> bool:
    """Return whether a kernel may read `tensors` directly, bypassing PyTorch's dispatcher.

    Nothing may be tracing or transforming the call, and the storage must hold the actual values.
    """
    is_traced = (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_private.is_intercepted()
    )
    return not is_traced and all(
        type(tensor) is Tensor
        and tensor.is_cpu
        and torch_private.has_storage(tensor)
        and not tensor.is_neg()
        and tensor.data_ptr()
        for tensor in tensors
    )


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` [N, C, H, W] as `dtype`, either channels-last or contiguous."""
    tensor = tensor.to(dtype)
    return tensor if is_channels_last(tensor) else tensor.contiguous()


def _run_roi_align(
    maps: Sequence[Tensor],
    pooled: Tensor,
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    backward: bool,
    accumulate: bool = False,
) -> None:
    described = [
        _Level(level.data_ptr(), *level.shape[2:], not is_channels_last(level), scale)
        for level, scale in zip(maps, pooling.scales, strict=True)
    ]
    call(
        "detkit_roi_align",
        _RoiAlignArgs,
        rois.dtype,
        levels=(_Level * len(maps))(*described),
        rois=rois.contiguous(),
        roi_levels=levels.contiguous(),
        pooled=pooled,
        level_count=len(maps),
        images=maps[0].shape[0],
        channels=maps[0].shape[1],
        roi_count=len(rois),
        out_height=pooling.height,
        out_width=pooling.width,
        sampling_ratio=pooling.sampling_ratio,
        aligned=pooling.aligned,
        pooled_planar=not is_channels_last(pooled),
        backward=backward,
        accumulate=accumulate,
    )


def roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor, pooling: Pooling, channels_last: bool
) -> Tensor:
    shape = (len(rois), features[0].shape[1], pooling.height, pooling.width)
    pooled = buffers.empty(shape, channels_last, rois.dtype)
    maps = [_dense(level, rois.dtype) for level in features]
    _run_roi_align(maps, pooled, rois, levels, pooling, backward=False)
    return pooled


def roi_align_backward(
    grad: Tensor,
    shapes: Sequence[Sequence[int]],
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    channels_last: bool,
) -> list[Tensor]:
    maps = [buffers.empty(shape, channels_last, rois.dtype) for shape in shapes]
    _run_roi_align(maps, _dense(grad, rois.dtype), rois, levels, pooling, backward=True)
    return maps


def roi_align_accumulate(
    totals: Sequence[Tensor], grad: Tensor, rois: Tensor, levels: Tensor, pooling: Pooling
) -> None:
    if all(map(is_channels_last, totals)):
        pooled = _dense(grad, rois.dtype)
        _run_roi_align(totals, pooled, rois, levels, pooling, backward=True, accumulate=True)
    else:
        accumulate_with(roi_align_backward, totals, grad, rois, levels, pooling)


in_crowd = reference.in_crowd


def nms(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    images, count = groups.shape
    kept = groups.new_empty((images, limit))
    call(
        "detkit_nms",
        _NmsArgs,
        boxes.dtype,
        boxes=boxes.contiguous(),
        groups=groups.contiguous(),
        kept=kept,
        images=images,
        count=count,
        limit=limit,
        threshold=threshold,
    )
    return kept


def nms_by_score(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float
) -> tuple[Tensor, bool]:
    """Sort `boxes` [N, 4] by float32 `scores` [N] and apply NMS, in one kernel call.

    Returns the kept indices, and whether all corners and scores are finite.
    """
    count = boxes.shape[0]
    kept, tally = boxes.new_empty(count, dtype=torch.int64), _NmsTally()
    call(
        "detkit_nms",
        _NmsArgs,
        boxes.dtype,
        boxes=boxes.contiguous(),
        scores=scores.contiguous(),
        groups=None if groups is None else groups.contiguous(),
        kept=kept,
        tallies=ctypes.addressof(tally),
        images=1,
        count=count,
        limit=count,
        threshold=threshold,
    )
    return kept.narrow_copy(0, 0, tally.kept), bool(tally.is_finite)


def match(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    images, count = len(objects), candidates.shape[1]
    iou = candidates.new_empty((images, count))
    index = torch.empty_like(iou, dtype=torch.int64)
    is_best = torch.empty_like(iou, dtype=torch.bool)
    call(
        "detkit_match",
        _MatchArgs,
        candidates.dtype,
        candidates=candidates.contiguous(),
        objects=objects.contiguous(),
        iou=iou,
        index=index,
        is_best=is_best,
        images=images,
        count=count,
        object_count=objects.shape[1],
        candidate_stride=0 if len(candidates) == 1 else count * 4,
    )
    return iou, index, is_best
