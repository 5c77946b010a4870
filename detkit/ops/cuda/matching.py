"""Launchers for match.cu: anchor matching and the crowd test, as `Backend` documents them."""

import ctypes
import math

import torch
from torch import Tensor

from detkit.ops.cuda.driver import THREADS, Module, blocks_for, kernel_name

KERNELS = [
    kernel_name(stem, dtype)
    for stem in ("match_objects", "match_candidates", "match_crowds")
    for dtype in (torch.float32, torch.float64)
]


class Sizes(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("images", "count", "object_count", "candidate_stride")
    )


def match(module: Module, candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    iou = candidates.new_empty((len(objects), candidates.shape[1]))
    index = torch.empty_like(iou, dtype=torch.int64)
    is_best = torch.empty_like(iou, dtype=torch.bool)
    peaks = index.new_zeros(objects.shape[:2])
    sizes, grid = _launch_config(candidates, objects)
    inputs = (sizes, candidates.contiguous(), objects.contiguous(), peaks)
    module.launch(kernel_name("match_objects", iou.dtype), grid, (THREADS,), *inputs, iou, index)
    module.launch(kernel_name("match_candidates", iou.dtype), grid, (THREADS,), *inputs, is_best)
    return iou, index, is_best


def in_crowd(module: Module, candidates: Tensor, crowds: Tensor) -> Tensor:
    found = candidates.new_empty((len(crowds), candidates.shape[1]), dtype=torch.bool)
    sizes, grid = _launch_config(candidates, crowds)
    inputs = (sizes, candidates.contiguous(), crowds.contiguous())
    module.launch(kernel_name("match_crowds", crowds.dtype), grid, (THREADS,), *inputs, found)
    return found


def _launch_config(candidates: Tensor, objects: Tensor) -> tuple[Sizes, tuple[int]]:
    """Return the kernels' `Sizes` argument and their grid."""
    images, count = len(objects), candidates.shape[1]
    sizes = Sizes(images, count, objects.shape[1], 0 if len(candidates) == 1 else count)
    return sizes, (blocks_for(images * math.ceil(count / THREADS)),)
