"""Non-maximum suppression."""

import math

import torch
from torch import Tensor

from detkit.ops import primitives
from detkit.ops.checks import check_corners, check_shape, refuse_rows
from detkit.ops.contract import geometry_dtype
from detkit.ops.padded import take_rows


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The rows of `boxes` [N, 4] that survive, best first, as in torchvision.

    A box goes if its IoU with a better survivor is strictly above the threshold. Of equal scores
    the earlier row is the better.

    Raises:
        ValueError: A row has a corner that is not finite, or a score that is NaN.
    """
    _check(boxes, scores, iou_threshold)
    return _suppress(boxes, scores, torch.zeros_like(scores, dtype=torch.int64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which only boxes with the same value in `idxs` [N] compete."""
    _check(boxes, scores, iou_threshold)
    if idxs.shape != scores.shape:
        raise ValueError(f"idxs must have shape {list(scores.shape)}, not {list(idxs.shape)}")
    # Renumbered, because the kernels pass over negative groups.
    return _suppress(boxes, scores, idxs.unique(return_inverse=True)[1], iou_threshold)


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """NMS for the model: rows [B, limit] of `boxes` [B, N, 4], best first, and which are valid.

    Rows of a negative group [B, N] never survive.
    """
    order = scores.argsort(dim=1, descending=True, stable=True)
    kept = primitives.nms(take_rows(boxes, order), groups.gather(1, order), threshold, limit)
    return order.gather(1, kept.clamp(min=0)), kept >= 0


def _check(boxes: Tensor, scores: Tensor, threshold: float) -> None:
    check_shape(boxes, 4, "boxes")
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"scores must have shape [{len(boxes)}], not {list(scores.shape)}")
    if math.isnan(threshold):
        raise ValueError("iou_threshold is NaN")
    check_corners(boxes, "boxes")
    refuse_rows(scores.isnan(), scores, "scores", "is not a number")


def _suppress(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    boxes = boxes.detach().to(geometry_dtype(boxes))
    rows, valid = padded_nms(
        boxes[None], scores.detach()[None], groups[None], float(threshold), boxes.shape[0]
    )
    return rows[valid]
