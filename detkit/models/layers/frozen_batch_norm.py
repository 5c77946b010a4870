"""Frozen BatchNorm, folded into the preceding convolution where possible.

Both layers keep the names and shapes of those they replace, so a state dict fits either form.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from detkit.ops.layers import conv2d
from detkit.utils import torch_private


class FrozenBatchNorm(nn.Module):
    """BatchNorm with fixed statistics and fixed affine parameters.

    If `folded`, the preceding convolution applies the scale and shift, and this layer only the
    activation.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d, folded: bool) -> None:
        super().__init__()
        for name, tensor in norm.state_dict().items():
            if "." not in name:
                self.register_buffer(name, tensor)
        self.width, self.eps = norm.num_features, norm.eps
        self.folded = folded
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include one
        self.precomputed: tuple[Tensor, Tensor] | None = None  # during `precompute_norms` only

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """Return the per-channel scale and shift, each [C], that the norm amounts to."""
        if precomputed := self.precomputed:
            return precomputed
        scale = self.weight * torch.rsqrt(self.running_var + self.eps)
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.folded:
            scale, shift = (part.to(x.dtype)[:, None, None] for part in self.scale_and_shift())
            x = torch.addcmul(shift, x, scale)
        return self.act(x)


class FoldedConv(nn.Module):
    """A convolution with the next frozen norm folded in, saving two passes over the output."""

    def __init__(self, conv: nn.Conv2d, norm: FrozenBatchNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self.bias = conv.bias
        self.geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.following = (norm,)  # in a tuple, or it would be registered twice

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        scale, shift = self.following[0].scale_and_shift()
        bias = shift if self.bias is None else shift + self.bias * scale
        weight = self.weight * scale[:, None, None, None]
        return conv2d(x, weight, bias, *self.geometry, residual=residual, relu=relu)


@contextlib.contextmanager
def precompute_norms(norms: Sequence[FrozenBatchNorm]) -> Iterator[None]:
    """Compute the scales and shifts of all `norms` at once: 9 kernel launches, not 5 per norm.

    The norms must share one eps. Nothing is cached after the block, so a change to a norm's
    buffers always takes effect.
    """
    weight, bias, mean, variance = (
        torch.cat([torch_private.own_buffers(norm)[name] for norm in norms])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = weight * torch.rsqrt(variance + norms[0].eps)
    widths = [norm.width for norm in norms]
    pairs = zip(scale.split(widths), (bias - mean * scale).split(widths), strict=True)
    try:
        for norm, pair in zip(norms, pairs, strict=True):
            vars(norm)["precomputed"] = pair  # Module.__setattr__ would cost as much as a launch
        yield
    finally:
        for norm in norms:
            vars(norm)["precomputed"] = None


def freeze_norm(network: nn.Module, norm_name: str, conv_name: str | None) -> None:
    """Replace one BatchNorm of `network` with a `FrozenBatchNorm`, in place.

    `conv_name` is a convolution that feeds this norm and nothing else; the norm is folded into it.
    """
    norm = network.get_submodule(norm_name)
    conv = network.get_submodule(conv_name) if conv_name else None
    assert isinstance(norm, nn.BatchNorm2d)
    # A subclass may pad or standardise in its own way.
    if conv_name and type(conv) is nn.Conv2d and conv.padding_mode == "zeros":
        frozen = FrozenBatchNorm(norm, folded=True)
        network.set_submodule(conv_name, FoldedConv(conv, frozen))
    else:
        frozen = FrozenBatchNorm(norm, folded=False)
    network.set_submodule(norm_name, frozen)
