"""A user's own neck, from the `_target_` in `model.fpn.custom`."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from detkit.config.schema import FpnSettings
from detkit.config.user_code import describe_failure, instantiate
from detkit.errors import InputError
from detkit.models.layers.trial import trial_run
from detkit.models.necks.neck import Neck
from detkit.structures import FeatureSpec

_POOLED_STRIDE = 32  # as in the FPN, coarser levels serve the RPN alone


class CustomNeck(Neck):
    """Wraps the user's module, whose channels and strides are measured by a trial run."""

    def __init__(self, inputs: Sequence[FeatureSpec], settings: FpnSettings) -> None:
        super().__init__()
        entry = settings.custom or {}
        where = f"model.fpn.custom: {entry['_target_']}"
        sizes = {"specs": list(inputs), "channels": settings.channels}
        self.body = instantiate(entry, "model.fpn.custom", **sizes)
        if not isinstance(self.body, nn.Module):
            raise InputError(f"{where} gives a {type(self.body).__name__}, not a torch.nn.Module.")
        coarsest = max(_POOLED_STRIDE, inputs[-1].stride)
        try:
            self.specs = self._measure(inputs, 8 * coarsest, 16 * coarsest)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{where} cannot be a neck: {describe_failure(error)}") from error
        self.pooled = [spec for spec in self.specs if spec.stride <= coarsest] or self.specs[:1]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        # The user's code gets PyTorch's default layout, which `Tensor.view` needs.
        levels = self.body([level.contiguous() for level in features])
        levels = [levels] if isinstance(levels, Tensor) else levels
        return [
            level.contiguous(memory_format=torch.channels_last) if level.ndim == 4 else level
            for level in (levels.values() if isinstance(levels, Mapping) else levels)
        ]

    def _measure(self, inputs: Sequence[FeatureSpec], height: int, width: int) -> list[FeatureSpec]:
        with trial_run(self):
            levels = self([torch.zeros(1, c, height // s, width // s) for c, s in inputs])
        specs = []
        for level in levels:
            stride = height // level.shape[2] if level.ndim == 4 else 0
            if not stride or [side * stride for side in level.shape[2:]] != [height, width]:
                raise ValueError(
                    f"for an image of {height} x {width} it gives a map of {list(level.shape)}, "
                    "where each must be [B, C, height / stride, width / stride]."
                )
            specs.append(FeatureSpec(level.shape[1], stride))
        channels, strides = [spec.channels for spec in specs], [spec.stride for spec in specs]
        if len(set(channels)) != 1:
            raise ValueError(
                f"its levels have {channels} channels. They share one RPN, so make these equal."
            )
        if any(fine >= coarse for fine, coarse in itertools.pairwise(strides)):
            raise ValueError(f"its levels have the strides {strides}. Return the finest first.")
        return specs
