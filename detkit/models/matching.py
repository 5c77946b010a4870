"""Decides which anchors or proposals stand for an object, and which for the background."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops import primitives
from detkit.ops.boxes import box_area, box_overlap
from detkit.structures import Targets


class Matches(NamedTuple):
    """Each is [B, N]. A candidate that is neither positive nor negative is left out of the loss."""

    objects: Tensor  # the row of the targets that it overlaps most
    positive: Tensor
    negative: Tensor


class Matcher(NamedTuple):
    positive_iou: float
    negative_iou: float
    keep_best: bool  # each object's best candidates are positive, however little they overlap

    def __call__(self, candidates: Tensor, targets: Targets) -> Matches:
        """`candidates` is [B, N, 4], or [1, N, 4] if all images share them."""
        # An empty box overlaps nothing, so a padded object is never anything's best.
        boxes = torch.where(targets.valid[:, :, None], targets.boxes, 0)
        iou, objects, is_best = primitives.match(candidates, boxes)
        positive = iou >= self.positive_iou
        if self.keep_best:
            positive = positive | is_best
        negative = (iou < self.negative_iou) & ~positive
        if targets.crowds is not None:
            negative = negative & ~_in_crowd(candidates, targets.crowds)
        return Matches(objects, positive, negative)


def _in_crowd(candidates: Tensor, crowds: Tensor) -> Tensor:
    """[B, N]: over half of the candidate lies in one crowd, which hides unlabelled objects."""
    covered = candidates.new_zeros(())
    for regions in crowds.split(8, dim=1):  # bounds the memory
        covered = torch.maximum(covered, box_overlap(regions, candidates).amax(1))
    return covered > box_area(candidates) / 2
