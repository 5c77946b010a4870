"""Autograd binding of the Winograd 3x3 convolution. Tensors are fp32 and channels-last."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from detkit.ops.contract import empty_map
from detkit.ops.cpu.kernels import call, fields

CHANNEL_STEP = 32  # channel counts must be multiples of this: kPanel in the widest build

_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)


class _ConvArgs(ctypes.Structure):
    """Mirrors the structure in conv3x3.cpp, where `mode` is called `wanted`."""

    _fields_ = (
        *fields(c_void_p, "input weight output bias"),
        *fields(c_int64, "images height width inputs outputs mode is_double threads"),
    )


def _run(mode: int, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
    sizes = dict(zip(("images", "inputs", "height", "width"), x.shape, strict=True))
    tensors = {"input": x, "weight": weight, "output": y, "bias": bias}
    call("detkit_conv3x3", _ConvArgs, x.dtype, **tensors, **sizes, outputs=len(weight), mode=mode)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class Conv3x3(torch.autograd.Function):
    """3x3 convolution with stride 1 and padding 1, by Winograd's F(4x4, 3x3)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = _packed(x), _packed(weight)
        y = empty_map(x, (len(x), len(weight), *x.shape[2:]), channels_last=True)
        _run(_OUTPUT, x, weight, y, None if bias is None else bias.contiguous())
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, _packed(grad)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            _run(_INPUT_GRADIENT, grad_x := torch.empty_like(x), weight, grad)
        if ctx.needs_input_grad[1]:
            _run(_WEIGHT_GRADIENT, x, grad_weight := torch.empty_like(weight), grad)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        return grad_x, grad_weight, grad_bias
