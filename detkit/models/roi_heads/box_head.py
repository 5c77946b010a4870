"""The box head (Girshick, 2015): classifies each proposal and regresses its box."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.schema import BoxHeadSettings, RoiAlignSettings
from detkit.models.layers.conv import Conv
from detkit.models.layers.init import init_kaiming, init_normal, init_xavier
from detkit.models.layers.sealed import Sealed
from detkit.models.roi_heads.pooler import RoIPooler
from detkit.models.targets.box_coder import BoxCoder
from detkit.models.targets.losses import softmax_focal_loss, weighted
from detkit.models.targets.matcher import Matcher
from detkit.models.targets.sampler import BalancedPositiveNegativeSampler
from detkit.ops.boxes import box_iou
from detkit.ops.padded import gather_rows
from detkit.structures import FeatureSpec, Foreground, Proposals, Targets


class SampledRoIs(NamedTuple):
    """The RoIs that a box head trains on. All fields but `boxes` are [B, S]."""

    boxes: Tensor  # [B, S, 4]
    objects: Tensor  # the index of each RoI's matched ground-truth object
    positive: Tensor
    valid: Tensor


class BoxHead(Sealed):
    """Fast R-CNN head: RoIAlign, optional convolutions, FC layers, class logits and box deltas.

    The background is index K of the K + 1 logits, so that labels count from 0.
    """

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        settings: BoxHeadSettings,
        roi_align: RoiAlignSettings,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.settings, self.num_classes = settings, num_classes
        self.rows_per_class = (
            {"classes": 1} if settings.class_agnostic else {"classes": 1, "deltas": 4}
        )
        # The first FC layer reads its input in C, H, W order, as other frameworks' weights do.
        self.pooler = RoIPooler(
            specs, settings.pool_size, roi_align, channels_last=settings.convs > 0
        )
        self.matcher = Matcher(
            settings.foreground_iou, settings.foreground_iou, allow_low_quality_matches=False
        )
        self.sampler = BalancedPositiveNegativeSampler(settings.samples, settings.positive_fraction)
        self.coder = BoxCoder(
            10.0, 5.0, settings.box_loss_beta, settings.box_loss, settings.box_loss_weight
        )
        channels = [specs[0].channels] + [settings.channels] * settings.convs
        self.convs = nn.ModuleList(
            init_kaiming(Conv(*io, 3, settings.norm)) for io in itertools.pairwise(channels)
        )
        widths = [channels[-1] * settings.pool_size**2]
        widths += [settings.fc_width] * settings.fc_layers
        self.fcs = nn.ModuleList(init_xavier(nn.Linear(*io)) for io in itertools.pairwise(widths))
        self.classes = init_normal(nn.Linear(settings.fc_width, num_classes + 1), 0.01)
        self.boxes_per_roi = 1 if settings.class_agnostic else num_classes
        self.deltas = init_normal(nn.Linear(settings.fc_width, 4 * self.boxes_per_roi), 0.001)

    def embed(
        self, features: Sequence[Tensor], boxes: Tensor, valid: Tensor | None = None
    ) -> Tensor:
        """Return the last hidden layer [B * P, C] for `boxes` [B, P, 4].

        `valid` [B, P] keeps padded RoIs out of BatchNorm's statistics.
        """
        x = self.pooler(features, boxes)
        for conv in self.convs:
            x = conv(x, None if valid is None else valid.flatten()).relu_()
        x = x.flatten(1)
        for fc in self.fcs:
            x = fc(x).relu()
        return x

    def forward(
        self, features: Sequence[Tensor], boxes: Tensor, valid: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return class logits [B, P, K + 1] and box deltas [B, P, K, 4] for `boxes` [B, P, 4]."""
        x = self.embed(features, boxes, valid)
        logits = self.classes(x).reshape(*boxes.shape[:2], self.num_classes + 1)
        deltas = self.deltas(x).reshape(*boxes.shape[:2], self.boxes_per_roi, 4)
        return logits.to(boxes.dtype), deltas.expand(-1, -1, self.num_classes, -1)

    def predict(
        self, features: Sequence[Tensor], boxes: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return probabilities [B, P, K], deltas [B, P, K, 4] and the deltas' reference boxes."""
        logits, deltas = self(features, boxes)
        return logits.softmax(2)[:, :, :-1], deltas, boxes

    def losses(
        self, features: Sequence[Tensor], proposals: Proposals, targets: Targets, sizes: Tensor
    ) -> tuple[dict[str, Tensor], Foreground]:
        """Return the class and box losses, and the foreground RoIs for the other heads."""
        rois, foreground = self.sample(proposals, targets)
        return self.roi_losses(features, rois, targets)[0], foreground

    def sample(self, proposals: Proposals, targets: Targets) -> tuple[SampledRoIs, Foreground]:
        """Match proposals to the ground truth; return a balanced sample and its foreground."""
        # Ground-truth boxes are added as proposals, or early training would have no positives.
        valid = torch.cat([proposals.valid, targets.valid], dim=1)
        candidates = torch.cat([proposals.boxes, targets.boxes], dim=1)
        candidates = torch.where(valid[:, :, None], candidates, 0)
        matches = self.matcher(candidates, targets)
        sample = self.sampler(matches.positive, matches.negative & valid)
        boxes, objects = (
            gather_rows(candidates, sample.rows),
            matches.objects.gather(1, sample.rows),
        )
        max_positives = self.sampler.max_positives
        foreground = Foreground(
            boxes[:, :max_positives], objects[:, :max_positives], sample.positive[:, :max_positives]
        )
        return SampledRoIs(boxes, objects, sample.positive, sample.valid), foreground

    def roi_losses(
        self, features: Sequence[Tensor], rois: SampledRoIs, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses on `rois`, and the deltas [B, S, 4] of each RoI's target class."""
        boxes, objects, positive, valid = rois
        labels = torch.where(positive, targets.labels.gather(1, objects), self.num_classes)
        logits, deltas = self(features, boxes, valid)
        loss = self._class_loss(logits.flatten(0, 1), labels.flatten())
        target_class = labels.clamp(max=self.num_classes - 1).reshape(-1, 1)
        deltas = gather_rows(deltas.flatten(0, 1), target_class).reshape(boxes.shape)
        true_boxes = gather_rows(targets.boxes, objects)
        box_loss = self.coder.loss(deltas, boxes, true_boxes, positive)
        if self.settings.iou_aware:  # the rest of the target goes to the background
            found = self.coder.decode(deltas.detach(), boxes)
            iou = box_iou(found[..., None, :], true_boxes[..., None, :])[..., 0, 0]
            background = torch.full_like(labels, self.num_classes).flatten()
            background_loss = self._class_loss(logits.flatten(0, 1), background)
            loss = torch.lerp(background_loss, loss, torch.where(positive, iou, 0).flatten())
        count = valid.sum().clamp(min=1)
        losses = {
            "loss_class": weighted(
                (loss * valid.flatten()).sum() / count, self.settings.class_loss_weight
            ),
            "loss_box": box_loss / count,
        }
        return losses, deltas

    def _class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.settings.class_loss == "focal":
            gamma, alpha = self.settings.focal_gamma, self.settings.focal_alpha
            return softmax_focal_loss(logits, labels, gamma, alpha)
        return F.cross_entropy(logits, labels, reduction="none")
