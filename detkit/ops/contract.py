"""The interface that every kernel backend implements, and their shared helpers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Pooling(NamedTuple):
    """RoIAlign's parameters: level scales, output size and sampling."""

    scales: Sequence[float]  # feature pixels per image pixel, for each level
    height: int
    width: int
    sampling_ratio: int  # samples per bin side; 0 is adaptive
    aligned: bool


class Backend(Protocol):
    """The kernels for one type of device.

    `primitives` has checked shapes and dtypes but not values, so a kernel must be memory-safe for
    any value. Boxes are fp32 or fp64, and sums are accumulated in that dtype.
    """

    def roi_align(
        self,
        features: Sequence[Tensor],
        rois: Tensor,
        levels: Tensor,
        pooling: Pooling,
        channels_last: bool,
    ) -> Tensor:
        """Pool `rois` [K, 5] from `features[levels]` into [K, C, height, width].

        A RoI with an invalid image index or level, or a non-finite corner, gives zeros.
        `channels_last` is a hint: the caller converts the result to that layout if necessary.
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
        """Return the gradient of `roi_align` for each level, given the levels' `shapes`."""

    def roi_align_accumulate(
        self, totals: Sequence[Tensor], grad: Tensor, rois: Tensor, levels: Tensor, pooling: Pooling
    ) -> None:
        """Add the gradient of `roi_align` to `totals`: channels-last maps in the boxes' dtype."""

    def nms(self, boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
        """Return the indices [B, limit] of the first boxes kept in each image, padded with -1.

        `boxes` [B, N, 4] are sorted by descending score. A box suppresses only boxes of its own
        group in `groups` [B, N], and rows with a negative group are ignored.
        """

    def match(self, candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Match `candidates` [B or 1, N, 4] to the ground-truth `objects` [B, G, 4] by IoU.

        Returns three tensors [B, N]: each candidate's highest IoU, the first object with that IoU,
        and whether the candidate is (or ties for) some object's best match at an IoU above 0.
        """

    def in_crowd(self, candidates: Tensor, crowds: Tensor) -> Tensor:
        """Return [B, N]: whether over half of a candidate lies in one of `crowds` [B, R, 4]."""


def accumulate_with(
    backward: Callable[..., list[Tensor]],
    totals: Sequence[Tensor],
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
) -> None:
    """Implement `Backend.roi_align_accumulate` with a `backward` that allocates its own maps."""
    shapes = [total.shape for total in totals]
    maps = backward(grad.to(rois.dtype), shapes, rois, levels, pooling, True)
    for total, level in zip(totals, maps, strict=True):
        total += level


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether `tensor` [N, C, H, W] is contiguous in NHWC order."""
    return tensor.is_contiguous(memory_format=torch.channels_last)


def memory_format(channels_last: bool) -> torch.memory_format:
    """Return the channels-last or the contiguous memory format."""
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Return an uninitialised feature map with the dtype and device of `like`."""
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last)
    )


def geometry_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype for box arithmetic: fp64 if any tensor is fp64, else fp32.

    Half precision is too coarse: bf16 cannot tell 1333 from 1336.
    """
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32
