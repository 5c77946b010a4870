"""The RPN head, which runs densely on whole feature maps or sparsely at sampled anchors."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.models.layers.init import init_normal
from detkit.models.layers.sealed import Sealed, is_plain
from detkit.models.rpn.anchors import AnchorLocations
from detkit.ops import fast_paths
from detkit.ops.contract import geometry_dtype
from detkit.ops.padded import gather_rows
from detkit.ops.pooling import pool_levels


class RPNHead(Sealed):
    """Predicts an objectness logit and box deltas for each anchor.

    All levels share the 3x3 convolutions. Levels with the same number of anchors per cell share
    their output channels too.
    """

    def __init__(self, channels: int, anchor_counts: Sequence[int], convs: int) -> None:
        super().__init__()
        distinct = list(dict.fromkeys(anchor_counts))
        starts = dict(zip(distinct, itertools.accumulate(distinct, initial=0), strict=False))
        # Each level's range of output channels in `objectness`.
        self.anchor_ranges = [(starts[count], starts[count] + count) for count in anchor_counts]
        self.convs = nn.ModuleList(
            init_normal(nn.Conv2d(channels, channels, 3, padding=1), 0.01) for _ in range(convs)
        )
        self.objectness = init_normal(nn.Conv2d(channels, sum(distinct), 1), 0.01)
        self.deltas = init_normal(nn.Conv2d(channels, 4 * sum(distinct), 1), 0.01)

    def forward(self, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return, for each level, the logits [B, A] and deltas [B, A, 4] of its A anchors."""
        can_join = is_plain(self.objectness) and is_plain(self.deltas)
        is_fast = can_join and fast_paths.is_enabled(features[0].device)
        joined = self._joined_outputs() if is_fast else None
        outputs = []
        for x, (start, end) in zip(features, self.anchor_ranges, strict=True):
            for conv in self.convs:
                x = conv(x).relu_()
            if joined:
                logits = F.conv2d(x, *joined).permute(0, 2, 3, 1)
                deltas = logits[..., self.objectness.out_channels :]
            else:
                logits = self.objectness(x).permute(0, 2, 3, 1)
                deltas = self.deltas(x).permute(0, 2, 3, 1)
            logits, deltas = logits[..., start:end], deltas[..., 4 * start : 4 * end]
            # In two steps: AOTInductor compiles a single reshape wrongly for dynamic image sizes.
            outputs.append((logits.flatten(1), deltas.unflatten(3, (-1, 4)).flatten(1, 3)))
        return outputs

    def _joined_outputs(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of both output layers fused, so that a map is read once.

        The output channels are padded to a multiple of 8, which tensor cores need.
        """
        weight = torch.cat([self.objectness.weight, self.deltas.weight])
        bias = torch.cat([self.objectness.bias, self.deltas.bias])  # type: ignore[list-item]
        missing = -len(bias) % 8
        return F.pad(weight, (0, 0) * 3 + (0, missing)), F.pad(bias, (0, missing))

    def at(self, features: Sequence[Tensor], locations: AnchorLocations) -> tuple[Tensor, Tensor]:
        """Return `forward`'s logits [B, S] and deltas [B, S, 4] at `locations` [B, S] only.

        The loss reads a few hundred of some 200,000 anchors. Running on their receptive fields
        alone gives the same gradient as the dense pass, for almost no work.
        """
        x, inside = _patches(features, locations, radius=len(self.convs))
        for conv in self.convs:
            # Zeros outside the map reproduce each convolution's padding in `forward`.
            if isinstance(conv, nn.Conv2d) and is_plain(conv):
                x = F.conv2d(x * inside, conv.weight, conv.bias).relu()
            else:
                x = conv(x * inside)[:, :, 1:-1, 1:-1].relu()
            inside = inside[:, :, 1:-1, 1:-1]
        slot = locations.slot
        for level, (start, _) in enumerate(self.anchor_ranges):
            if start:
                slot = slot + start * (locations.level == level)
        slot = slot.reshape(-1, 1)
        logits = self.objectness(x).flatten(1).gather(1, slot)
        deltas = gather_rows(self.deltas(x).reshape(x.shape[0], -1, 4), slot)
        return logits.reshape(locations.slot.shape), deltas.reshape(*locations.slot.shape, 4)


def _patches(
    features: Sequence[Tensor], locations: AnchorLocations, radius: int
) -> tuple[Tensor, Tensor]:
    """Crop the square patch around each of `locations` [B, S].

    Return the patches [B * S, C, side, side], and a mask [B * S, 1, side, side] of the pixels
    that lie inside their feature map.
    """
    side = 2 * radius + 1
    image = torch.arange(locations.level.shape[0], device=locations.level.device)
    image = image[:, None].expand_as(locations.level).flatten()
    level, top, left = (x.flatten() for x in (locations.level, locations.row, locations.column))
    top, left = top - radius, left - radius

    # RoIAlign with one sample on each pixel's centre copies pixels, from all levels at once.
    rois = torch.stack([image, left, top, left + side, top + side], dim=1)
    rois, scales = rois.to(geometry_dtype(features[0])), [1.0] * len(features)
    patches = pool_levels(features, rois, level, scales, side, side, 1, True, True)

    height, width = locations.height.flatten(), locations.width.flatten()
    steps = torch.arange(side, device=level.device)
    y, x = top[:, None] + steps, left[:, None] + steps
    on_rows, on_columns = (y >= 0) & (y < height[:, None]), (x >= 0) & (x < width[:, None])
    return patches, on_rows[:, None, :, None] & on_columns[:, None, None, :]
