"""timm's ResNet blocks, with the ReLUs and the residual sum inside the CPU's convolutions."""

from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from detkit.models.layers.frozen_batch_norm import FoldedConv, FrozenBatchNorm
from detkit.ops.layers import has_kernels
from detkit.utils import torch_private

_KINDS = {"conv": FoldedConv, "bn": FrozenBatchNorm, "act": nn.ReLU}  # by name; else an identity


class _Fused(nn.Module):
    """Runs a block in one call a convolution, while it has only the layers that this stands for."""

    downsample: Any

    def forward(self, x: Tensor) -> Tensor:
        if not (has_kernels(x) and _is_fusable(self)):
            return super().forward(x)
        *convs, last = (layer for layer in self.children() if type(layer) is FoldedConv)
        shortcut = x if self.downsample is None else self.downsample(x)
        for conv in convs:
            x = conv(x, relu=True)
        return last(x, shortcut, relu=True)


class FusedBasicBlock(_Fused, BasicBlock):
    """The block of ResNet-18 and ResNet-34."""


class FusedBottleneck(_Fused, Bottleneck):
    """The block of ResNet-50 and deeper."""


def fuse_residual_block(module: nn.Module) -> None:
    """Change the class of `module` in place if it is a ResNet block. Its weights stay."""
    if type(module) is BasicBlock:
        module.__class__ = FusedBasicBlock
    elif type(module) is Bottleneck:
        module.__class__ = FusedBottleneck


def _is_fusable(block: nn.Module) -> bool:
    """A user may wrap or hook a layer at any time, and must then see its true output.

    A checkpointed block has its own `forward`, and must run the same way both times.
    """
    return "forward" not in vars(block) and all(
        type(layer) is _KINDS.get(name.rstrip("123"), nn.Identity)
        and type(getattr(layer, "act", nn.Identity())) is nn.Identity
        and not torch_private.is_watched(layer)
        for name, layer in block.named_children()
        if name != "downsample"
    )
