"""Pools regions from the pyramid level that suits their size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.config.schema import RoiAlignSettings
from detkit.ops.pooling import assign_levels, pool_levels
from detkit.structures import FeatureSpec


class RoIPooler:
    """Reads the first `len(specs)` feature maps that it is given."""

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        size: int,
        settings: RoiAlignSettings,
        channels_last: bool,
    ) -> None:
        self.scales = [1 / spec.stride for spec in specs]
        self.size = size
        self.settings = settings
        self.channels_last = channels_last

    def __call__(
        self, features: Sequence[Tensor], boxes: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """[R, C, size, size] for the flat `rows` [R] of `boxes` [B, N, 4], or for all of them."""
        image = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
        rois = torch.cat([image[:, None, None].expand(-1, boxes.shape[1], 1), boxes], dim=2)
        rois = rois.flatten(0, 1) if rows is None else rois.flatten(0, 1)[rows]
        return pool_levels(
            features,
            rois,
            assign_levels(rois[:, 1:], self.scales),
            self.scales,
            self.size,
            self.size,
            self.settings.sampling_ratio,
            self.settings.aligned,
            self.channels_last,
        )


def replace_padding(valid: Tensor) -> Tensor:
    """Return rows [R] in which a valid one stands in for each padded one, for BatchNorm's sake."""
    rows = torch.arange(len(valid), device=valid.device)
    valid_first = valid.int().argsort(descending=True, stable=True)
    in_turn = (~valid).cumsum(0) % valid.sum().clamp(min=1)
    return torch.where(valid, rows, valid_first[in_turn])
