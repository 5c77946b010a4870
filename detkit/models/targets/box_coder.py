"""Boxes as offsets from references: the centre's shift over the size, and the size's log."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops.boxes import box_area

# A wild early prediction must not overflow: a 16-pixel box may grow to 1000 pixels at most.
_MAX_LOG_GROWTH = math.log(1000 / 16)


class BoxCoder(NamedTuple):
    centre_weight: float
    size_weight: float
    loss_beta: float = 0.0  # below this error the loss is quadratic
    loss_kind: str = "l1"  # or "giou"
    loss_weight: float = 1.0

    def scaled(self, factor: float) -> "BoxCoder":
        """With which the same deltas move a box `factor` times less."""
        return self._replace(
            centre_weight=self.centre_weight * factor, size_weight=self.size_weight * factor
        )

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, size = _centre_and_size(boxes)
        origin, unit = _centre_and_size(references)
        shift, growth = (centre - origin) / unit, (size / unit).log()
        return torch.cat([shift * self.centre_weight, growth * self.size_weight], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        deltas = deltas.to(references.dtype)
        origin, unit = _centre_and_size(references)
        centre = origin + deltas[..., :2] / self.centre_weight * unit
        half = (deltas[..., 2:] / self.size_weight).clamp(max=_MAX_LOG_GROWTH).exp() * unit / 2
        return torch.cat([centre - half, centre + half], dim=-1)

    def loss(self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor) -> Tensor:
        """The distance of `deltas` from those that reach `boxes`, summed over positive rows."""
        distance = self._giou_distance if self.loss_kind == "giou" else self._l1_distance
        return (distance(deltas, references, boxes, positive) * positive).sum() * self.loss_weight

    def _l1_distance(
        self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor
    ) -> Tensor:
        # Other rows may hold empty boxes, whose NaN would survive a multiplication by zero.
        target = torch.where(positive[..., None], self.encode(boxes, references), 0)
        error = (deltas.to(target.dtype) - target).abs()
        if beta := self.loss_beta:
            error = torch.where(error < beta, error.square() / (2 * beta), error - beta / 2)
        return error.sum(-1)

    def _giou_distance(
        self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor
    ) -> Tensor:
        """One minus the generalised IoU (Rezatofighi et al., 2019)."""
        unit = (torch.arange(4, device=boxes.device) // 2).to(boxes.dtype)  # for the other rows
        target = torch.where(positive[..., None], boxes, unit)
        found = self.decode(deltas, torch.where(positive[..., None], references, unit))
        low, high = torch.minimum(found, target), torch.maximum(found, target)
        inner, outer = (low[..., 2:] - high[..., :2]).clamp(min=0), high[..., 2:] - low[..., :2]
        overlap, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1]
        union = box_area(found) + box_area(target) - overlap
        return 2 - overlap / union - union / hull


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size
