"""Decides which anchors or proposals stand for an object, and which for the background."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops import primitives
from detkit.structures import Targets


class Matches(NamedTuple):
    """Each is [B, N]. A candidate that is neither positive nor negative is left out of the loss."""

    objects: Tensor  # the row of the targets that it overlaps most
    positive: Tensor
    negative: Tensor


class Matcher(NamedTuple):
    positive_iou: float
    negative_iou: float
    allow_low_quality_matches: (
        bool  # each object's best candidates are positive, however little they overlap
    )

    def __call__(self, candidates: Tensor, targets: Targets) -> Matches:
        """`candidates` is [B, N, 4], or [1, N, 4] if all images share them."""
        # An empty box overlaps nothing, so a padded object is never anything's best.
        boxes = torch.where(targets.valid[:, :, None], targets.boxes, 0)
        iou, objects, is_best = primitives.match(candidates, boxes)
        positive = iou >= self.positive_iou
        if self.allow_low_quality_matches:
            positive = positive | is_best
        negative = (iou < self.negative_iou) & ~positive
        if targets.crowds is not None:  # which hide unlabelled objects
            negative = negative & ~primitives.in_crowd(candidates, targets.crowds)
        return Matches(objects, positive, negative)
