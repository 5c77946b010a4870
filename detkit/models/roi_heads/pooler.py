"""Multi-level RoIAlign: pools each RoI from the pyramid level that suits its size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.config.schema import RoiAlignSettings
from detkit.ops.pooling import assign_levels, pool_levels
from detkit.structures import FeatureSpec


class RoIPooler:
    """Pools RoIs to `size` x `size` from the first `len(specs)` feature maps that it is given."""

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
        """Pool `rows` [R] of the flattened `boxes` [B, N, 4], or all, into [R, C, size, size]."""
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
    """Return indices [R] that replace each padded row of `valid` [R] with a valid one.

    This keeps padding out of the statistics of a BatchNorm that takes no validity mask.
    """
    rows = torch.arange(len(valid), device=valid.device)
    valid_first = valid.int().argsort(descending=True, stable=True)
    round_robin = (~valid).cumsum(0) % valid.sum().clamp(min=1)
    return torch.where(valid, rows, valid_first[round_robin])
