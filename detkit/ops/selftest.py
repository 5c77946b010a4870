"""A quick comparison of a backend's kernels with the reference, on normal and degenerate input."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detkit.ops import reference
from detkit.ops.contract import Backend, Pooling, geometry_dtype

_DEGENERATE_BOXES = [
    [3, 3, 3, 3],
    [40, 30, 8, 2],
    [-1e9, -1e9, 1e9, 1e9],
    [0, math.nan, 9, math.inf],
]

Check = Callable[[Backend, torch.device], Sequence[Tensor]]


def find_failures(kernels: Backend, device: torch.device) -> list[str]:
    """Return the names of the checks in which `kernels` disagree with the reference."""
    failures = []
    for name, check, tolerance in _checks():
        found, expected = check(kernels, device), check(reference, torch.device("cpu"))
        if not all(
            ours.shape == exact.shape
            and torch.allclose(ours.cpu().double(), exact.double(), tolerance, tolerance)
            for ours, exact in zip(found, expected, strict=True)
        ):
            failures.append(name)
    return failures


def _checks() -> Iterator[tuple[str, Check, float]]:
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        tolerance = max(torch.finfo(dtype).eps, 1e-4)
        yield f"RoIAlign in {name}", functools.partial(_pool, dtype), tolerance
        for title, deterministic in (("backward", False), ("deterministic backward", True)):
            check = functools.partial(_pool_backward, dtype, deterministic)
            yield f"RoIAlign's {title} in {name}", check, tolerance
        yield (
            f"RoIAlign's summed backward in {name}",
            functools.partial(_accumulate, dtype),
            tolerance,
        )
        if dtype.itemsize >= 4:
            yield f"NMS in {name}", functools.partial(_suppress, dtype), 0
            yield f"matching in {name}", functools.partial(_match, dtype), 0


def _random(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def _boxes(images: int, count: int) -> Tensor:
    noise = _random(images, count, 4)
    corner = noise[..., :2] * 60 - 8
    boxes = torch.cat([corner, corner + 12 + noise[..., 2:] * 24], dim=2)
    boxes[:, -len(_DEGENERATE_BOXES) :] = torch.tensor(_DEGENERATE_BOXES)
    return boxes


_SHAPES = [(2, 40, 14, 18), (2, 40, 7, 9)]
_POOLINGS = [Pooling([0.25, 0.125], 3, 4, 2, True), Pooling([0.25, 0.125], 2, 2, 0, False)]


def _rois(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return RoIs and their levels. The first rows have an invalid image index or level."""
    images, levels = torch.arange(16.0) % 2, torch.arange(16) // 2 % 2
    images[:3], levels[3:5] = torch.tensor([-1, 2, math.nan]), torch.tensor([-1, 2])
    rois = torch.cat([images[:, None], _boxes(1, 16)[0]], dim=1)
    return rois.to(like.device, geometry_dtype(like)), levels.to(like.device)


def _pool(dtype: torch.dtype, kernels: Backend, device: torch.device) -> list[Tensor]:
    maps = [_random(*shape).to(device, dtype) for shape in _SHAPES]
    return [kernels.roi_align(maps, *_rois(maps[0]), pooling, True) for pooling in _POOLINGS]


def _pool_backward(
    dtype: torch.dtype, deterministic: bool, kernels: Backend, device: torch.device
) -> list[Tensor]:
    before: dict[str, Any] = {
        "mode": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        maps = []
        for pooling in _POOLINGS:
            grad = _random(16, _SHAPES[0][1], pooling.height, pooling.width).to(device, dtype)
            maps += kernels.roi_align_backward(grad, _SHAPES, *_rois(grad), pooling, True)
        return maps
    finally:
        torch.use_deterministic_algorithms(**before)


def _accumulate(dtype: torch.dtype, kernels: Backend, device: torch.device) -> list[Tensor]:
    grad = _random(16, _SHAPES[0][1], 3, 4).to(device, dtype)
    rois, levels = _rois(grad)
    totals = [_random(*shape).to(rois, memory_format=torch.channels_last) for shape in _SHAPES]
    kernels.roi_align_accumulate(totals, grad, rois, levels, _POOLINGS[0])
    return totals


def _suppress(dtype: torch.dtype, kernels: Backend, device: torch.device) -> list[Tensor]:
    # More boxes than the CUDA kernels take in one chunk.
    boxes = _boxes(2, 4400).to(device, dtype)
    groups = (_random(2, 4400) * 3).long().to(device) - 1
    return [kernels.nms(boxes, groups, 0.3, limit) for limit in (10, 300)]


def _match(dtype: torch.dtype, kernels: Backend, device: torch.device) -> Sequence[Tensor]:
    candidates, objects = _boxes(1, 700).to(device, dtype), _boxes(2, 12).to(device, dtype)
    return *kernels.match(candidates, objects), kernels.in_crowd(candidates, objects)
