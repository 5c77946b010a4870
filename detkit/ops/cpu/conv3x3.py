"""Autograd binding of the Winograd 3x3 convolution. Tensors are fp32 and channels-last."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from detkit.ops.cpu import buffers
from detkit.ops.cpu.kernels import call, fields
from detkit.ops.cpu.matmul import is_plain_backward, relu_backward

CHANNEL_STEP = 32  # channel counts must be multiples of this: kPanel in the widest build

_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)


class _ConvArgs(ctypes.Structure):
    """Mirrors the structure in conv3x3.cpp, where `mode` is called `wanted`."""

    _fields_ = (
        *fields(c_void_p, "input weight output bias residual"),
        *fields(c_int64, "images height width inputs outputs mode relu is_double threads"),
    )


def _run(mode: int, x: Tensor, weight: Tensor, y: Tensor, **epilogue: Any) -> None:
    sizes = dict(zip(("images", "inputs", "height", "width"), x.shape, strict=True))
    tensors = {"input": x, "weight": weight, "output": y, **epilogue}
    call("detkit_conv3x3", _ConvArgs, x.dtype, **tensors, **sizes, outputs=len(weight), mode=mode)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class Conv3x3(torch.autograd.Function):
    """3x3 convolution with stride 1 and padding 1, by Winograd's F(4x4, 3x3).

    `residual` is added to the result, which then passes through ReLU if `relu` is true.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        y = buffers.empty((len(x), len(weight), *x.shape[2:]), channels_last=True)
        bias = None if bias is None else bias.contiguous()
        residual = None if residual is None else _packed(residual)
        _run(_OUTPUT, _packed(x), _packed(weight), y, bias=bias, residual=residual, relu=relu)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, y if relu else None)
        ctx.shape = x.shape
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad, grad_x, grad_weight = relu_backward(grad, y), None, None
        if not is_plain_backward(grad):
            grad_x = conv2d_input(ctx.shape, weight, grad, padding=1) if wanted[0] else None
            grad_weight = conv2d_weight(x, weight.shape, grad, padding=1) if wanted[1] else None
        else:
            grad = _packed(grad)
            if wanted[0]:
                grad_x = buffers.empty(ctx.shape, channels_last=True)
                _run(_INPUT_GRADIENT, grad_x, _packed(weight), grad)
            if wanted[1]:
                grad_weight = buffers.empty(weight.shape, channels_last=True)
                _run(_WEIGHT_GRADIENT, _packed(x), grad_weight, grad)
        grad_bias = grad.permute(0, 2, 3, 1).reshape(-1, len(weight)).sum(0) if wanted[2] else None
        return grad_x, grad_weight, grad_bias, grad if wanted[3] else None, None
