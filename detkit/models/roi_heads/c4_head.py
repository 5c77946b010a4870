"""The box head of a C4 model (He et al., 2016): the backbone's last stage, run on each RoI."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detkit.config.schema import BoxHeadSettings, RoiAlignSettings
from detkit.errors import InputError, first_line
from detkit.models.roi_heads.box_head import BoxHead
from detkit.models.roi_heads.pooler import RoIPooler, replace_padding
from detkit.structures import FeatureSpec


class C4BoxHead(BoxHead):
    """Box head that replaces the FC layers with a backbone `stage` and global average pooling."""

    def __init__(
        self,
        stage: nn.Module,
        specs: Sequence[FeatureSpec],
        settings: BoxHeadSettings,
        roi_align: RoiAlignSettings,
        num_classes: int,
    ) -> None:
        width = _measure_width(stage, specs[0].channels, settings.pool_size)
        predictor_only = dataclasses.replace(settings, convs=0, pool_size=1, fc_width=width)
        super().__init__(specs, predictor_only, roi_align, num_classes)
        del self.convs, self.fcs
        self.pooler = RoIPooler(specs, settings.pool_size, roi_align, channels_last=True)
        self.stage = copy.deepcopy(stage)  # each head of a cascade needs its own

    def embed(
        self, features: Sequence[Tensor], boxes: Tensor, valid: Tensor | None = None
    ) -> Tensor:
        rows = None if valid is None else replace_padding(valid.flatten())
        return self.stage(self.pooler(features, boxes, rows)).mean((2, 3))


@torch.no_grad()
def _measure_width(stage: nn.Module, channels: int, side: int) -> int:
    """Return the number of channels that `stage` outputs for a RoI of `side` x `side`."""
    try:
        return stage.eval()(torch.zeros(1, channels, side, side)).shape[1]
    except Exception as error:  # a network may reject a size with any exception
        raise InputError(
            "model.fpn.enabled=false makes the backbone's last stage the box head, but that stage "
            f"cannot run on RoIs of model.box_head.pool_size={side}: {first_line(error)}"
        ) from error
    finally:
        stage.train()
