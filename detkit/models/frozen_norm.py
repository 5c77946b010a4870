"""BatchNorm with fixed statistics, folded into the convolution before it where that is possible.

Both layers keep the names and shapes of those they replace, so a state dict fits either form.
"""

import torch
from torch import Tensor, nn

from detkit.ops.convolution import conv2d


class FrozenNorm(nn.Module):
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d, folded: bool) -> None:
        super().__init__()
        for name, tensor in norm.state_dict().items():
            if "." not in name:
                self.register_buffer(name, tensor)
        self.eps = norm.eps
        self.folded = folded
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include it

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * torch.rsqrt(self.running_var + self.eps)
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.folded:
            scale, shift = (part.to(x.dtype)[:, None, None] for part in self.scale_and_shift())
            x = torch.addcmul(shift, x, scale)
        return self.act(x)


class FoldedConv(nn.Module):
    """Scales its weight by the frozen norm that follows, which saves two passes over the output."""

    def __init__(self, conv: nn.Conv2d, norm: FrozenNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self.bias = conv.bias
        self.geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.following = (norm,)  # in a tuple, or it would be registered twice

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.following[0].scale_and_shift()
        bias = shift if self.bias is None else shift + self.bias * scale
        return conv2d(x, self.weight * scale[:, None, None, None], bias, *self.geometry)


def freeze_norm(network: nn.Module, norm_name: str, conv_name: str | None) -> None:
    """Freezes one BatchNorm. `conv_name` is a convolution that feeds it and nothing else."""
    norm = network.get_submodule(norm_name)
    conv = network.get_submodule(conv_name) if conv_name else None
    assert isinstance(norm, nn.BatchNorm2d)
    # A subclass may pad or standardise in its own way.
    if conv_name and type(conv) is nn.Conv2d and conv.padding_mode == "zeros":
        frozen = FrozenNorm(norm, folded=True)
        network.set_submodule(conv_name, FoldedConv(conv, frozen))
    else:
        frozen = FrozenNorm(norm, folded=False)
    network.set_submodule(norm_name, frozen)
