"""Convolutions and linear layers: on detkit's CPU kernels where one applies, else on PyTorch's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from detkit.ops import backends
from detkit.ops.cpu import buffers, library
from detkit.ops.cpu.conv3x3 import CHANNEL_STEP, Conv3x3
from detkit.ops.cpu.matmul import Pointwise, matmul
from detkit.ops.cpu.strips import in_strips
from detkit.utils import torch_private

_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups
_POINTWISE = ((0, 0), (1, 1), 1)  # padding, dilation and groups; any stride
_MIN_PRODUCTS = 1 << 21  # in fewer, the kernel does not make up for the Python around it


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *geometry: Any,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Convolve like `torch.nn.functional.conv2d`, then add `residual` and apply ReLU if asked.

    `geometry` is stride, padding, dilation and groups, in the form that `nn.Conv2d` stores them.
    """
    is_own = has_kernels(x, weight, bias, residual) and isinstance(geometry[0], tuple)
    if is_own and x.ndim == 4 and _fits(x.shape[1], weight, bias):
        kernel: Any = None
        if geometry == _PLAIN and weight.shape[2:] == (3, 3) and _suits_winograd(weight):
            kernel, own = Conv3x3, x
        elif geometry[1:] == _POINTWISE and weight.shape[2:] == (1, 1) and _is_large(x, weight):
            kernel, own = Pointwise, _subsample(x, *geometry[0])
        if kernel and (residual is None or residual.shape == (len(x), len(weight), *own.shape[2:])):
            return kernel.apply(own, weight, bias, residual, relu)
        if _is_centred(weight.shape[2:], *geometry[:3]) and not _needs_grad(x, weight, bias):
            convolve = functools.partial(_convolve, weight, bias, geometry)
            y = in_strips(convolve, x, len(weight), weight.shape[2], geometry[0][0])
            return _finish(y, residual, relu)
    return _finish(_convolve(weight, bias, geometry, x), residual, relu)


def _convolve(weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...], x: Tensor) -> Tensor:
    return nn.functional.conv2d(x, weight, bias, *geometry)


def _finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    y = y if residual is None else y.add_(residual)
    return y.relu_() if relu else y


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """Compute `torch.nn.functional.linear`, and apply ReLU if asked."""
    if has_kernels(x, weight, bias) and _is_large(x, weight) and _fits(x.shape[-1], weight, bias):
        return Pointwise.apply(x, weight, bias, None, relu)
    return _finish(nn.functional.linear(x, weight, bias), None, relu)


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left` [B, M, K] times `right` [B, K, N]. Use it without gradients."""
    (count, rows, depth), columns = left.shape, right.shape[2]
    is_large = rows * depth * columns >= _MIN_PRODUCTS
    if not (has_kernels(left, right) and is_large and right.shape[:2] == (count, depth)):
        return left @ right
    products = buffers.empty((count, rows, columns))
    for operands in zip(left, right, products, strict=True):
        matmul(*operands)
    return products


def has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Return whether the CPU kernels take these tensors: they are fp32, and nothing traces them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if not (isinstance(x, Tensor) and x.is_cpu):  # torch.fx passes a proxy
        return False
    tensors = [own for own in (x, *others) if own is not None]
    return (
        all(type(own) in (Tensor, nn.Parameter) for own in tensors)
        and all(own.is_cpu and own.dtype == torch.float32 for own in tensors)
        and all(own.layout == torch.strided and not own.is_nested for own in tensors)
        and not (torch.is_autocast_enabled("cpu") or torch_private.is_intercepted())
        and backends.choose(x.device).name == "native"
        and hasattr(library.load(), "detkit_matmul")  # Microsoft's compiler does not build them
    )


def _fits(inputs: int, weight: Tensor, bias: Tensor | None) -> bool:
    """Mismatched shapes are left for PyTorch to report."""
    return inputs == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])


def _is_large(x: Tensor, weight: Tensor) -> bool:
    return x.ndim > 1 and x.numel() * len(weight) >= _MIN_PRODUCTS


def _suits_winograd(weight: Tensor) -> bool:
    return all(count > 0 and count % CHANNEL_STEP == 0 for count in weight.shape[:2])


def _is_centred(window: Any, stride: Any, padding: Any, dilation: Any) -> bool:
    """Return whether the window is a dense odd square, padded by half, with one stride."""
    side, step = window[0], stride[0]
    wanted = (side, side), (step, step), (side // 2, side // 2), (1, 1)
    return side % 2 == 1 and (window, stride, padding, dilation) == wanted


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(own is not None and own.requires_grad for own in tensors)


def _subsample(x: Tensor, rows: int, columns: int) -> Tensor:
    """Return `x[:, :, ::rows, ::columns]`. Slices would make two gradients, both channels first."""
    return x if rows == columns == 1 else nn.functional.avg_pool2d(x, 1, (rows, columns))


class Conv2d(nn.Conv2d):
    """An `nn.Conv2d` that runs through `conv2d`."""

    def _conv_forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False
    ) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return conv2d(input, weight, bias, *geometry, relu=relu)


class Linear(nn.Linear):
    """An `nn.Linear` that runs through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return linear(input, self.weight, self.bias)
        # TorchScript compiles only the branch that it takes
        return nn.functional.linear(input, self.weight, self.bias)


class MaxPool2d(nn.MaxPool2d):
    """The `nn.MaxPool2d` of a ResNet's stem, which runs in strips if it needs no gradient."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            has_kernels(input)
            and input.ndim == 4
            and _is_stem_pool(self)
            and not _needs_grad(input)
        ):
            return in_strips(super().forward, input, input.shape[1], 3, 2)
        return super().forward(input)


def _is_stem_pool(pool: nn.MaxPool2d) -> bool:
    geometry = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    return geometry == (3, 2, 1, 1) and not (pool.ceil_mode or pool.return_indices)


def use_fast_kernels(layer: nn.Module) -> None:
    """Turn a plain convolution, linear layer or max pool into its subclass here, in place."""
    if type(layer) is nn.Linear:
        layer.__class__ = Linear
    elif type(layer) is nn.MaxPool2d:
        layer.__class__ = MaxPool2d
    elif (
        type(layer) is nn.Conv2d
        and layer.kernel_size in ((1, 1), (3, 3))
        and layer.padding_mode == "zeros"
    ):
        layer.__class__ = Conv2d
