"""The binding of the Winograd kernel. Maps and weights are fp32 with the channels last."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from detkit.ops.contract import empty_map
from detkit.ops.cpu.kernels import call, fields

CHANNEL_STEP = 32  # the widest build's panel

_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)


class _ConvArgs(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "input weight output bias"),
        *fields(c_int64, "images height width inputs outputs wanted is_double threads"),
    )


def _run(wanted: int, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
    sizes = dict(zip(("images", "inputs", "height", "width"), x.shape, strict=True))
    tensors = {"input": x, "weight": weight, "output": y, "bias": bias}
    call(
        "detkit_conv3x3", _ConvArgs, x.dtype, **tensors, **sizes, outputs=len(weight), wanted=wanted
    )


def _packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class Conv3x3(torch.autograd.Function):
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
