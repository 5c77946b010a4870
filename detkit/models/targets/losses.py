"""Loss functions that are not tied to one head."""

import torch
from torch import Tensor
from torch.nn import functional as F


def softmax_focal_loss(logits: Tensor, labels: Tensor, gamma: float, alpha: float | None) -> Tensor:
    """Return the focal loss (Lin et al., 2017) [N] of `logits` [N, K + 1], background last."""
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    # At 0, a power below 1 has no finite gradient.
    error = (-torch.expm1(-cross_entropy)).clamp(min=torch.finfo(cross_entropy.dtype).eps)
    loss = error**gamma * cross_entropy
    if alpha is None:
        return loss
    return torch.where(labels < logits.shape[1] - 1, alpha * loss, (1 - alpha) * loss)


def weighted(loss: Tensor, weight: float) -> Tensor:
    """Return `loss * weight`, without launching a kernel for a weight of 1."""
    return loss if weight == 1 else loss * weight
