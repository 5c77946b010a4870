"""Box regression: encodes boxes as deltas from anchors or proposals, and computes the box loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops.boxes import box_area

# Clamps dw and dh so that early predictions cannot overflow: 16 pixels grow to 1000 at most.
_MAX_LOG_SCALE = math.log(1000 / 16)


class BoxCoder(NamedTuple):
    """R-CNN's box parameterisation (dx, dy, dw, dh), and the regression loss on it.

    dx and dy are the centre's shift over the reference's size, and dw and dh the log of the size
    ratio. Each pair is multiplied by its weight. Boxes are XYXY.
    """

    centre_weight: float
    size_weight: float
    loss_beta: float = 0.0  # smooth L1's beta: below this error the loss is quadratic
    loss_kind: str = "l1"  # or "giou"
    loss_weight: float = 1.0

    def scaled(self, factor: float) -> "BoxCoder":
        """Return a coder with `factor` times the regression weights, for later cascade stages."""
        return self._replace(
            centre_weight=self.centre_weight * factor, size_weight=self.size_weight * factor
        )

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Return the deltas [..., 4] that turn `references` into `boxes`."""
        centre, size = _centre_and_size(boxes)
        origin, unit = _centre_and_size(references)
        shift, growth = (centre - origin) / unit, (size / unit).log()
        return torch.cat([shift * self.centre_weight, growth * self.size_weight], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Apply `deltas` [..., 4] to `references`, and return the boxes."""
        deltas = deltas.to(references.dtype)
        origin, unit = _centre_and_size(references)
        centre = origin + deltas[..., :2] / self.centre_weight * unit
        half = (deltas[..., 2:] / self.size_weight).clamp(max=_MAX_LOG_SCALE).exp() * unit / 2
        return torch.cat([centre - half, centre + half], dim=-1)

    def loss(self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor) -> Tensor:
        """Return the regression loss of `deltas` against target `boxes`, summed over positives."""
        row_loss = self._giou_loss if self.loss_kind == "giou" else self._l1_loss
        return (row_loss(deltas, references, boxes, positive) * positive).sum() * self.loss_weight

    def _l1_loss(
        self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor
    ) -> Tensor:
        # Other rows may hold empty boxes, whose NaN would survive a multiplication by zero.
        target = torch.where(positive[..., None], self.encode(boxes, references), 0)
        error = (deltas.to(target.dtype) - target).abs()
        if beta := self.loss_beta:
            error = torch.where(error < beta, error.square() / (2 * beta), error - beta / 2)
        return error.sum(-1)

    def _giou_loss(
        self, deltas: Tensor, references: Tensor, boxes: Tensor, positive: Tensor
    ) -> Tensor:
        """Return one minus the generalised IoU (Rezatofighi et al., 2019) of each row."""
        unit = (torch.arange(4, device=boxes.device) // 2).to(boxes.dtype)  # for the other rows
        target = torch.where(positive[..., None], boxes, unit)
        predicted = self.decode(deltas, torch.where(positive[..., None], references, unit))
        low, high = torch.minimum(predicted, target), torch.maximum(predicted, target)
        inner, outer = (low[..., 2:] - high[..., :2]).clamp(min=0), high[..., 2:] - low[..., :2]
        overlap, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1]
        union = box_area(predicted) + box_area(target) - overlap
        return 2 - overlap / union - union / hull


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size
