"""Synchronised BatchNorm. Unlike PyTorch's, it handles padded rows and runs on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from detkit.models.layers.conv import PaddedBatchNorm
from detkit.ops import fast_paths
from detkit.utils import torch_private

_OTHER_AXES = (0, 2, 3)

AllReduce = Callable[[Tensor], object]  # sums a tensor over the processes, in place


class SyncBatchNorm(PaddedBatchNorm):
    """BatchNorm whose statistics span all processes; with one process, a plain BatchNorm.

    Every process must call it, even one that has no rows.
    """

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        self.weight, self.bias = norm.weight, norm.bias
        torch_private.own_buffers(self).update(torch_private.own_buffers(norm))
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include one

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        if not (self.training and dist.is_initialized() and dist.get_world_size() > 1):
            return self.act(super().forward(input, valid))
        can_fuse = input.is_cuda and len(input) > 0 and not torch.compiler.is_compiling()
        normalise = self.fused if can_fuse and fast_paths.is_enabled(input.device) else self.plain
        return self.act(normalise(input, valid, _all_reduce))

    def plain(self, input: Tensor, valid: Tensor | None, reduce: AllReduce) -> Tensor:
        """Normalise with ordinary operators, in the precision of the weights."""
        if valid is None:
            valid = input.new_ones(len(input), dtype=torch.bool)
        kept = valid[:, None, None, None]
        with torch.no_grad():
            count, mean, variance = _global_moments(input.to(self.weight.dtype), kept, reduce)
            self.update_running_stats(count, mean, variance)
        invstd = torch.rsqrt(variance + self.eps)
        return _Normalise.apply(reduce, input, self.weight, self.bias, kept, count, mean, invstd)

    def fused(self, input: Tensor, valid: Tensor | None, reduce: AllReduce) -> Tensor:
        """Normalise with PyTorch's fused CUDA kernels.

        It makes the same all-reduce calls as `plain`, so processes may take different paths.
        """
        kept = None if valid is None else valid[:, None, None, None]
        x = _zero_padding(input, kept)
        with torch.no_grad():
            cells = x.numel() // x.shape[1]
            local_mean, invstd = (
                part.double() for part in torch_private.batch_norm_stats(x, self.eps)
            )
            # Rows of zeros add nothing to either sum, so only the count must leave them out.
            counts = torch.full_like(local_mean, cells)
            counts = counts if valid is None else counts * valid.double().mean()
            squares = cells * (invstd**-2 - self.eps + local_mean**2)
            count, mean, variance = _reduce_moments(
                counts.round(), cells * local_mean, squares, self.weight.dtype, reduce
            )
            self.update_running_stats(count, mean, variance)
        invstd = torch.rsqrt(variance + self.eps)
        output = _FusedNormalise.apply(reduce, x, self.weight, self.bias, count, mean, invstd)
        return _zero_padding(output, kept)


def convert_sync_batch_norm(model: nn.Module) -> None:
    """Replace each trainable BatchNorm of `model` in place. The state dict keeps its keys."""
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            model.set_submodule(name, SyncBatchNorm(norm))


def _all_reduce(tensor: Tensor) -> None:
    dist.all_reduce(tensor)


def _global_moments(x: Tensor, kept: Tensor, reduce: AllReduce) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean [C] and variance [C] over all processes, in one all-reduce."""
    count = kept.sum() * x.shape[2] * x.shape[3]
    local_mean = torch.where(kept, x, 0).sum(_OTHER_AXES) / count.clamp(min=1)
    scatter = torch.where(kept, x - local_mean[:, None, None], 0).square().sum(_OTHER_AXES)
    local_mean = local_mean.double()
    counts = count.double().expand_as(local_mean)
    return _reduce_moments(
        counts, count * local_mean, scatter + count * local_mean**2, x.dtype, reduce
    )


def _reduce_moments(
    counts: Tensor, totals: Tensor, squares: Tensor, dtype: torch.dtype, reduce: AllReduce
) -> tuple[Tensor, Tensor, Tensor]:
    """All-reduce counts, sums and sums of squares, and return the count, mean and variance.

    Each input is [C] in float64, because raw second moments cancel badly.
    """
    sums = torch.stack([counts, totals, squares])
    reduce(sums)
    mean, square = sums[1:] / sums[0].clamp(min=1)
    return sums[0, 0].to(dtype), mean.to(dtype), (square - mean**2).clamp(min=0).to(dtype)


def _zero_padding(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else torch.where(kept, x, 0)


def _standardise(x: Tensor, kept: Tensor, mean: Tensor, invstd: Tensor) -> Tensor:
    return torch.where(kept, (x - mean[:, None, None]) * invstd[:, None, None], 0)


class _Normalise(torch.autograd.Function):
    """Normalises with given statistics. Saves only its input, where autograd would save copies."""

    @staticmethod
    def forward(
        ctx: Any, reduce: AllReduce, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor
    ) -> Tensor:
        ctx.reduce = reduce
        kept, _, mean, invstd = statistics
        ctx.save_for_backward(x, weight, *statistics)
        standard = _standardise(x, kept, mean, invstd)
        return torch.addcmul(bias[:, None, None], standard, weight[:, None, None]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, kept, count, mean, invstd = ctx.saved_tensors
        standard = _standardise(x, kept, mean, invstd)
        gradient = torch.where(kept, gradient.to(weight.dtype), 0)
        grad_weight, grad_bias = (gradient * standard).sum(_OTHER_AXES), gradient.sum(_OTHER_AXES)
        shared = torch.stack([grad_weight, grad_bias])
        ctx.reduce(shared)
        slope, offset = shared[:, :, None, None] / count.clamp(min=1)
        grad_x = (gradient - offset - standard * slope) * (weight * invstd)[:, None, None]
        return (
            None,
            torch.where(kept, grad_x, 0).to(x.dtype),
            grad_weight,
            grad_bias,
            None,
            None,
            None,
            None,
        )


class _FusedNormalise(torch.autograd.Function):
    """`_Normalise` on a GPU. The caller zeroes the padded rows of the input and the output."""

    @staticmethod
    def forward(
        ctx: Any, reduce: AllReduce, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor
    ) -> Tensor:
        ctx.reduce = reduce
        count, mean, invstd = statistics
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(x, weight, count, mean, invstd)
        # `invstd` already includes eps.
        return torch_private.batch_norm_elemt(x, weight, bias, mean, invstd, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, invstd = ctx.saved_tensors
        inputs = (gradient.contiguous(memory_format=torch.channels_last), x, mean, invstd, weight)
        *_, grad_weight, grad_bias = torch_private.batch_norm_backward_reduce(
            *inputs, True, True, True
        )
        shared = torch.stack([grad_weight, grad_bias])
        ctx.reduce(shared)
        counts = count.clamp(min=1).int()[None]
        grad_x = torch_private.batch_norm_backward_elemt(
            *inputs, shared[1], shared[0] / invstd, counts
        )
        return None, grad_x, grad_weight, grad_bias, None, None, None
