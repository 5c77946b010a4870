"""A feature pyramid whose RoIAlign calls share one gradient buffer.

With plain autograd, each call's backward pass zeroes float32 maps of the whole pyramid, converts
them and adds them to those of the other calls. Here a chain of placeholder tensors ("links") runs
through the calls. The chain's gradient is the one buffer, which each call adds to and passes on.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detkit.ops import primitives
from detkit.ops.contract import Pooling, geometry_dtype
from detkit.ops.cpu import buffers
from detkit.ops.layers import has_kernels


class SharedPyramid(Sequence[Tensor]):
    """A sequence of feature maps [B, C, H, W] whose `pool` calls share one gradient buffer."""

    def __init__(self, maps: Sequence[Tensor], links: list[Tensor], gradient_scale: float) -> None:
        self.maps, self.links, self.gradient_scale = maps, links, gradient_scale

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, index: Any) -> Any:
        return self.maps[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.maps)

    def with_gradient_scale(self, factor: float) -> "SharedPyramid":
        """Return a view with the same buffer, whose `pool` scales its gradient by `factor`."""
        return SharedPyramid(self.maps, self.links, self.gradient_scale * factor)

    def pool(self, rois: Tensor, levels: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
        """Run `primitives.roi_align` on the first `len(pooling.scales)` levels."""
        count = len(pooling.scales)
        maps = [level.detach() for level in self.maps[:count]]
        pooled, *links = _Pool.apply(
            pooling, channels_last, self.gradient_scale, rois, levels, *maps, *self.links[:count]
        )
        self.links[:count] = links
        return pooled


def share_gradient(maps: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return `maps` as a `SharedPyramid`, or as they are if one of them needs no gradient."""
    if not all(level.requires_grad for level in maps):
        return maps
    return SharedPyramid(maps, [_StartChain.apply(level) for level in maps], 1.0)


class _StartChain(torch.autograd.Function):
    """Creates a level's first link: one value expanded to [B, H, W, C].

    Autograd starts the gradient of the chain's last link at zero, which creates the buffer.
    """

    @staticmethod
    def forward(ctx: Any, level: Tensor) -> Tensor:
        ctx.dtype = level.dtype
        return level.new_empty((), dtype=geometry_dtype(level)).expand_as(level.permute(0, 2, 3, 1))

    @staticmethod
    def backward(ctx: Any, total: Tensor) -> Tensor:
        return total.permute(0, 3, 1, 2).to(ctx.dtype)


class _Pool(torch.autograd.Function):
    """RoIAlign whose backward pass adds to the links' gradient instead of returning new maps."""

    @staticmethod
    def forward(
        ctx: Any,
        pooling: Pooling,
        channels_last: bool,
        gradient_scale: float,
        rois: Tensor,
        levels: Tensor,
        *maps_and_links: Tensor,
    ) -> tuple[Tensor, ...]:
        maps = list(maps_and_links[: len(pooling.scales)])
        ctx.save_for_backward(rois, levels)
        ctx.pooling, ctx.gradient_scale = pooling, gradient_scale
        if has_kernels(maps[0]):  # autograd's own zeros would be fresh memory
            ctx.set_materialize_grads(False)
        ctx.shapes = [link.shape for link in maps_and_links[len(maps) :]]
        pooled = primitives.roi_align(maps, rois, levels, *pooling, channels_last)
        # New links: `torch.compile` rejects a function that returns views of its inputs.
        blank = rois.new_empty(())
        return pooled, *[blank.expand(link.shape) for link in maps_and_links[len(maps) :]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        totals = [
            buffers.empty(shape).zero_() if total is None else total
            for total, shape in zip(given, ctx.shapes, strict=True)
        ]
        scales, _, _, sampling_ratio, aligned = ctx.pooling
        rois, levels = ctx.saved_tensors
        if grad is not None:
            grad = grad if ctx.gradient_scale == 1 else grad * ctx.gradient_scale
            # In place, which is safe because each link has one reader.
            primitives.roi_align_accumulate(
                totals, grad, rois, levels, scales, sampling_ratio, aligned
            )
        return *[None] * (5 + len(totals)), *totals
