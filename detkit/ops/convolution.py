"""Convolution, through the Winograd kernel where that applies and through PyTorch elsewhere."""

from typing import Any

import torch
from torch import Tensor, nn

from detkit.ops import backends
from detkit.ops.cpu import library
from detkit.ops.cpu.conv3x3 import CHANNEL_STEP, Conv3x3

_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Takes the arguments of `torch.nn.functional.conv2d`, in the form that `nn.Conv2d` keeps."""
    if geometry == _PLAIN and weight.shape[2:] == (3, 3) and _suits_winograd(x, weight, bias):
        return Conv3x3.apply(x, weight, bias)
    return nn.functional.conv2d(x, weight, bias, *geometry)


def _suits_winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return (
        not is_traced
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and not torch.is_autocast_enabled("cpu")
        and (x.ndim == 4 and x.shape[1] == weight.shape[1])
        and (bias is None or bias.shape == weight.shape[:1])
        and all(count > 0 and count % CHANNEL_STEP == 0 for count in weight.shape[:2])
        and backends.choose(x.device).name == "native"
        and hasattr(library.load(), "detkit_conv3x3")  # Microsoft's compiler does not build it
    )


class Conv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def use_fast_convolutions(network: nn.Module) -> None:
    """Changes the class of each plain 3x3 layer in place, which keeps its weights and its name."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.kernel_size == (3, 3)
            and layer.padding_mode == "zeros"
        ):
            layer.__class__ = Conv2d
