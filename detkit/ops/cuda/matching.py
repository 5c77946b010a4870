"""Launches match.cu."""

import ctypes
import math

import torch
from torch import Tensor

from detkit.ops.cuda.driver import THREADS, Module, blocks_for, kernel_name

KERNELS = [
    kernel_name(stem, dtype)
    for stem in ("match_objects", "match_candidates")
    for dtype in (torch.float32, torch.float64)
]


class Sizes(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("images", "count", "object_count", "candidate_stride")
    )


def match(module: Module, candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    images, count = len(objects), candidates.shape[1]
    iou = candidates.new_empty((images, count))
    index = torch.empty_like(iou, dtype=torch.int64)
    is_best = torch.empty_like(iou, dtype=torch.bool)
    peaks = index.new_zeros(objects.shape[:2])
    sizes = Sizes(images, count, objects.shape[1], 0 if len(candidates) == 1 else count)
    inputs = (sizes, candidates.contiguous(), objects.contiguous(), peaks)
    grid = (blocks_for(images * math.ceil(count / THREADS)),)
    module.launch(kernel_name("match_objects", iou.dtype), grid, (THREADS,), *inputs, iou, index)
    module.launch(kernel_name("match_candidates", iou.dtype), grid, (THREADS,), *inputs, is_best)
    return iou, index, is_best
