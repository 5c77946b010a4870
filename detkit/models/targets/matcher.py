"""Matches anchors or proposals to ground-truth boxes, and labels them positive or negative."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops import primitives
from detkit.structures import Targets


class Matches(NamedTuple):
    """Each candidate's match, all [B, N]. One that is neither positive nor negative is ignored."""

    objects: Tensor  # the index of the ground-truth box that it overlaps most
    positive: Tensor
    negative: Tensor


class Matcher(NamedTuple):
    """Labels candidates positive from `positive_iou` up, and negative below `negative_iou`."""

    positive_iou: float
    negative_iou: float
    # Whether each object's best candidates are positive, however little they overlap it.
    allow_low_quality_matches: bool

    def __call__(self, candidates: Tensor, targets: Targets) -> Matches:
        """Match `candidates` [B, N, 4], or [1, N, 4] if all images share them, to `targets`."""
        # An empty box overlaps nothing, so a padded object is never a best match.
        boxes = torch.where(targets.valid[:, :, None], targets.boxes, 0)
        iou, objects, is_best = primitives.match(candidates, boxes)
        positive = iou >= self.positive_iou
        if self.allow_low_quality_matches:
            positive = positive | is_best
        negative = (iou < self.negative_iou) & ~positive
        if targets.crowds is not None:  # crowd regions hide unlabelled objects
            negative = negative & ~primitives.in_crowd(candidates, targets.crowds)
        return Matches(objects, positive, negative)
