"""Autograd binding of the matrix product, as a linear layer or a 1x1 convolution, in fp32."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from detkit.ops.cpu import buffers
from detkit.ops.cpu.kernels import call, can_read, fields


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


def is_plain_backward(grad: Tensor) -> bool:
    """Return whether a kernel may take `grad`, which it may not for a second derivative."""
    return not torch.is_grad_enabled() and can_read(grad)


def relu_backward(grad: Tensor, y: Tensor | None) -> Tensor:
    """Return the gradient before a ReLU whose output is `y`, or `grad` if there was none."""
    if y is None:
        return grad
    if not is_plain_backward(grad):
        return grad * (y > 0)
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
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad, is_map = relu_backward(grad, y), weight.ndim == 4
        rows, grad_x, grad_weight = _as_rows(grad, is_map), None, None

        def product(left: Tensor, right: Tensor, shape: torch.Size) -> Tensor:
            if is_plain_backward(grad):
                return matmul(left, right, buffers.empty(shape, is_map))
            if is_map:
                return (left @ right).reshape(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
            return (left @ right).reshape(shape)

        if wanted[0]:
            grad_x = product(rows, weight.flatten(1), ctx.shape)
        if wanted[1]:
            grad_weight = product(rows.T, _as_rows(x, is_map), weight.shape)
        grad_bias = rows.sum(0) if wanted[2] else None
        return grad_x, grad_weight, grad_bias, grad if wanted[3] else None, None


def _as_rows(x: Tensor, is_map: bool) -> Tensor:
    """Return `x` as [pixels or tokens, channels]."""
    x = x.movedim(1, -1) if is_map else x
    return x.reshape(-1, x.shape[-1])
