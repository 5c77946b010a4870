"""BatchNorm over all processes. Unlike PyTorch's, it takes padding and runs on a CPU."""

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
    """Every process must call it, if need be without rows. Alone it is a plain BatchNorm."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        self.weight, self.bias = norm.weight, norm.bias
        torch_private.own_buffers(self).update(torch_private.own_buffers(norm))
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include it

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        if not (self.training and dist.is_initialized() and dist.get_world_size() > 1):
            return self.act(super().forward(input, valid))
        can_fuse = input.is_cuda and len(input) > 0 and not torch.compiler.is_compiling()
        normalise = self.fused if can_fuse and fast_paths.are_on(input.device) else self.plain
        return self.act(normalise(input, valid, _all_reduce))

    def plain(self, input: Tensor, valid: Tensor | None, reduce: AllReduce) -> Tensor:
        """From ordinary operators, in the weights' precision."""
        if valid is None:
            valid = input.new_ones(len(input), dtype=torch.bool)
        kept = valid[:, None, None, None]
        with torch.no_grad():
            count, mean, variance = _shared_moments(input.to(self.weight.dtype), kept, reduce)
            self.track(count, mean, variance)
        spread = torch.rsqrt(variance + self.eps)
        return _Normalise.apply(reduce, input, self.weight, self.bias, kept, count, mean, spread)

    def fused(self, input: Tensor, valid: Tensor | None, reduce: AllReduce) -> Tensor:
        """From PyTorch's CUDA kernels. Its exchanges are `plain`'s, so processes may differ."""
        kept = None if valid is None else valid[:, None, None, None]
        x = _zero_padding(input, kept)
        with torch.no_grad():
            cells = x.numel() // x.shape[1]
            centre, spread = (part.double() for part in torch_private.batch_norm_stats(x, self.eps))
            # Rows of zeros add nothing to either sum, so only the count must leave them out.
            own = torch.full_like(centre, cells)
            own = own if valid is None else own * valid.double().mean()
            squares = cells * (spread**-2 - self.eps + centre**2)
            count, mean, variance = _exchange(
                own.round(), cells * centre, squares, self.weight.dtype, reduce
            )
            self.track(count, mean, variance)
        spread = torch.rsqrt(variance + self.eps)
        output = _FusedNormalise.apply(reduce, x, self.weight, self.bias, count, mean, spread)
        return _zero_padding(output, kept)


def convert_sync_batch_norm(model: nn.Module) -> None:
    """Replaces each BatchNorm that learns, and keeps the names of its weights."""
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            model.set_submodule(name, SyncBatchNorm(norm))


def _all_reduce(tensor: Tensor) -> None:
    dist.all_reduce(tensor)


def _shared_moments(x: Tensor, kept: Tensor, reduce: AllReduce) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean [C] and the variance [C], in one exchange."""
    own = kept.sum() * x.shape[2] * x.shape[3]
    centre = torch.where(kept, x, 0).sum(_OTHER_AXES) / own.clamp(min=1)
    scatter = torch.where(kept, x - centre[:, None, None], 0).square().sum(_OTHER_AXES)
    centre = centre.double()
    counts = own.double().expand_as(centre)
    return _exchange(counts, own * centre, scatter + own * centre**2, x.dtype, reduce)


def _exchange(
    counts: Tensor, totals: Tensor, squares: Tensor, dtype: torch.dtype, reduce: AllReduce
) -> tuple[Tensor, Tensor, Tensor]:
    """Each argument is [C] in float64, because raw second moments cancel badly."""
    sums = torch.stack([counts, totals, squares])
    reduce(sums)
    mean, square = sums[1:] / sums[0].clamp(min=1)
    return sums[0, 0].to(dtype), mean.to(dtype), (square - mean**2).clamp(min=0).to(dtype)


def _zero_padding(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else torch.where(kept, x, 0)


def _standardise(x: Tensor, kept: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    return torch.where(kept, (x - mean[:, None, None]) * spread[:, None, None], 0)


class _Normalise(torch.autograd.Function):
    """Keeps only its input for the backward pass, where autograd would keep several copies."""

    @staticmethod
    def forward(
        ctx: Any, reduce: AllReduce, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor
    ) -> Tensor:
        ctx.reduce = reduce
        kept, _, mean, spread = statistics
        ctx.save_for_backward(x, weight, *statistics)
        standard = _standardise(x, kept, mean, spread)
        return torch.addcmul(bias[:, None, None], standard, weight[:, None, None]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, kept, count, mean, spread = ctx.saved_tensors
        standard = _standardise(x, kept, mean, spread)
        gradient = torch.where(kept, gradient.to(weight.dtype), 0)
        of_weight, of_bias = (gradient * standard).sum(_OTHER_AXES), gradient.sum(_OTHER_AXES)
        shared = torch.stack([of_weight, of_bias])
        ctx.reduce(shared)
        slope, offset = shared[:, :, None, None] / count.clamp(min=1)
        of_x = (gradient - offset - standard * slope) * (weight * spread)[:, None, None]
        return (
            None,
            torch.where(kept, of_x, 0).to(x.dtype),
            of_weight,
            of_bias,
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
        count, mean, spread = statistics
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(x, weight, count, mean, spread)
        return torch_private.batch_norm_elemt(
            x, weight, bias, mean, spread, 0
        )  # `spread` has the epsilon

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, spread = ctx.saved_tensors
        inputs = (gradient.contiguous(memory_format=torch.channels_last), x, mean, spread, weight)
        *_, of_weight, of_bias = torch_private.batch_norm_backward_reduce(*inputs, True, True, True)
        shared = torch.stack([of_weight, of_bias])
        ctx.reduce(shared)
        counts = count.clamp(min=1).int()[None]
        of_x = torch_private.batch_norm_backward_elemt(
            *inputs, shared[1], shared[0] / spread, counts
        )
        return None, of_x, of_weight, of_bias, None, None, None
