"""Decoys: copies of a set's labels that are wrong on purpose, to show an audit how faults look."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops.boxes import box_iou

# A claim is a label as it is, or else a decoy of one kind.
REAL, CLASS, LOCATION, SPURIOUS = range(4)

_TRIES = 12
_MOVED_IOU, _CLEAR_IOU = (0.2, 0.65), 0.25


class Claims(NamedTuple):
    """N statements that an object of some class lies in a box."""

    boxes: Tensor  # [N, 4]
    labels: Tensor
    kinds: Tensor
    owners: Tensor  # the row, among the labels, of the one that each is made from


def with_decoys(
    boxes: Tensor,
    labels: Tensor,
    rows: Tensor,
    size: tuple[int, int],
    classes: Tensor,
    repeats: int,
    random: torch.Generator,
) -> Claims:
    """Return the labels `rows` of an image, and then up to `repeats` decoys of each kind for each.

    `size` is the image's width and height, and `classes` are the labels that the set uses.
    """
    owners = rows.repeat(repeats)
    own, own_labels, limits = boxes[owners, None], labels[owners], torch.tensor(size).repeat(2)
    sides = (own[..., 2:] - own[..., :2]).repeat(1, 1, 2)

    def uniform(columns: int) -> Tensor:
        return torch.rand((len(owners), _TRIES, columns), generator=random)

    def first_fitting(kind: int, tries: Tensor, fits: Tensor) -> Claims:
        fits = fits & (tries[..., 2:] - tries[..., :2] >= 1).all(2)
        chosen, has_one = tries[range(len(tries)), fits.int().argmax(1)], fits.any(1)
        fields = (chosen, own_labels, torch.full_like(owners, kind), owners)
        return Claims(*(field[has_one] for field in fields))

    # A shift, a growth that is more often outwards, and each side's own error.
    shift = (1.2 * uniform(2) - 0.6).repeat(1, 1, 2) * uniform(1).sqrt()
    growth = (0.75 * uniform(1) - 0.25) * uniform(1).round() * torch.tensor([-1, -1, 1, 1])
    moved = own + sides * (shift + growth + (0.5 * uniform(4) - 0.25) * uniform(1))
    moved = torch.minimum(moved.clamp(min=0), limits)
    iou = box_iou(moved, own)[..., 0]
    corners = uniform(2) * (limits - sides)[..., :2]
    elsewhere = torch.cat([corners, corners + sides[..., :2]], 2)
    parts = [
        Claims(boxes[rows], labels[rows], torch.full_like(rows, REAL), rows),
        first_fitting(LOCATION, moved, (iou > _MOVED_IOU[0]) & (iou < _MOVED_IOU[1])),
        first_fitting(SPURIOUS, elsewhere, (box_iou(elsewhere, boxes) < _CLEAR_IOU).all(2)),
    ]
    if len(classes) > 1:
        steps = torch.randint(1, len(classes), owners.shape, generator=random)
        others = classes[(torch.searchsorted(classes, own_labels) + steps) % len(classes)]
        parts.append(Claims(own[:, 0], others, torch.full_like(owners, CLASS), owners))
    return Claims(*map(torch.cat, zip(*parts, strict=True)))
