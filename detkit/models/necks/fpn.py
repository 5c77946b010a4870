"""The feature pyramid network, FPN (Lin et al., 2017)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detkit.config.schema import FpnSettings
from detkit.models.layers.conv import Conv
from detkit.models.layers.init import init_xavier
from detkit.models.necks.neck import Neck
from detkit.ops import fast_paths
from detkit.ops.cpu import buffers
from detkit.ops.layers import has_kernels
from detkit.structures import FeatureSpec


class FPN(Neck):
    """Feature pyramid network: lateral 1x1 convolutions, a top-down path and 3x3 outputs.

    It has one level for each input, and a subsampled one on top that only the RPN reads.
    """

    def __init__(self, inputs: Sequence[FeatureSpec], settings: FpnSettings) -> None:
        super().__init__()
        channels = settings.channels

        def conv(inputs: int, kernel: int) -> nn.Conv2d:
            return init_xavier(Conv(inputs, channels, kernel, settings.norm))

        self.laterals = nn.ModuleList(conv(spec.channels, 1) for spec in inputs)
        self.outputs = nn.ModuleList(conv(channels, 3) for _ in inputs)
        self.pooled = [FeatureSpec(channels, spec.stride) for spec in inputs]
        self.specs = [*self.pooled, FeatureSpec(channels, 2 * inputs[-1].stride)]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(features))):
            merged = self.laterals[index](features[index])
            if above is not None:
                factor = self.specs[index + 1].stride // self.specs[index].stride
                merged = _add_upsampled(merged, above, factor)
            levels.insert(0, self.outputs[index](merged))
            above = merged
        return [*levels, nn.functional.max_pool2d(levels[-1], kernel_size=1, stride=2)]


def _add_upsampled(fine: Tensor, coarse: Tensor, factor: int) -> Tensor:
    """Return `fine` plus `coarse`, upsampled `factor` times by nearest neighbour."""
    if has_kernels(fine, coarse):
        return _AddUpsampled.apply(fine, coarse, factor)
    if not fast_paths.is_enabled(fine.device):
        return nn.functional.interpolate(coarse, scale_factor=float(factor)).add_(fine)
    # Broadcasting avoids the upsampled copy, which CUDA's autocast would make in float32.
    total = _as_blocks(fine, factor) + _as_blocks(coarse, 1)
    return total.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _as_blocks(x: Tensor, side: int) -> Tensor:
    """Return a view of `x` [B, C, H, W] as [B, H / side, side, W / side, side, C]."""
    return x.permute(0, 2, 3, 1).unflatten(2, (-1, side)).unflatten(1, (-1, side))


class _AddUpsampled(torch.autograd.Function):
    """The same sum in one pass, into memory that the CPU has ready."""

    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor, factor: int) -> Tensor:
        total, ctx.factor = buffers.empty(fine.shape, channels_last=True), factor
        torch.add(_as_blocks(fine, factor), _as_blocks(coarse, 1), out=_as_blocks(total, factor))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, nn.functional.avg_pool2d(grad, ctx.factor, divisor_override=1), None
