"""Mask scoring (Huang et al., 2019): predicts each mask's IoU, and folds it into the score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.models.layers.init import init_normal, init_xavier
from detkit.ops.padded import gather_rows, stable_topk
from detkit.structures import Detections

_WIDTH = 64


class MaskScorer(nn.Module):
    """Predicts the logit of a mask's IoU. At the start it is the same for all masks."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden = init_xavier(nn.Linear(2 * channels + 3, _WIDTH))
        self.output = init_normal(nn.Linear(_WIDTH, 1), 0)

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return [R] from the head's features `x` [R, C, S, S] and its `logits` [R, 2S, 2S]."""
        mask = F.avg_pool2d(logits.detach().sigmoid()[:, None], 2)
        area = mask.mean((2, 3))
        weights = mask / (area[:, :, None, None] + 1e-4)
        certainty = (mask * weights).mean((2, 3))
        summary = [x.mean((2, 3)), (x * weights).mean((2, 3)), area, certainty, mask.amax((2, 3))]
        return self.output(self.hidden(torch.cat(summary, dim=1)).relu())[:, 0].to(logits.dtype)


def rescore(
    detections: Detections,
    rows: Tensor,
    quality: Tensor,
    box_only_labels: Sequence[int],
    threshold: float,
) -> tuple[Detections, Tensor]:
    """Fold the `quality` [R] of the flat `rows` [R] into their scores; threshold and sort again.

    Returns the detections, which have no branch's output yet, and where `rows` now lie.
    """
    old, valid = detections.scores, detections.valid
    quality = torch.zeros_like(old).flatten().index_copy(0, rows, quality).reshape(old.shape)
    # By the product, a sure detection with a fair mask would fall under the usual threshold of 0.5.
    scores = (old * quality).sqrt()
    for label in box_only_labels:
        scores = torch.where(detections.labels == label, old, scores)
    valid = valid & (scores > threshold)
    boxes, scores = detections.boxes * valid[:, :, None], torch.where(valid, scores, 0)
    order = stable_topk(scores, valid.shape[1])
    fields = (field.gather(1, order) for field in (scores, detections.labels * valid, valid))
    slots = torch.arange(valid.numel(), device=rows.device).reshape(valid.shape)
    moved = slots.scatter(1, order, slots).flatten()
    return Detections(gather_rows(boxes, order), *fields), moved[rows]
