"""The convolution with optional normalisation that the FPN and the heads use."""

import math

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from detkit.config.schema import HeadNorm
from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm
from detkit.ops.layers import Conv2d

_GROUPS = 32


class Conv(Conv2d):
    """A size-preserving convolution, followed by the norm that `norm` names.

    With a norm it has no bias, which the norm would cancel.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, norm: HeadNorm) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=norm == "none")
        self.norm: FrozenBatchNorm | PaddedBatchNorm | nn.GroupNorm | LayerNorm2d | None = None
        if norm == "batch":
            self.norm = PaddedBatchNorm(outputs)
        elif norm == "group":
            self.norm = nn.GroupNorm(math.gcd(_GROUPS, outputs), outputs)
        elif norm == "layer":
            self.norm = LayerNorm2d(outputs)
        elif norm == "frozen":
            self.norm = FrozenBatchNorm(nn.BatchNorm2d(outputs), folded=True)

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """Convolve and normalise `input` [N, C, H, W]. `valid` [N] is False for padded rows."""
        if isinstance(self.norm, FrozenBatchNorm):
            scale, shift = self.norm.scale_and_shift()
            return self._conv_forward(input, self.weight * scale[:, None, None, None], shift)
        x = super().forward(input)
        if isinstance(self.norm, PaddedBatchNorm):
            return self.norm(x, valid)
        return x if self.norm is None else self.norm(x)


class PaddedBatchNorm(nn.BatchNorm2d):
    """BatchNorm that excludes padded rows from its statistics."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        if valid is None or not self.training:
            return super().forward(input)
        x, kept = input.to(self.weight.dtype), valid[:, None, None, None]
        count = (valid.sum() * x.shape[2] * x.shape[3]).to(x.dtype)
        mean = torch.where(kept, x, 0).sum((0, 2, 3)) / count.clamp(min=1)
        centred = torch.where(kept, x - mean[:, None, None], 0)
        variance = centred.square().sum((0, 2, 3)) / count.clamp(min=1)
        self.update_running_stats(count, mean, variance)
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return (centred * scale[:, None, None] + self.bias[:, None, None]).to(input.dtype)

    @torch.no_grad()
    def update_running_stats(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        """Update the running statistics from a batch of `count` values per channel."""
        momentum = self.momentum * (count > 1).to(mean.dtype)  # no update from an empty batch
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
        self.num_batches_tracked += 1
