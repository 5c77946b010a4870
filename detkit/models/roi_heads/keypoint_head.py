"""The keypoint head (He et al., 2017): for each keypoint, a softmax over positions in the box."""

import contextlib
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.schema import KeypointHeadSettings, RoiAlignSettings
from detkit.errors import InputError
from detkit.models.layers.conv import Conv
from detkit.models.layers.init import init_kaiming, init_normal
from detkit.models.layers.sealed import Sealed
from detkit.models.roi_heads.heatmaps import heatmaps_to_keypoints
from detkit.models.roi_heads.pooler import RoIPooler
from detkit.models.targets.losses import weighted
from detkit.ops.padded import gather_rows, pack_rows
from detkit.structures import Detections, FeatureSpec, Foreground, Targets


class KeypointHead(Sealed):
    """Keypoint R-CNN head: RoIAlign, convolutions and upsampling to one heatmap per keypoint.

    All classes share the heatmaps. Like the mask head, it runs on packed rows.
    """

    has_point: Tensor  # bool [classes, K]

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        settings: KeypointHeadSettings,
        roi_align: RoiAlignSettings,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.names, self.side = settings.points, 4 * settings.pool_size
        self.loss_weight = settings.loss_weight
        self.pooler = RoIPooler(specs, settings.pool_size, roi_align, channels_last=True)
        widths = [specs[0].channels] + [settings.channels] * settings.convs
        self.convs = nn.ModuleList(
            init_kaiming(Conv(*io, 3, settings.norm)) for io in itertools.pairwise(widths)
        )
        self.points = init_normal(nn.ConvTranspose2d(widths[-1], len(self.names), 4, 2, 1), 0.01)
        by_class = settings.by_class or [self.names] * num_classes
        if len(by_class) != num_classes:
            raise InputError(
                f"model.keypoint_head.by_class has {len(by_class)} lists for {num_classes} classes."
            )
        has_point = torch.tensor(
            [[name in class_points for name in self.names] for class_points in by_class]
        )
        self.register_buffer("has_point", has_point, persistent=False)

    def forward(
        self, features: Sequence[Tensor], boxes: Tensor, rows: Tensor, valid: Tensor | None = None
    ) -> Tensor:
        """Return heatmap logits [R, K, M, M] for `rows` [R] of the flattened `boxes` [B, N, 4]."""
        x = self.pooler(features, boxes, rows)
        for conv in self.convs:
            x = conv(x, valid).relu_()
        logits = self.points(x).to(boxes.dtype).contiguous()
        return F.interpolate(logits, scale_factor=2.0, mode="bilinear")

    def losses(
        self, features: Sequence[Tensor], foreground: Foreground, targets: Targets
    ) -> dict[str, Tensor]:
        """Return the mean cross-entropy of the labelled keypoints that lie inside their RoI."""
        if targets.keypoints is None or targets.keypoints.shape[2:] != (len(self.names), 3):
            raise ValueError(
                f"This Keypoint R-CNN needs `targets.keypoints` of [B, G, {len(self.names)}, 3]."
            )
        points = gather_rows(targets.keypoints.flatten(2), foreground.objects).unflatten(2, (-1, 3))
        start, end = foreground.boxes[:, :, None].split(2, dim=3)
        position = (points[..., :2] - start) / (end - start)  # [B, F, K, 2], from 0 to 1 inside
        is_inside = ((position >= 0) & (position <= 1)).all(3)
        labelled = is_inside & (points[..., 2] > 0) & foreground.valid[:, :, None]
        cell = (
            (torch.where(labelled[..., None], position, 0) * self.side)
            .long()
            .clamp(max=self.side - 1)
        )

        rows = pack_rows(labelled.any(2)) if foreground.budgeted is None else foreground.budgeted
        labelled, cell = labelled.flatten(0, 1)[rows], cell.flatten(0, 1)[rows]
        logits = self(features, foreground.boxes, rows, labelled.any(1)).flatten(2).flatten(0, 1)
        target = (cell[..., 1] * self.side + cell[..., 0]).flatten()
        loss = F.cross_entropy(logits, target, reduction="none")
        loss = (loss * labelled.flatten()).sum() / labelled.sum().clamp(min=1)
        return {"loss_keypoint": weighted(loss, self.loss_weight)}

    def extend(self, features: Sequence[Tensor], detections: Detections) -> Detections:
        """Return `detections` with `keypoints` [B, D, K, 3]; zeros for those a class lacks."""
        rows = pack_rows(detections.valid)
        logits = self(features, detections.boxes, rows)
        device = logits.device.type
        is_autocast = torch.is_autocast_enabled(device)  # half precision cannot tell pixels apart
        with torch.autocast(device, enabled=False) if is_autocast else contextlib.nullcontext():
            found = heatmaps_to_keypoints(logits, detections.boxes.flatten(0, 1)[rows])
        points = found.new_zeros((detections.valid.numel(), *found.shape[1:]))
        points = points.index_copy(0, rows, found).unflatten(0, detections.valid.shape)
        is_present = self.has_point[detections.labels] & detections.valid[:, :, None]
        return detections._replace(keypoints=torch.where(is_present[..., None], points, 0))
