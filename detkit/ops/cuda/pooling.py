"""Launchers for roi_align.cu: RoIAlign and its gradient, as `Backend` documents them."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from functools import partial

import torch
from torch import Tensor

from detkit.ops.contract import Pooling, accumulate_with, empty_map, is_channels_last
from detkit.ops.cuda.driver import THREADS, WARP, Module, blocks_for, kernel_name

MAX_LEVELS = 8  # in one launch; kMaxLevels in sampling.cuh
VECTOR_BYTES = 16
_WARPS = THREADS // WARP

KERNELS = [
    kernel_name(f"roi_align_{stem}", dtype)
    for stem in ("pool", "scatter", "gather")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
]


class Level(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("height", c_int64), ("width", c_int64), ("scale", c_double))


class Pyramid(ctypes.Structure):
    _fields_ = (
        ("levels", Level * MAX_LEVELS),
        *((name, c_int64) for name in ("level_count", "images", "channels")),
    )


class Bins(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("height", "width", "sampling_ratio", "aligned"))


def roi_align(
    module: Module,
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    channels_last: bool,
) -> Tensor:
    if len(features) > MAX_LEVELS:
        # Each part gives zeros for the rows of the other.
        first, rest = (
            roi_align(module, part, rois, part_levels, part_pooling, channels_last)
            for part, part_levels, part_pooling in _split(features, levels, pooling)
        )
        return first + rest
    maps = [_vectorized(level, rois.dtype) for level in features]
    pooled = empty_map(maps[0], (len(rois), maps[0].shape[1], pooling.height, pooling.width), True)
    _launch(module, "pool", maps, pooled, rois, levels, pooling)
    # Not a view, which autograd would forbid the caller to change in place.
    channels = features[0].shape[1]
    return pooled if pooled.shape[1] == channels else pooled[:, :channels].clone()


def roi_align_backward(
    module: Module,
    grad: Tensor,
    shapes: Sequence[Sequence[int]],
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    channels_last: bool,
) -> list[Tensor]:
    if len(shapes) > MAX_LEVELS:
        first, rest = (
            roi_align_backward(module, grad, part, rois, part_levels, part_pooling, channels_last)
            for part, part_levels, part_pooling in _split(shapes, levels, pooling)
        )
        return first + rest
    pooled = _vectorized(grad, rois.dtype)
    padded = [(images, pooled.shape[1], height, width) for images, _, height, width in shapes]
    if torch.are_deterministic_algorithms_enabled():
        stem, maps = "gather", [empty_map(pooled, shape, True) for shape in padded]
    else:
        stem, maps = "scatter", [empty_map(rois, shape, True).zero_() for shape in padded]
    _launch(module, stem, maps, pooled, rois, levels, pooling)
    return [level[:, : grad.shape[1]] for level in maps]


def roi_align_accumulate(
    module: Module,
    totals: Sequence[Tensor],
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
) -> None:
    if (
        torch.are_deterministic_algorithms_enabled()
        or len(totals) > MAX_LEVELS
        or grad.shape[1] * grad.itemsize % VECTOR_BYTES
        or not all(map(_is_vectorized, totals))
    ):
        accumulate_with(partial(roi_align_backward, module), totals, grad, rois, levels, pooling)
    else:
        _launch(module, "scatter", totals, _vectorized(grad, rois.dtype), rois, levels, pooling)


def _split(
    per_level: Sequence, levels: Tensor, pooling: Pooling
) -> list[tuple[Sequence, Tensor, Pooling]]:
    """Split the levels into those that fit in one launch and the rest."""
    return [
        (per_level[part], levels - part.start, pooling._replace(scales=pooling.scales[part]))
        for part in (slice(0, MAX_LEVELS), slice(MAX_LEVELS, None))
    ]


def _is_vectorized(tensor: Tensor) -> bool:
    has_whole_vectors = tensor.shape[1] * tensor.itemsize % VECTOR_BYTES == 0
    return has_whole_vectors and is_channels_last(tensor) and tensor.data_ptr() % VECTOR_BYTES == 0


def _vectorized(tensor: Tensor, geometry: torch.dtype) -> Tensor:
    """Return `tensor` [N, C, H, W] channels-last, with C padded to aligned 16-byte vectors."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16) and geometry == torch.float32
    tensor = tensor if is_half else tensor.to(geometry)
    if _is_vectorized(tensor):
        return tensor
    images, channels, height, width = tensor.shape
    missing = -channels % (VECTOR_BYTES // tensor.itemsize)
    padded = empty_map(tensor, (images, channels + missing, height, width), True)
    padded[:, :channels].copy_(tensor)
    padded[:, channels:].zero_()
    return padded


def _launch(
    module: Module,
    stem: str,
    maps: Sequence[Tensor],
    pooled: Tensor,
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
) -> None:
    images, channels = maps[0].shape[:2]
    pyramid = Pyramid(level_count=len(maps), images=images, channels=channels)
    for number, (level, scale) in enumerate(zip(maps, pooling.scales, strict=True)):
        pyramid.levels[number] = Level(level.data_ptr(), *level.shape[2:], scale)
    if stem == "gather":
        slices = math.ceil(channels * pooled.itemsize / (WARP * VECTOR_BYTES))
        strips = max(level.shape[2] * math.ceil(level.shape[3] / _WARPS) for level in maps)
        grid, warps = (blocks_for(images * strips * slices), len(maps)), _WARPS
    else:
        # A warp count that splits a row of bins evenly: 7 for a row of 7 or 14.
        warps = math.ceil(pooling.width / math.ceil(pooling.width / _WARPS))
        grid = (blocks_for(len(rois) * pooling.height), 1)
    module.launch(
        kernel_name(f"roi_align_{stem}", pooled.dtype),
        grid,
        (WARP, warps),
        pyramid,
        Bins(pooling.height, pooling.width, pooling.sampling_ratio, pooling.aligned),
        rois.contiguous(),
        levels.contiguous(),
        len(rois),
        pooled,
    )
