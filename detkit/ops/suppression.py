"""Non-maximum suppression (NMS)."""

import math
from typing import cast

import torch
from torch import Tensor

from detkit.ops import backends, primitives
from detkit.ops.boxes import box_iou, sides_above
from detkit.ops.checks import check_corners, check_shape, may_be_non_finite, reject_rows
from detkit.ops.contract import geometry_dtype
from detkit.ops.cpu import kernels
from detkit.ops.padded import gather_rows, is_exporting, is_exporting_onnx, stable_topk
from detkit.utils import torch_private

_Four = tuple[Tensor, Tensor, Tensor, Tensor]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Apply non-maximum suppression to boxes, as torchvision does.

    Args:
        boxes: A tensor [N, 4] of x1, y1, x2, y2.
        scores: The boxes' scores [N]. Of two equal scores, the earlier row ranks higher.
        iou_threshold: A box is dropped if its IoU with a higher-ranked box that was kept is
            strictly above this.

    Returns:
        The int64 indices of the kept boxes, by descending score.

    Raises:
        ValueError: A corner is not finite, a score or the threshold is NaN, or the tensors have the
            wrong shapes or are on different devices.
    """
    _check(boxes, scores, iou_threshold)
    return _suppress(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Apply non-maximum suppression to each category of boxes separately, as torchvision does.

    Categories are compared directly, not by offsetting the boxes, so the result is exact for any
    ids and coordinates.

    Args:
        boxes: A tensor [N, 4] of x1, y1, x2, y2.
        scores: The boxes' scores [N]. Of two equal scores, the earlier row ranks higher.
        idxs: The boxes' categories [N].
        iou_threshold: A box is dropped if its IoU with a higher-ranked box of its category that was
            kept is strictly above this.

    Returns:
        The int64 indices of the kept boxes, by descending score across all categories.

    Raises:
        ValueError: As for `nms`, or `idxs` does not have the shape of `scores`.
    """
    _check(boxes, scores, iou_threshold)
    if idxs.shape != scores.shape:
        raise ValueError(f"idxs must have shape {list(scores.shape)}, not {list(idxs.shape)}")
    # Renumbered, because the kernels ignore negative groups.
    return _suppress(boxes, scores, idxs.unique(return_inverse=True)[1], iou_threshold)


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Apply NMS per image and group to padded `boxes` [B, N, 4], without checking values.

    Returns the kept indices [B, limit], by descending score, and a mask [B, limit] of the valid
    ones. Rows with a negative value in `groups` [B, N] are never kept.
    """
    order = stable_topk(scores, scores.shape[1])
    kept = _nms_on_sorted(gather_rows(boxes, order), groups.gather(1, order), threshold, limit)
    return order.gather(1, kept.clamp(min=0)), kept >= 0


def padded_soft_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int, min_score: float
) -> tuple[Tensor, Tensor]:
    """Apply linear Soft-NMS (Bodla et al., 2017), with the arguments of `padded_nms`.

    Where NMS would drop a box, its score is multiplied by 1 - IoU. Returns the indices [B, limit]
    and their new scores, descending. Padding scores `min_score` or less.
    """
    slots, rows = (torch.arange(n, device=boxes.device) for n in (limit, boxes.shape[1]))

    def should_continue(slot: Tensor, left: Tensor, kept: Tensor, lowered: Tensor) -> Tensor:
        return (slot == 0) | ((left > min_score).any() & (slot < kept.shape[1]))

    def keep_highest(slot: Tensor, left: Tensor, kept: Tensor, lowered: Tensor) -> _Four:
        best, here = left.argmax(1, keepdim=True), slots == slot
        kept, lowered = kept.where(~here, best), lowered.where(~here, left.gather(1, best))
        iou = box_iou(gather_rows(boxes, best), boxes)[:, 0]
        is_rival = (iou > threshold) & (groups == groups.gather(1, best))
        left = torch.where(rows == best, 0, torch.where(is_rival, left * (1 - iou), left))
        return slot + 1, left, kept, lowered

    kept = groups.new_zeros((boxes.shape[0], limit))
    state = (groups.new_zeros(()), scores * (groups >= 0), kept, kept.to(scores.dtype))
    if is_exporting():
        return torch.while_loop(should_continue, keep_highest, state)[2:]
    for _ in range(limit):
        state = keep_highest(*state)
        if boxes.is_cpu and not torch.compiler.is_compiling() and not should_continue(*state):
            break  # elsewhere, asking would wait for the device
    return state[2:]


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
    if may_be_non_finite(scores):
        reject_rows(scores.isnan(), scores, "scores", "is not a number")


def _suppress(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    boxes, scores = boxes.detach().to(geometry_dtype(boxes)), scores.detach()
    if _can_use_fused_kernel(boxes, scores, groups):
        kept, is_finite = kernels.nms_by_score(boxes, scores, groups, float(threshold))
        if not is_finite:
            _check_values(boxes, scores)
        return kept
    _check_values(boxes, scores)
    if is_exporting_onnx():
        order = stable_topk(scores[None], scores.shape[0])[0]
    else:
        order = scores.argsort(descending=True, stable=True)
    boxes = boxes.index_select(0, order)
    groups = torch.zeros_like(order) if groups is None else groups.index_select(0, order)
    kept = _nms_on_sorted(boxes[None], groups[None], float(threshold), boxes.shape[0])[0]
    return order.index_select(0, kept[kept >= 0])


def _can_use_fused_kernel(boxes: Tensor, scores: Tensor, groups: Tensor | None) -> bool:
    """Return whether the CPU kernel can sort, check and suppress in one call.

    PyTorch's sorting, indexing and dispatch would take longer than the kernel itself.
    """
    return (
        kernels.can_read(boxes, scores, *([] if groups is None else [groups]))
        and scores.dtype == torch.float32
        and scores.shape[0] < 2**32
        and backends.choose(boxes.device).kernels is kernels
    )


def _nms_on_sorted(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Run `primitives.nms` or, during export, its equivalent in standard operators."""
    if not is_exporting():
        return primitives.nms(boxes, groups, threshold, limit)
    lowered = _suppress_in_onnx if is_exporting_onnx() else _suppress_in_a_loop
    # An extra row that is never kept ensures that no tensor is empty.
    boxes = torch.cat([boxes.detach(), boxes.new_zeros((boxes.shape[0], 1, 4))], dim=1)
    groups = torch.cat([groups, groups.new_full((groups.shape[0], 1), -1)], dim=1)
    return torch.stack(
        [lowered(*image, threshold, limit) for image in zip(boxes, groups, strict=True)]
    )


def _suppress_in_onnx(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Export NMS as ONNX's NonMaxSuppression, with each group as a class.

    Offsetting the boxes by group instead would round their corners.
    """
    if threshold < 0:
        raise ValueError(f"ONNX takes no negative iou_threshold: {threshold}")
    count = boxes.shape[0]
    rank = (count - torch.arange(count, device=boxes.device)).float()
    classes = cast(int, groups.max().clamp(min=0).item()) + 1
    torch_private.assume(classes > 0)
    scores = (groups == torch.arange(classes, device=boxes.device)[:, None]) * rank  # [G, N]
    # ONNX swaps the corners of an inverted box, whereas in detkit it overlaps nothing.
    boxes = torch.where(sides_above(boxes, 0)[:, None], boxes, 0).float()
    options = [
        groups.new_full((1,), limit),
        rank.new_full((1,), min(threshold, 1)),
        rank.new_zeros(1),
    ]
    # The output's length depends on the data, so borrow the symbolic size of a `nonzero`.
    num_valid = (groups >= 0).nonzero().shape[0]
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        (boxes[None], scores[None], *options),
        dtype=torch.int64,
        shape=(num_valid, 3),
    )
    rows = torch.cat([chosen[:, 2], groups.new_full((limit,), count)])
    rows = rows.topk(limit, largest=False).values
    return torch.where(rows < count, rows, -1)


def _suppress_in_a_loop(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Export NMS as a `while_loop` with one iteration per kept box, and no [N, N] matrix."""
    slots = torch.arange(limit, device=boxes.device)

    def should_continue(slot: Tensor, remaining: Tensor, kept: Tensor) -> Tensor:
        # Run at least once: after zero iterations, AOTInductor reuses the result's memory.
        return (slot == 0) | (remaining.any() & (slot < kept.shape[0]))

    def keep_highest(
        slot: Tensor, remaining: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        best = remaining.int().argmax(0, keepdim=True)
        overlaps = box_iou(boxes.index_select(0, best), boxes)[0] > threshold
        suppressed = overlaps & (groups == groups.index_select(0, best))
        kept = torch.where((slots == slot) & remaining.index_select(0, best), best, kept)
        return slot + 1, (remaining & ~suppressed).index_fill(0, best, False), kept

    start = (groups.new_zeros(()), groups >= 0, torch.full_like(slots, -1))
    return torch.while_loop(should_continue, keep_highest, start)[2]
