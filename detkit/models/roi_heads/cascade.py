"""Cascade R-CNN (Cai and Vasconcelos, 2018): each box head refines the boxes of the one before."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from detkit.config.schema import BoxHeadSettings, CascadeSettings
from detkit.models.layers.sealed import Sealed, SealedList
from detkit.models.roi_heads.box_head import BoxHead, SampledRoIs
from detkit.models.targets.losses import weighted
from detkit.ops.boxes import clip_boxes, sides_above
from detkit.ops.pyramid import SharedPyramid
from detkit.structures import Foreground, Proposals, Targets


class CascadeBoxHead(Sealed):
    """A sequence of box heads at rising IoU thresholds, used in place of a single `BoxHead`.

    RoIs are sampled once, and matched to the ground truth again at each stage.
    """

    def __init__(
        self,
        make_stage: Callable[[BoxHeadSettings], BoxHead],
        head: BoxHeadSettings,
        settings: CascadeSettings,
    ) -> None:
        super().__init__()
        stages = []
        for number, iou in enumerate(settings.ious, 1):
            stage = make_stage(dataclasses.replace(head, foreground_iou=iou, class_agnostic=True))
            stage.coder = stage.coder.scaled(number)  # later stages make smaller corrections
            stages.append(stage)
        self.stages = cast(Sequence[BoxHead], SealedList(stages))
        self.coder = stages[-1].coder
        self.loss_weights = settings.loss_weights or [1.0] * len(stages)

    def embed(self, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """Return the last stage's last hidden layer [B * P, C] for `boxes` [B, P, 4]."""
        return self.stages[-1].embed(features, boxes)

    def losses(
        self, features: Sequence[Tensor], proposals: Proposals, targets: Targets, sizes: Tensor
    ) -> tuple[dict[str, Tensor], Foreground]:
        """Return each stage's losses, numbered from 1, and the first stage's foreground RoIs."""
        # Scale the features' gradient, so that all stages together weigh as much as one head.
        if isinstance(features, SharedPyramid):
            features = features.with_gradient_scale(1 / len(self.stages))
        else:
            features = [_ScaleGradient.apply(level, 1 / len(self.stages)) for level in features]
        rois, foreground = self.stages[0].sample(proposals, targets)
        losses: dict[str, Tensor] = {}
        for number, stage in enumerate(self.stages, 1):
            stage_losses, deltas = stage.roi_losses(features, rois, targets)
            weight = self.loss_weights[number - 1]
            losses |= {
                f"{name}_{number}": weighted(loss, weight) for name, loss in stage_losses.items()
            }
            if number < len(self.stages):
                boxes = clip_boxes(stage.coder.decode(deltas.detach(), rois.boxes), sizes)
                valid = rois.valid & sides_above(boxes, 0)
                boxes = torch.where(valid[:, :, None], boxes, 0)
                objects, positive, negative = self.stages[number].matcher(boxes, targets)
                rois = SampledRoIs(boxes, objects, positive & valid, (positive | negative) & valid)
        return losses, foreground

    def predict(
        self, features: Sequence[Tensor], boxes: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the stages' mean probabilities, and the last one's deltas and reference boxes."""
        stage_probabilities = []
        for number, stage in enumerate(self.stages, 1):
            probabilities, deltas, _ = stage.predict(features, boxes, sizes)
            stage_probabilities.append(probabilities)
            if number < len(self.stages):
                boxes = clip_boxes(stage.coder.decode(deltas[:, :, 0], boxes), sizes)
        return torch.stack(stage_probabilities).mean(0), deltas, boxes


class _ScaleGradient(torch.autograd.Function):
    """The identity, with its gradient multiplied by `factor`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
