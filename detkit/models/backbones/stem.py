"""Adapts a backbone's first convolutions, its stem, to another number of bands."""

import torch
from torch import Tensor, nn

from detkit.models.layers.frozen_batch_norm import FoldedConv


def adapt_kernel(weight: Tensor, channels: int) -> Tensor:
    """Return a convolution's `weight` [O, C, h, w] for `channels` inputs.

    Further channels share the old ones' kernels in turn, and fewer share those that are left
    over. Either way, the response to an image whose channels are all alike stays the same.
    """
    old = weight.shape[1]
    if channels <= old:
        return weight[:, :channels] + weight[:, channels:].sum(1, keepdim=True) / channels
    source = torch.arange(channels, device=weight.device) % old
    return weight[:, source] / source.bincount()[source, None, None]


def adapt_stem(network: nn.Module, channels: int) -> None:
    """Make the convolutions of three inputs take `channels`."""
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d | FoldedConv):
            continue
        groups = layer.geometry[-1] if isinstance(layer, FoldedConv) else layer.groups
        if (layer.weight.shape[1], groups) == (3, 1):
            weight = adapt_kernel(layer.weight.detach(), channels)
            layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
            if isinstance(layer, nn.Conv2d):
                layer.in_channels = channels
