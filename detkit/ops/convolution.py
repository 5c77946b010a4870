"""2D convolution with faster CPU kernels for 3x3 and 1x1 layers, and PyTorch's for the rest."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from detkit.ops import backends
from detkit.ops.cpu import library
from detkit.ops.cpu.conv3x3 import CHANNEL_STEP, Conv3x3

_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups
_POINTWISE = ((0, 0), (1, 1), 1)  # padding, dilation and groups; any stride


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Convolve like `torch.nn.functional.conv2d`, with a faster CPU kernel where one applies.

    `geometry` is stride, padding, dilation and groups, in the form that `nn.Conv2d` stores them.
    """
    if _is_eager_fp32_on_cpu(x, weight, bias):
        if geometry == _PLAIN and weight.shape[2:] == (3, 3) and _suits_winograd(x, weight):
            return Conv3x3.apply(x, weight, bias)
        if geometry[1:] == _POINTWISE and weight.shape[2:] == (1, 1) and weight.requires_grad:
            return _Conv1x1.apply(x[:, :, :: geometry[0][0], :: geometry[0][1]], weight, bias)
    return nn.functional.conv2d(x, weight, bias, *geometry)


class _Conv1x1(torch.autograd.Function):
    """1x1 convolution with a matmul backward: the weight gradient is about 3x oneDNN's speed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(x, weight)
        return nn.functional.conv2d(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pixels, rows = (part.permute(0, 2, 3, 1).flatten(0, 2) for part in (x, grad))
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = (rows @ weight.flatten(1)).unflatten(0, (len(x), *x.shape[2:]))
            grad_x = grad_x.permute(0, 3, 1, 2)
        if ctx.needs_input_grad[1]:
            grad_weight = (rows.T @ pixels).view_as(weight)
        if ctx.needs_input_grad[2]:
            grad_bias = rows.sum(0)
        return grad_x, grad_weight, grad_bias


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    return (
        all(count > 0 and count % CHANNEL_STEP == 0 for count in weight.shape[:2])
        and backends.choose(x.device).name == "native"
        and hasattr(library.load(), "detkit_conv3x3")  # Microsoft's compiler does not build it
    )


def _is_eager_fp32_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether the CPU kernels apply. Mismatched shapes are left for PyTorch to report."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return (
        not is_traced
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and not torch.is_autocast_enabled("cpu")
        and (x.ndim == 4 and x.shape[1] == weight.shape[1])
        and (bias is None or bias.shape == weight.shape[:1])
    )


class Conv2d(nn.Conv2d):
    """An `nn.Conv2d` that runs through `conv2d`."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def use_fast_convolutions(network: nn.Module) -> None:
    """Turn each plain 3x3 `nn.Conv2d` into a `Conv2d` in place, keeping its weights and name."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.kernel_size == (3, 3)
            and layer.padding_mode == "zeros"
        ):
            layer.__class__ = Conv2d
