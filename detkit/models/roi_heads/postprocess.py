"""Post-processing: turns the box head's outputs into the final detections."""

import torch
from torch import Tensor

from detkit.config.schema import DetectionSettings
from detkit.models.targets.box_coder import BoxCoder
from detkit.ops.boxes import clip_boxes, sides_above
from detkit.ops.padded import gather_rows, stable_topk
from detkit.ops.suppression import padded_nms, padded_soft_nms
from detkit.structures import Detections, Proposals


def select_detections(
    probabilities: Tensor,
    deltas: Tensor,
    proposals: Proposals,
    sizes: Tensor,
    coder: BoxCoder,
    settings: DetectionSettings,
) -> Detections:
    """Threshold `probabilities` [B, P, K], decode `deltas` [B, P, K, 4] and run NMS."""
    _, count, classes = probabilities.shape
    threshold = settings.score_threshold
    # A proposal's probabilities sum to 1, so at most 1 / threshold of its classes can pass.
    max_passing = classes if classes * threshold <= 1 else int(1 / threshold)
    scores = torch.where(proposals.valid[:, :, None], probabilities, 0).flatten(1)
    pairs = stable_topk(scores, count * max_passing)
    scores = scores.gather(1, pairs)
    labels = pairs % classes
    references = gather_rows(proposals.boxes, pairs // classes)
    boxes = clip_boxes(coder.decode(gather_rows(deltas.flatten(1, 2), pairs), references), sizes)

    rows, scores, valid = suppress(boxes, scores, labels, settings)
    return Detections(
        boxes=torch.where(valid[:, :, None], gather_rows(boxes, rows), 0),
        scores=torch.where(valid, scores, 0),
        labels=torch.where(valid, labels.gather(1, rows), 0),
        valid=valid,
    )


def suppress(
    boxes: Tensor, scores: Tensor, labels: Tensor, settings: DetectionSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the thresholds and NMS to `boxes` [B, N, 4]; return rows, scores, validity [B, D]."""
    passes = (scores > settings.score_threshold) & sides_above(boxes, settings.min_size)
    groups = torch.where(passes, labels * 0 if settings.class_agnostic_nms else labels, -1)
    # A score that Soft-NMS lowers ends below 1 - `nms_iou`, so above that it is plain NMS.
    if settings.soft_nms and settings.score_threshold < 1 - settings.nms_iou:
        rows, scores = padded_soft_nms(
            boxes, scores, groups, settings.nms_iou, settings.limit, settings.score_threshold
        )
        return rows, scores, scores > settings.score_threshold
    rows, valid = padded_nms(boxes, scores, groups, settings.nms_iou, settings.limit)
    return rows, scores.gather(1, rows), valid


def rescale_detections(detections: Detections, factors: Tensor, sizes: Tensor) -> Detections:
    """Scale boxes and keypoints by `factors` [B, 4], and clip the boxes to `sizes` [B, 2].

    A box that rounding has emptied becomes invalid, but keeps its row.
    """
    boxes = clip_boxes(detections.boxes * factors[:, None], sizes)
    if detections.keypoints is not None:
        scale = torch.cat([factors[:, :2], torch.ones_like(factors[:, :1])], dim=1)
        detections = detections._replace(keypoints=detections.keypoints * scale[:, None, None])
    return detections._replace(boxes=boxes, valid=detections.valid & sides_above(boxes, 0))
