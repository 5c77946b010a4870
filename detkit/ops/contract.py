"""What every back end provides, and the few helpers that they share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Pooling(NamedTuple):
    """How RoIAlign samples."""

    scales: Sequence[float]  # feature pixels per image pixel, for each level
    height: int
    width: int
    sampling_ratio: int  # samples per bin side; 0 is adaptive
    aligned: bool


class Backend(Protocol):
    """Kernels for one kind of device.

    Shapes and dtypes have been checked by `primitives`; values have not, and must do no harm.
    Boxes are fp32 or fp64, and sums are taken in that type.
    """

    def roi_align(
        self,
        features: Sequence[Tensor],
        rois: Tensor,
        levels: Tensor,
        pooling: Pooling,
        channels_last: bool,
    ) -> Tensor:
        """Pools `rois` [K, 5] from `features[levels]` into [K, C, height, width].

        A row with no such image or level, or with a corner that is not finite, gives zeros.
        `channels_last` is the layout that the caller will convert the result to, if need be.
        """

    def roi_align_backward(
        self,
        grad: Tensor,
        shapes: Sequence[Sequence[int]],
        rois: Tensor,
        levels: Tensor,
        pooling: Pooling,
        channels_last: bool,
    ) -> list[Tensor]:
        """The gradient of `roi_align` for each level."""

    def roi_align_accumulate(
        self, totals: Sequence[Tensor], grad: Tensor, rois: Tensor, levels: Tensor, pooling: Pooling
    ) -> None:
        """Adds that gradient to `totals`, which are channels-last and of the boxes' dtype."""

    def nms(self, boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
        """The first `limit` rows [B, limit] that survive in each image, then -1.

        `boxes` [B, N, 4] come best first. Boxes compete within their group [B, N] only, and rows
        of a negative group are passed over.
        """

    def match(self, candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compares `candidates` [B or 1, N, 4] with `objects` [B, G, 4].

        Returns three [B, N]: the highest IoU, the first object that has it, and whether the
        candidate is among some object's best, at an IoU above 0.
        """

    def in_crowd(self, candidates: Tensor, crowds: Tensor) -> Tensor:
        """[B, N]: whether over half of each of `candidates` lies in one of `crowds` [B, R, 4]."""


def accumulate_with(
    backward: Callable[..., list[Tensor]],
    totals: Sequence[Tensor],
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
) -> None:
    """`Backend.roi_align_accumulate`, from a `roi_align_backward` that makes maps of its own."""
    shapes = [total.shape for total in totals]
    maps = backward(grad.to(rois.dtype), shapes, rois, levels, pooling, True)
    for total, level in zip(totals, maps, strict=True):
        total += level


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last)
    )


def geometry_dtype(*tensors: Tensor) -> torch.dtype:
    """Box arithmetic is at least fp32: bf16 cannot tell 1333 from 1336."""
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32
