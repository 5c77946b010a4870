"""The Muon optimiser (Jordan et al., 2024): momentum, with each matrix's update orthogonalised.

AdamW moves a new layer mostly along a few directions. Muon moves it equally along all, so the heads
learn in far fewer steps.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from detkit.ops.layers import batched_matmul

# A narrower matrix, such as an output layer, is left to AdamW. No 3x3 convolution is such a layer.
_MIN_SIDE, _MIN_CONV_SIDE = 48, 16

# Each Newton-Schulz step maps a singular value s to a * s + b * s**3 + c * s**5.
_STEPS = [(3.4445, -4.775, 2.0315)] * 5
_UPDATE_RMS = 0.2  # AdamW's, so that the two share one learning rate (Liu et al., 2025)


def is_matrix(weight: Tensor) -> bool:
    """Return whether a layer's `weight` is wide enough in both its inputs and its outputs."""
    least = _MIN_CONV_SIDE if weight.shape[2:].numel() >= 9 else _MIN_SIDE
    return weight.ndim > 1 and min(len(weight), weight.shape[1:].numel()) >= least


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices` [N, R, C] with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
    if x.device.type != "cpu":
        for a, b, c in _STEPS:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    if x.shape[2] < 2 * x.shape[1]:
        for step in _STEPS:
            x = batched_matmul(_factor(batched_matmul(x, x.mT), *step), x)
        return x
    # A wide matrix is multiplied only twice. This needs all of fp32, which a GPU may not use.
    gram = batched_matmul(x, x.mT)
    product = factor = _factor(gram, *_STEPS[0])
    for step in _STEPS[1:]:
        gram = batched_matmul(batched_matmul(factor, gram), factor)
        factor = _factor(gram, *step)
        product = batched_matmul(factor, product)
    return batched_matmul(product, x)


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """Return the matrices [N, R, R] by which one Newton-Schulz step multiplies."""
    factor = batched_matmul(gram, gram).mul_(c).add_(gram, alpha=b)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay, for linear layers and convolutions.

    Like PyTorch's fused optimisers, it unscales gradients and skips a step on the device.
    """

    grad_scale: Tensor | float = 1.0
    found_inf: Tensor | float = 0.0

    def __init__(
        self, groups: Iterable[Any], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = collections.defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Update weights of one shape, as a batch."""
        taken, beta = 1 - self.found_inf, group["momentum"]
        gradients = torch.stack([_as_stored(weight.grad).flatten(1) for weight in weights])
        gradients = gradients.nan_to_num_(0, 0, 0).mul_(taken)  # those of a skipped step
        scale = torch.as_tensor(self.grad_scale).nan_to_num(1)
        for weight, gradient in zip(weights, gradients.div_(scale), strict=True):
            state = self.state[weight]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(gradient)
            gradient.lerp_(state["momentum"].lerp_(gradient, (1 - beta) * taken), beta)
        lr = group["lr"] * taken
        updates = orthogonalize(gradients)
        updates.mul_(lr * _UPDATE_RMS * math.sqrt(max(gradients.shape[1:])))
        kept = 1 - lr * group["weight_decay"]
        for weight, update in zip(map(_as_stored, weights), updates, strict=True):
            weight.mul_(kept).sub_(update.reshape(weight.shape))


def _as_stored(weight: Tensor) -> Tensor:
    """Return a convolution's weight with its input channels last, as they lie in memory."""
    return weight.movedim(1, -1)
