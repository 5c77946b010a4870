"""Autograd binding of the matrix product, as a linear layer or a 1x1 convolution, in fp32."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from detkit.ops.cpu import buffers
from detkit.ops.cpu.kernels import call, fields


class _MatmulArgs(ctypes.Structure):
    """Mirrors the structure in matmul.cpp."""

    _fields_ = (
        *fields(c_void_p, "left right bias residual output"),
        *fields(c_int64, "rows depth columns left_transposed right_transposed"),
        *fields(c_int64, "relu is_double threads"),
    )


def matmul(
    left: Tensor,
    right: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Fill `output` with `left` [M, K] times `right` [K, N], plus `bias` [N] and `residual`.

    No side may be 0. `output` and `residual` hold M * N values in row-major order, in any shape.
    """
    left, right = (own if own.T.is_contiguous() else own.contiguous() for own in (left, right))
    call(
        "detkit_matmul",
        _MatmulArgs,
        left.dtype,
        left=left,
        right=right,
        bias=None if bias is None else bias.contiguous(),
        residual=residual,
        output=output,
        rows=len(left),
        depth=len(right),
        columns=right.shape[1],
        left_transposed=not left.is_contiguous(),
        right_transposed=not right.is_contiguous(),
        relu=relu,
    )
    return output


def relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    """Return the gradient before a ReLU, from its output `y` and laid out like that."""
    before = buffers.empty(y.shape, channels_last=not y.is_contiguous())
    return torch.ops.aten.threshold_backward.grad_input(grad, y, 0, grad_input=before)


class Pointwise(torch.autograd.Function):
    """A linear layer on `x` [..., K], or with a 4-D weight a 1x1 convolution on [N, K, H, W].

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
        is_map, ctx.shape = weight.ndim == 4, x.shape
        shape, rows = list(x.shape), _as_rows(x, is_map)
        shape[1 if is_map else -1] = len(weight)
        if residual is not None:
            residual = _as_rows(residual, is_map).contiguous()
        y = matmul(rows, weight.flatten(1).T, buffers.empty(shape, is_map), bias, residual, relu)
        ctx.save_for_backward(rows, weight, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad, is_map = grad if y is None else relu_backward(grad, y), weight.ndim == 4
        rows, grad_x, grad_weight = _as_rows(grad, is_map), None, None
        if wanted[0]:
            grad_x = matmul(rows, weight.flatten(1), buffers.empty(ctx.shape, is_map))
        if wanted[1]:
            grad_weight = matmul(rows.T, x, buffers.empty(weight.shape, is_map))
        grad_bias = rows.sum(0) if wanted[2] else None
        return grad_x, grad_weight, grad_bias, grad if wanted[3] else None, None


def _as_rows(x: Tensor, is_map: bool) -> Tensor:
    """Return `x` as [pixels or tokens, channels]."""
    x = x.movedim(1, -1) if is_map else x
    return x.reshape(-1, x.shape[-1])
