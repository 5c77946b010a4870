"""Samples a balanced set of positives and negatives, with static shapes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    """The sampled candidates. Each field is [B, S]: positives, then negatives, then padding."""

    rows: Tensor
    positive: Tensor
    valid: Tensor


class BalancedPositiveNegativeSampler(NamedTuple):
    """Samples `size` candidates per image, of which at most `positive_fraction` are positive."""

    size: int
    positive_fraction: float

    @property
    def max_positives(self) -> int:
        return max(1, int(self.size * self.positive_fraction))

    def __call__(self, positive: Tensor, negative: Tensor) -> Sample:
        """Sample from the masks [B, N] by giving each row a random rank and taking the top."""
        count = positive.shape[1]
        noise = torch.rand(positive.shape, device=positive.device, dtype=torch.float32)
        drawn = torch.where(positive, noise, -1).topk(min(self.max_positives, count)).indices
        chosen = torch.zeros_like(positive).scatter(1, drawn, True) & positive
        rank = torch.where(chosen, noise + 2, torch.where(negative, noise, -1))
        rank, rows = rank.topk(min(self.size, count))
        return Sample(rows, rank >= 2, rank >= 0)
