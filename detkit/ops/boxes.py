"""Geometry of x1, y1, x2, y2 boxes. Coordinates are continuous: the width is x2 - x1."""

import torch
from torch import Tensor


def box_area(boxes: Tensor) -> Tensor:
    """Return the areas [...] of `boxes` [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection areas [..., N, M] of `first` [..., N, 4] and `second` [..., M, 4]."""
    a, b = first[..., :, None, :], second[..., None, :, :]
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise IoU [..., N, M], which is NaN where both boxes are empty."""
    overlap = box_intersection(first, second)
    return overlap / (box_area(first)[..., :, None] + box_area(second)[..., None, :] - overlap)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `boxes` [B, N, 4] to images of `sizes` [B, 2] (height, width)."""
    height, width = sizes.to(boxes.dtype).unbind(1)
    corner = torch.stack([width, height, width, height], dim=1)
    return torch.minimum(boxes.clamp(min=0), corner[:, None])


def sides_above(boxes: Tensor, length: float) -> Tensor:
    """Return whether each box's width and height both exceed `length`; False if it has a NaN."""
    return (boxes[..., 2] - boxes[..., 0] > length) & (boxes[..., 3] - boxes[..., 1] > length)
