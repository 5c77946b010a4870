"""The mask head (He et al., 2017): predicts a low-resolution mask inside each box."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.schema import MaskHeadSettings, RoiAlignSettings
from detkit.models.layers.conv import Conv
from detkit.models.layers.init import init_kaiming, init_normal
from detkit.models.layers.sealed import Sealed, is_plain
from detkit.models.roi_heads.pooler import RoIPooler
from detkit.models.targets.losses import weighted
from detkit.ops.layers import linear
from detkit.ops.masks import reframe_masks
from detkit.ops.padded import pack_rows
from detkit.structures import Detections, FeatureSpec, Foreground, Targets


class MaskRoIs(NamedTuple):
    """The R RoIs that the mask head trains on. All fields but `boxes` are [R]."""

    boxes: Tensor  # [R, 4]
    rows: Tensor  # of the flattened foreground
    image: Tensor
    objects: Tensor
    labels: Tensor
    valid: Tensor

    def coverage(self, targets: Targets, side: int) -> Tensor:
        """Return how much of each cell [R, side, side] the RoI's object covers, from 0 to 255."""
        assert targets.masks is not None
        own = self.image, self.objects
        return reframe_masks(targets.masks[own], targets.boxes[own], self.boxes, side)


class MaskHead(Sealed):
    """Mask R-CNN head: RoIAlign, convolutions, 2x upsampling and per-class mask logits.

    It runs on packed rows (see `pack_rows`), because a RoI costs 40 times what it does in the box
    head.
    """

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        settings: MaskHeadSettings,
        roi_align: RoiAlignSettings,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.rows_per_class = {} if settings.class_agnostic else {"classes": 1}
        self.loss_weight, self.box_only_labels = settings.loss_weight, settings.box_only_labels
        self.pooler = RoIPooler(specs, settings.pool_size, roi_align, channels_last=True)
        widths = [specs[0].channels] + [settings.channels] * settings.convs
        self.convs = nn.ModuleList(
            init_kaiming(Conv(*io, 3, settings.norm)) for io in itertools.pairwise(widths)
        )
        self.upsample = init_kaiming(nn.ConvTranspose2d(widths[-1], settings.channels, 2, 2))
        masks = 1 if settings.class_agnostic else num_classes
        self.classes = init_normal(nn.Linear(settings.channels, masks), 0.001)

    def forward(
        self,
        features: Sequence[Tensor],
        boxes: Tensor,
        rows: Tensor,
        labels: Tensor,
        valid: Tensor | None = None,
    ) -> Tensor:
        """Return mask logits [R, M, M] for `rows` [R] of the flattened `boxes` [B, N, 4].

        `labels` [R] selects each RoI's class. `valid` [R] keeps padding out of BatchNorm.
        """
        return self.decode(self.embed(features, boxes, rows, valid), labels, boxes.dtype)

    def embed(
        self, features: Sequence[Tensor], boxes: Tensor, rows: Tensor, valid: Tensor | None = None
    ) -> Tensor:
        """Return the last convolution's output [R, C, M / 2, M / 2]."""
        x = self.pooler(features, boxes, rows)
        for conv in self.convs:
            x = conv(x, valid).relu_()
        return x

    def decode(self, x: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the mask logits [R, M, M] of `labels` from what `embed` returned."""
        labels = labels if self.rows_per_class else torch.zeros_like(labels)
        if not (is_plain(self.upsample) and is_plain(self.classes)):
            logits = self.classes(self.upsample(x).relu().permute(0, 2, 3, 1))  # [R, M, M, K]
            return logits[torch.arange(len(labels), device=x.device), :, :, labels].to(dtype)
        # The 2x2 transposed convolution is one matrix product; only the logits are pixel-shuffled.
        side, channels = x.shape[-1], self.upsample.out_channels
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias = self.upsample.bias.repeat(4)  # type: ignore[union-attr]
        x = linear(x.permute(0, 2, 3, 1).flatten(0, 2), weight, bias, relu=True)
        x = x.reshape(-1, 4 * side * side, channels)
        # No other class's mask is ever read, so none is computed.
        logits = (x @ self.classes.weight.index_select(0, labels)[:, :, None]).to(dtype)
        logits = (
            logits.reshape(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)
        )
        return logits + self.classes.bias.index_select(0, labels)[:, None, None]

    def losses(
        self, features: Sequence[Tensor], foreground: Foreground, targets: Targets
    ) -> dict[str, Tensor]:
        """Return the mean binary cross-entropy of the foreground RoIs whose object has a mask."""
        rois = self.training_rois(foreground, targets)
        logits = self(features, foreground.boxes, rois.rows, rois.labels, rois.valid)
        target = (rois.coverage(targets, logits.shape[-1]) >= 255 / 2).to(logits.dtype)
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        loss = (loss.mean((1, 2)) * rois.valid).sum() / rois.valid.sum().clamp(min=1)
        return {"loss_mask": weighted(loss, self.loss_weight)}

    def training_rois(self, foreground: Foreground, targets: Targets) -> MaskRoIs:
        """Pack the foreground RoIs whose object has a mask."""
        if targets.masks is None:
            raise ValueError("A Mask R-CNN needs `targets.masks`; see model.mask_head.enabled.")
        valid = foreground.valid
        if targets.has_mask is not None:
            valid = valid & targets.has_mask.gather(1, foreground.objects)
        rows = pack_rows(valid) if foreground.budgeted is None else foreground.budgeted
        image, objects = rows // valid.shape[1], foreground.objects.flatten()[rows]
        valid = valid.flatten()[rows]
        labels = torch.where(valid, targets.labels[image, objects], 0)
        return MaskRoIs(foreground.boxes.flatten(0, 1)[rows], rows, image, objects, labels, valid)

    def extend(self, features: Sequence[Tensor], detections: Detections) -> Detections:
        """Return `detections` with `masks` [B, D, M, M], as probabilities inside each box."""
        rows = pack_rows(detections.valid)
        logits = self(features, detections.boxes, rows, detections.labels.flatten()[rows])
        return self.with_masks(detections, rows, logits)

    def with_masks(self, detections: Detections, rows: Tensor, logits: Tensor) -> Detections:
        """Return `detections` with the `logits` [R, M, M] of their flat `rows` as `masks`."""
        masks = logits.new_zeros((detections.valid.numel(), *logits.shape[1:]))
        masks = masks.index_copy(0, rows, logits.sigmoid()).unflatten(0, detections.valid.shape)
        for label in self.box_only_labels:  # their logits are untrained
            masks = torch.where((detections.labels == label)[:, :, None, None], 1, masks)
        return detections._replace(masks=masks * detections.valid[:, :, None, None])
