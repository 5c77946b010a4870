"""Test-time augmentation: detects in flipped and enlarged views, and fuses the detections.

The fusion is weighted boxes fusion (Solovyev et al., 2021), extended to masks and keypoints.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detkit.config.schema import Settings
from detkit.config.schema.flip_pairs import find_class_pairs, flip_indices, has_side
from detkit.images.bands import NO_DATA
from detkit.images.windowed import AnyImage, load
from detkit.models.roi_heads.postprocess import suppress
from detkit.ops.boxes import box_iou
from detkit.ops.masks import reframe_masks
from detkit.ops.pairing import mutual_best_matches
from detkit.structures import Category, Instances, MaskFragments

_MATCH_IOU = 0.5
_KEYPOINT_REACH = 0.1  # of a box's longer side: a point further from the best one is not averaged

View = tuple[Callable[[AnyImage], Instances], str | None]  # a runner, and a flip if any


def choose_flips(settings: Settings, classes: Sequence[Category]) -> Sequence[str]:
    """Return `predict.tta_flips`, or the safe flips for a checkpoint that does not store them."""
    if settings.predict.tta_flips is not None:
        return settings.predict.tta_flips
    names = [category.name for category in classes]
    has_sides = find_class_pairs(names) or any(map(has_side, names))
    return [] if has_sides and not settings.augment.flip_classes else ["horizontal"]


def detect_in_views(
    views: Sequence[View], settings: Settings, classes: Sequence[Category], image: AnyImage
) -> Instances:
    """Return the fused detections of `views`, the first of which is not flipped."""
    image, names = load(image), [category.name for category in classes]
    labels = torch.tensor(flip_indices(names, settings.augment.flip_classes))
    points = settings.model.keypoint_head.flip_indices
    parts = []
    for detect, flip in views:
        if flip is None:
            parts.append(detect(image))
            continue
        axis = int(flip == "vertical")
        flipped = flip_image(image, axis)
        parts.append(_unflip(detect(flipped), axis, image.size[axis], labels, points))
    fused = fuse(parts)
    batch = (fused.boxes[None], fused.scores[None], fused.labels[None])
    if len(fused.boxes) == 0 or settings.model.detections.soft_nms:  # do not lower them twice
        rows = fused.scores.argsort(descending=True, stable=True)[: settings.model.detections.limit]
        return fused.select(rows[fused.scores[rows] > settings.model.detections.score_threshold])
    rows, _, valid = suppress(*batch, settings.model.detections)
    return fused.select(rows[valid])


def flip_image(image: AnyImage, axis: int) -> AnyImage:
    """Reflect an image, with its no-data, along x (`axis` 0) or y."""
    flipped = (image := load(image)).transpose(Image.Transpose(axis))
    if NO_DATA in image.info:
        flipped.info[NO_DATA] = np.flip(image.info[NO_DATA], 1 - axis)
    return flipped


def reflect_boxes(boxes: Tensor, axis: int, length: int) -> Tensor:
    """Reflect `boxes` [..., 4] along x (`axis` 0) or y, in an image of that `length`."""
    boxes = boxes.clone()
    boxes[..., axis::2] = length - boxes[..., axis::2].flip(-1)
    return boxes


def _unflip(
    found: Instances, axis: int, length: int, labels: Tensor, points: list[int]
) -> Instances:
    """Reflect detections along x (`axis` 0) or y, and swap the classes' and keypoints' pairs."""
    reflected = functools.partial(reflect_boxes, axis=axis, length=length)
    found = found._replace(boxes=reflected(found.boxes), labels=labels[found.labels])
    if found.masks is not None:
        frames = None if found.mask_frames is None else reflected(found.mask_frames)
        fragments = {
            row: MaskFragments([mask.flip(1 - axis) for mask in masks], reflected(boxes))
            for row, (masks, boxes) in found.fragments.items()
        }
        masks = found.masks.flip(2 - axis)
        found = found._replace(masks=masks, mask_frames=frames, fragments=fragments)
    if found.keypoints is not None:
        keypoints = found.keypoints[:, points]
        keypoints[..., axis] = (length - keypoints[..., axis]) * (keypoints[..., 2] > 0)
        found = found._replace(keypoints=keypoints)
    return found


def fuse(parts: Sequence[Instances]) -> Instances:
    """Average the detections that show one object in several views, weighted by their scores.

    A view that misses an object counts as a score of 0. How an extra head's outputs change with the
    view is unknown, so they are the first view's, and what only other views found is left out.
    """
    objects = Instances.concatenate(parts)
    members = _match(parts, objects)  # [N, V]: rows of `objects`, or -1
    members = members[members[:, 0] >= 0] if objects.extras else members
    scores = objects.scores[members] * (members >= 0)
    weights = scores / scores.sum(1, keepdim=True)
    first = members.gather(1, (members >= 0).int().argmax(1, keepdim=True))[:, 0]
    boxes = (objects.boxes[members] * weights[:, :, None]).sum(1)
    fused = objects.select(first)._replace(boxes=boxes, scores=scores.mean(1), mask_frames=None)
    if objects.keypoints is not None:
        fused = fused._replace(keypoints=_fuse_points(objects.keypoints[members], weights, boxes))
    if objects.masks is None:
        return fused

    frames = objects.boxes if objects.mask_frames is None else objects.mask_frames
    side = 2 * objects.masks.shape[-1]  # or resampling would blur them
    masks = torch.stack(
        [reframe_masks(objects.masks[rows], frames[rows], boxes, side) for rows in members.T], 1
    )
    fragments = {
        row: _fuse_fine_masks(objects, members[row], weights[row], boxes[row : row + 1])
        for row in fused.fragments
    }
    return fused._replace(masks=(masks * weights[:, :, None, None]).sum(1), fragments=fragments)


def _match(parts: Sequence[Instances], objects: Instances) -> Tensor:
    """Return each distinct object's row in `objects` for each view, or -1, as [N, V]."""
    members, start = torch.full((0, len(parts)), -1), 0
    for view, part in enumerate(parts):
        known = members.amax(1)  # its row in the latest view that saw it
        iou = box_iou(objects.boxes[known], part.boxes)
        allowed = (iou > _MATCH_IOU) & (objects.labels[known, None] == part.labels)
        old, new = mutual_best_matches(iou * objects.scores[known, None] * part.scores, allowed)
        members[old, view] = start + new
        added = torch.full((len(part.boxes), len(parts)), -1)
        added[:, view] = start + torch.arange(len(part.boxes))
        is_new = torch.ones(len(added), dtype=torch.bool).index_fill(0, new, False)
        members, start = torch.cat([members, added[is_new]]), start + len(added)
    return members


def _fuse_points(points: Tensor, weights: Tensor, boxes: Tensor) -> Tensor:
    """Average `points` [N, V, K, 3] around the best of each, so that a stray one is ignored."""
    votes = weights[:, :, None] * points[..., 2]  # [N, V, K]
    best = points.gather(1, votes.argmax(1, keepdim=True)[..., None].expand(-1, -1, -1, 3))
    reach = _KEYPOINT_REACH * (boxes[:, 2:] - boxes[:, :2]).amax(1)
    votes = votes * ((points - best)[..., :2].norm(dim=3) <= reach[:, None, None])
    total = votes.sum(1)[..., None]
    xy = (points[..., :2] * votes[..., None]).sum(1) / total.clamp(min=1e-30)
    return torch.cat([xy, total], dim=2)


def _fuse_fine_masks(
    objects: Instances, rows: Tensor, weights: Tensor, box: Tensor
) -> MaskFragments:
    """Average the fine masks of `rows` [V] over `box` [1, 4], at the finest one's resolution."""
    seen = [objects.fragments[row] for row in rows[rows >= 0].tolist()]
    size = max((own.masks[0].shape for own in seen), key=torch.Size.numel)
    total = sum(
        weight * reframe_masks(masks[0][None], frames, box, (size[0], size[1]))
        for weight, (masks, frames) in zip(weights[rows >= 0], seen, strict=True)
    )
    return MaskFragments(list(torch.as_tensor(total).half()), box)
