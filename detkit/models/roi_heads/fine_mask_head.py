"""A mask head whose masks have the resolution of the model's input, and scores for their quality.

The plain head's grid tells which object a pixel belongs to. A few full-resolution bases, shared by
all objects, add the edges, as in BlendMask (Chen et al., 2020). The loss is taken at points of the
true outline, as in PointRend (Kirillov et al., 2020).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.schema import MaskHeadSettings, RoiAlignSettings
from detkit.models.layers.init import init_kaiming, init_normal
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.roi_heads.mask_scoring import MaskScorer, rescore
from detkit.models.targets.losses import weighted
from detkit.ops.padded import gather_rows, pack_rows, stable_topk
from detkit.structures import (
    POINT_MARGIN,
    Detections,
    FeatureSpec,
    FineMasks,
    Foreground,
    MaskPoints,
    Targets,
)

_BASES, _CHANNELS = 8, 16
_POINT_WEIGHT, _DICE_WEIGHT = 2.0, 4.0
_GRID_POINTS = 48  # along a side, for a batch that comes without `MaskPoints`


class MaskDetail(nn.Module):
    """Computes the bases from the image, and each RoI's coefficients. Their sum starts as zero."""

    def __init__(self, image_channels: int, pyramid_channels: int, roi_channels: int) -> None:
        super().__init__()
        self.stem = init_kaiming(nn.Conv2d(image_channels, _CHANNELS, 6, stride=2, padding=2))
        self.lateral = init_normal(nn.Conv2d(pyramid_channels, _CHANNELS, 1), 0.01)
        self.convs = nn.ModuleList(
            init_kaiming(nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)) for _ in range(3)
        )
        self.output = init_normal(nn.Conv2d(_CHANNELS, 4 * _BASES, 1), 0)
        self.coefficients = init_normal(nn.ConvTranspose2d(roi_channels, _BASES, 2, 2), 0.01)
        nn.init.constant_(self.coefficients.bias, 0.1)  # type: ignore[arg-type]

    def bases(self, pixels: Tensor, finest: Tensor) -> Tensor:
        """Return the bases [B, K, H, W] from the normalised images and the finest pyramid level."""
        x = self.stem(pixels)
        x = (x + F.interpolate(self.lateral(finest), x.shape[2:], mode="bilinear")).relu()
        for conv in self.convs:
            x = conv(x).relu()
        return F.pixel_shuffle(self.output(x), 2)


class FineMaskHead(MaskHead):
    """The mask head under `model.mask_head.detail` or `model.mask_head.scoring`."""

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        settings: MaskHeadSettings,
        roi_align: RoiAlignSettings,
        num_classes: int,
        image_channels: int,
    ) -> None:
        super().__init__(specs, settings, roi_align, num_classes)
        self.samples, width = settings.samples, self.upsample.in_channels
        self.detail = (
            MaskDetail(image_channels, specs[0].channels, width) if settings.detail else None
        )
        self.scorer = MaskScorer(width) if settings.scoring else None

    def losses(  # type: ignore[override]
        self,
        features: Sequence[Tensor],
        foreground: Foreground,
        targets: Targets,
        pixels: Tensor,
        points: MaskPoints | None,
    ) -> dict[str, Tensor]:
        """Return the losses of the grid, of the fine mask and of the mask's score."""
        foreground = self._choose_rois(foreground, targets, points)
        rois = self.training_rois(foreground, targets)
        x = self.embed(features, foreground.boxes, rois.rows, rois.valid)
        logits = self.decode(x, rois.labels, rois.boxes.dtype)
        # A thin object covers under half of every cell, so the targets are not rounded.
        coverage = rois.coverage(targets, logits.shape[-1]) / 255
        grid_loss = F.binary_cross_entropy_with_logits(logits, coverage, reduction="none")
        losses = {"loss_mask": _mean(grid_loss.mean((1, 2)), rois.valid)}

        if points is None:
            own, valid = _points_of_grids(targets.masks[rois.image, rois.objects]), rois.valid  # type: ignore[index]
        else:
            is_own = points.objects[rois.image] == rois.objects[:, None]
            own = points.points[rois.image, is_own.int().argmax(1)]
            valid = rois.valid & is_own.any(1)
        true_boxes = torch.where(valid[:, None], targets.boxes[rois.image, rois.objects], 0)
        xy = torch.lerp(
            true_boxes[:, None, :2], true_boxes[:, None, 2:], own[..., :2].to(logits.dtype)
        )
        truth, areas = own[..., 2].to(logits.dtype), own[..., 3]
        sides = (rois.boxes[:, None, 2:] - rois.boxes[:, None, :2]).clamp(min=1e-3)
        in_roi = 2 * (xy - rois.boxes[:, None, :2]) / sides - 1  # [R, P, 2]
        inside = (in_roi.abs() <= 1).all(2)

        sampled = _sample(self._coefficients(x, logits), in_roi)  # [R, 1 + K, P]
        fine = sampled[:, 0]
        if self.detail:
            bases = self.detail.bases(pixels, features[0]).to(logits.dtype)
            fine = fine + (sampled[:, 1:] * _sample_images(bases, rois.image, xy)).sum(1)
            losses["loss_mask_detail"] = _mean(_point_loss(fine, truth, areas, inside), valid)
        if self.scorer:
            found = (fine > 0) * inside * areas
            shared = (found * truth).sum(1)
            iou = shared / (found.sum(1) + (truth * areas).sum(1) - shared).clamp(min=1e-6)
            scores = self.scorer(x, logits)
            loss = F.binary_cross_entropy_with_logits(scores, iou, reduction="none")
            losses["loss_mask_score"] = _mean(loss, valid)
        return {name: weighted(loss, self.loss_weight) for name, loss in losses.items()}

    def _choose_rois(
        self, foreground: Foreground, targets: Targets, points: MaskPoints | None
    ) -> Foreground:
        """Keep `samples` RoIs of each image, with those first whose object has points."""
        rank = foreground.valid.float()
        if targets.has_mask is not None:
            rank = rank * targets.has_mask.gather(1, foreground.objects)
        if points is not None:
            rank = rank * (1 + (foreground.objects[:, :, None] == points.objects[:, None]).any(2))
        rows = stable_topk(rank, min(self.samples, rank.shape[1]))
        objects, valid = foreground.objects.gather(1, rows), foreground.valid.gather(1, rows)
        return Foreground(gather_rows(foreground.boxes, rows), objects, valid)

    def _coefficients(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return [R, 1 + K, M, M]: the grid's logits, then the weight of each basis."""
        if self.detail is None:
            return logits[:, None]
        return torch.cat([logits[:, None], self.detail.coefficients(x).to(logits.dtype)], dim=1)

    def extend(  # type: ignore[override]
        self, features: Sequence[Tensor], detections: Detections, pixels: Tensor, threshold: float
    ) -> Detections:
        """Return `detections` with `masks` and `fine_masks`, in the order of their new scores."""
        rows = pack_rows(detections.valid)
        x = self.embed(features, detections.boxes, rows)
        logits = self.decode(x, detections.labels.flatten()[rows], detections.boxes.dtype)
        if self.scorer:
            quality = self.scorer(x, logits).sigmoid()
            detections, rows = rescore(detections, rows, quality, self.box_only_labels, threshold)
        detections = self.with_masks(detections, rows, logits)
        if self.detail is None:
            return detections
        own = self._coefficients(x, logits)
        coefficients = own.new_zeros((detections.valid.numel(), *own.shape[1:]))
        coefficients = coefficients.index_copy(0, rows, own).unflatten(0, detections.valid.shape)
        bases = self.detail.bases(pixels, features[0]).to(own.dtype)
        return detections._replace(fine_masks=FineMasks(coefficients, bases))


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum() / valid.sum().clamp(min=1)


def _point_loss(logits: Tensor, truth: Tensor, areas: Tensor, inside: Tensor) -> Tensor:
    """Return each RoI's loss [R] from its points [R, P].

    The cross-entropy counts every point alike, and so stresses the edges. Dice counts areas, and so
    keeps a thin object from vanishing.
    """
    entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    entropy = (entropy * inside).sum(1) / inside.sum(1).clamp(min=1)
    found, areas = logits.sigmoid(), areas * inside
    dice = 2 * (found * truth * areas).sum(1) / (((found + truth) * areas).sum(1) + 1e-4)
    return _POINT_WEIGHT * entropy + _DICE_WEIGHT * (1 - dice)


def _sample(maps: Tensor, points: Tensor) -> Tensor:
    """Sample `maps` [N, C, H, W] at `points` [N, P, 2], from -1 to 1, giving [N, C, P]."""
    return F.grid_sample(maps, points[:, None], padding_mode="border", align_corners=False)[:, :, 0]


def _sample_images(maps: Tensor, image: Tensor, xy: Tensor) -> Tensor:
    """Sample `maps` [B, C, H, W] at the pixels `xy` [R, P, 2] of `image` [R], giving [R, C, P]."""
    count, channels, height, width = maps.shape
    tower = maps.transpose(0, 1).reshape(1, channels, count * height, width)  # one above another
    y = xy[..., 1].clamp(0.5, height - 0.5) + height * image[:, None]
    points = torch.stack([xy[..., 0] / width, y / (count * height)], dim=2) * 2 - 1
    sampled = _sample(tower, points.reshape(1, -1, 2))[0]
    return sampled.reshape(channels, *xy.shape[:2]).transpose(0, 1)


def _points_of_grids(masks: Tensor) -> Tensor:
    """Return regular points [R, P, 4], as in `MaskPoints`, labelled by the grids `masks`."""
    steps = torch.linspace(-POINT_MARGIN, 1 + POINT_MARGIN, _GRID_POINTS, device=masks.device)
    xy = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).expand(
        len(masks), -1, -1, -1
    )
    truth = F.grid_sample(masks[:, None] / 255, 2 * xy - 1, align_corners=False).permute(0, 2, 3, 1)
    areas = torch.full_like(truth, ((1 + 2 * POINT_MARGIN) / _GRID_POINTS) ** 2)
    return torch.cat([xy, truth, areas], dim=3).flatten(1, 2)
