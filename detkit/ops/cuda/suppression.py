"""Launcher for nms.cu, one chunk of boxes at a time. It never synchronises with the host."""

import ctypes
import math
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from detkit.ops.cuda.driver import THREADS, WARP, Module, kernel_name

CHUNK = 4096  # boxes; a multiple of THREADS, and at most kMaxChunk in nms.cu
MAX_IMAGES_PER_LAUNCH = 64  # each needs a bit mask of 2 MB
SIFTING_BLOCKS = 64  # the most blocks of nms_sift for each slab of THREADS boxes

KERNELS = ["nms_scan"] + [
    kernel_name(stem, dtype)
    for stem in ("nms_mask", "nms_sift")
    for dtype in (torch.float32, torch.float64)
]


class Chunk(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("groups", "kept", "kept_counts", "mask", "alive")),
        *((name, c_int64) for name in ("count", "limit", "capacity", "first", "size")),
    )


def nms(module: Module, boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    kept = groups.new_full((len(boxes), limit), -1)
    if limit == 0 or groups.numel() == 0:
        return kept
    for first in range(0, len(boxes), MAX_IMAGES_PER_LAUNCH):
        part = slice(first, first + MAX_IMAGES_PER_LAUNCH)
        _suppress(
            module,
            boxes[part].contiguous(),
            groups[part].contiguous(),
            float(threshold),
            kept[part],
        )
    return kept


def _suppress(
    module: Module, boxes: Tensor, groups: Tensor, threshold: float, kept: Tensor
) -> None:
    (images, count), limit = groups.shape, kept.shape[1]
    capacity = min(CHUNK, math.ceil(count / THREADS) * THREADS)
    kept_counts = groups.new_zeros(images)
    mask = groups.new_empty((images, capacity // WARP, capacity), dtype=torch.int32)
    alive = groups.new_empty((images, capacity), dtype=torch.bool)
    addresses = [tensor.data_ptr() for tensor in (groups, kept, kept_counts, mask, alive)]
    for first in range(0, count, CHUNK):
        chunk = Chunk(*addresses, count, limit, capacity, first, min(CHUNK, count - first))
        slabs = math.ceil(chunk.size / THREADS)
        sifting = min(math.ceil(min(first, limit) / THREADS), SIFTING_BLOCKS)  # 0 for chunk 0
        for stem, grid_height in (("nms_mask", slabs), ("nms_sift", sifting)):
            name = kernel_name(stem, boxes.dtype)
            module.launch(name, (slabs, grid_height, images), (THREADS,), chunk, boxes, threshold)
        module.launch("nms_scan", (1, 1, images), (THREADS,), chunk)
