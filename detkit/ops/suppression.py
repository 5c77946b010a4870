"""Non-maximum suppression."""

import math
from typing import cast

import torch
from torch import Tensor

from detkit.ops import backends, primitives
from detkit.ops.boxes import box_iou, sides_above
from detkit.ops.checks import check_corners, check_shape, may_be_broken, refuse_rows
from detkit.ops.contract import geometry_dtype
from detkit.ops.cpu import kernels
from detkit.ops.padded import is_exporting, is_exporting_onnx, take_rows, top_rows
from detkit.utils import torch_private


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The rows of `boxes` [N, 4] that survive, best first, as in torchvision.

    A box goes if its IoU with a better survivor is strictly above the threshold. Of equal scores
    the earlier row is the better.

    Raises:
        ValueError: A row has a corner that is not finite, or a score that is NaN.
    """
    _check(boxes, scores, iou_threshold)
    return _suppress(boxes, scores, None, iou_threshold)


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
    order = top_rows(scores, scores.shape[1])
    kept = _survivors(take_rows(boxes, order), groups.gather(1, order), threshold, limit)
    return order.gather(1, kept.clamp(min=0)), kept >= 0


def _check(boxes: Tensor, scores: Tensor, threshold: float) -> None:
    check_shape(boxes, 4, "boxes")
    if scores.device != boxes.device:
        raise ValueError(f"boxes are on {boxes.device}, but scores are on {scores.device}")
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"scores must have shape [{len(boxes)}], not {list(scores.shape)}")
    if math.isnan(threshold):
        raise ValueError("iou_threshold is NaN")


def _check_values(boxes: Tensor, scores: Tensor) -> None:
    check_corners(boxes, "boxes")
    if may_be_broken(scores):
        refuse_rows(scores.isnan(), scores, "scores", "is not a number")


def _suppress(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    boxes, scores = boxes.detach().to(geometry_dtype(boxes)), scores.detach()
    if _suits_one_call(boxes, scores, groups):
        kept, is_finite = kernels.nms_by_score(boxes, scores, groups, float(threshold))
        if not is_finite:
            _check_values(boxes, scores)
        return kept
    _check_values(boxes, scores)
    if is_exporting_onnx():
        order = top_rows(scores[None], scores.shape[0])[0]
    else:
        order = scores.argsort(descending=True, stable=True)
    boxes = boxes.index_select(0, order)
    groups = torch.zeros_like(order) if groups is None else groups.index_select(0, order)
    kept = _survivors(boxes[None], groups[None], float(threshold), boxes.shape[0])[0]
    return order.index_select(0, kept[kept >= 0])


def _suits_one_call(boxes: Tensor, scores: Tensor, groups: Tensor | None) -> bool:
    """On the CPU, PyTorch's sorting, indexing and dispatch would take longer than the kernel."""
    return (
        kernels.can_read(boxes, scores, *([] if groups is None else [groups]))
        and scores.dtype == torch.float32
        and scores.shape[0] < 2**32
        and backends.choose(boxes.device).kernels is kernels
    )


def _survivors(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """`primitives.nms`, or in an export the same from standard operators."""
    if not is_exporting():
        return primitives.nms(boxes, groups, threshold, limit)
    lowered = _suppress_in_onnx if is_exporting_onnx() else _suppress_in_a_loop
    # A last row that never survives keeps every tensor from being empty.
    boxes = torch.cat([boxes.detach(), boxes.new_zeros((boxes.shape[0], 1, 4))], dim=1)
    groups = torch.cat([groups, groups.new_full((groups.shape[0], 1), -1)], dim=1)
    return torch.stack(
        [lowered(*image, threshold, limit) for image in zip(boxes, groups, strict=True)]
    )


def _suppress_in_onnx(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Each group is a class of NonMaxSuppression: shifting groups apart would round the corners."""
    if threshold < 0:
        raise ValueError(f"ONNX takes no negative iou_threshold: {threshold}")
    count = boxes.shape[0]
    rank = (count - torch.arange(count, device=boxes.device)).float()
    classes = cast(int, groups.max().clamp(min=0).item()) + 1
    torch_private.assume(classes > 0)
    scores = (groups == torch.arange(classes, device=boxes.device)[:, None]) * rank  # [G, N]
    # ONNX would turn an inverted box over, where ours overlaps nothing.
    boxes = torch.where(sides_above(boxes, 0)[:, None], boxes, 0).float()
    options = [
        groups.new_full((1,), limit),
        rank.new_full((1,), min(threshold, 1)),
        rank.new_zeros(1),
    ]
    # The number of rows that come back is not known, so the trace is given that of a `nonzero`.
    some = (groups >= 0).nonzero().shape[0]
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        (boxes[None], scores[None], *options),
        dtype=torch.int64,
        shape=(some, 3),
    )
    rows = torch.cat([chosen[:, 2], groups.new_full((limit,), count)])
    rows = rows.topk(limit, largest=False).values
    return torch.where(rows < count, rows, -1)


def _suppress_in_a_loop(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """One turn for each survivor, so that no [N, N] matrix exists."""
    slots = torch.arange(limit, device=boxes.device)

    def goes_on(slot: Tensor, waiting: Tensor, kept: Tensor) -> Tensor:
        # Always one turn: after none, AOTInductor reuses the memory that holds the result.
        return (slot == 0) | (waiting.any() & (slot < kept.shape[0]))

    def allow_low_quality_matches(
        slot: Tensor, waiting: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        best = waiting.int().argmax(0, keepdim=True)
        overlaps = box_iou(boxes.index_select(0, best), boxes)[0] > threshold
        beaten = overlaps & (groups == groups.index_select(0, best))
        kept = torch.where((slots == slot) & waiting.index_select(0, best), best, kept)
        return slot + 1, (waiting & ~beaten).index_fill(0, best, False), kept

    start = (groups.new_zeros(()), groups >= 0, torch.full_like(slots, -1))
    return torch.while_loop(goes_on, allow_low_quality_matches, start)[2]
