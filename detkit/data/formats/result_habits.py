"""Tells how another framework wrote its results, from how its best ones fit the labels.

A file is read as COCO defines it unless another reading fits far better, which a poor model's
results never do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detkit.data.checks.habits import find_fractions
from detkit.data.checks.overlaps import box_ious
from detkit.data.split import Split

SAMPLE_SIZE = 300
# The problem kind of each box format. The first is COCO's.
BOX_FORMATS = ("", "boxes_as_corners", "boxes_as_centres", "boxes_as_yx")
_IOUS = np.array([0.5, 0.75, 0.9])
_LEAD = np.array([2, 2, 0])  # hits that another reading needs beyond twice COCO's, at each IoU


class Reading(NamedTuple):
    """The way of reading S results that fits the labels."""

    images: int  # which of the alternative image columns
    box_format: str
    met: np.ndarray  # int [S]: the label of the object that each result then meets, or -1


def image_limits(split: Split, images: np.ndarray) -> np.ndarray:
    """Return the width and height [R, 2] of `images` [R]; infinite if unknown."""
    sizes = split.sizes[images] * (images[:, None] >= 0)
    return np.where(sizes > 0, sizes, np.inf)[:, ::-1]


def to_xywh(boxes: np.ndarray, box_format: str, scales: np.ndarray) -> np.ndarray:
    """Convert `boxes` [R, 4] to XYWH, times `scales` [R, 2]. Unordered corners are left as XYWH."""
    if box_format == "boxes_as_yx":
        boxes = np.where(are_ordered(boxes)[:, None], boxes[:, [1, 0, 3, 2]], boxes)
    start, rest = boxes[:, :2], boxes[:, 2:]
    if box_format == "boxes_as_centres":
        start = start - rest / 2
    elif box_format:
        rest = rest - start * are_ordered(boxes)[:, None]
    return np.hstack([start * scales, rest * scales])


def are_ordered(boxes: np.ndarray) -> np.ndarray:
    """Return a mask [R] of the boxes that can be two corners."""
    return (boxes[:, 2] >= boxes[:, 0]) & (boxes[:, 3] >= boxes[:, 1])


def choose_reading(split: Split, boxes: np.ndarray, columns: Sequence[np.ndarray]) -> Reading:
    """Choose the images and the box format of the best results.

    Args:
        boxes: [S, 4], as written.
        columns: Each result's image [S], for each way to read `image_id`; the likeliest first.
    """
    readings, hits = [], []
    for column, images in enumerate(columns):
        limits = image_limits(split, images)
        is_fraction = find_fractions(boxes, images >= 0, limits).rows
        scales = np.where(is_fraction[:, None], limits, 1)
        versions = np.stack([to_xywh(boxes, name, scales) for name in BOX_FORMATS])  # [F, S, 4]
        ious, met = np.zeros(versions.shape[:2]), np.full(versions.shape[:2], -1)
        for row, image in enumerate(images.tolist()):
            if image >= 0 and len(objects := split.objects_of(image)):
                overlaps = box_ious(versions[:, row, None], objects["bbox"])
                ious[:, row], met[:, row] = overlaps.max(1), objects["label"][overlaps.argmax(1)]
        met[ious < _IOUS[0]] = -1
        readings += [Reading(column, *pair) for pair in zip(BOX_FORMATS, met, strict=True)]
        hits += list((ious[..., None] >= _IOUS).sum(1))
    best = int(np.sum(hits, 1).argmax())
    is_clear = (hits[best] > 2 * hits[0] + _LEAD) & (3 * hits[best] >= len(boxes))
    return readings[best if is_clear.any() else 0]


def find_first_index(
    ids: Sequence[object], labels: Sequence[object], met: np.ndarray
) -> int | None:
    """Return 0 or 1 if the category `ids` [S] are positions in the class table, counted from that.

    `labels` [S] is what they mean as ids, and `met` is as in `Reading`.
    """
    rows = np.flatnonzero(met >= 0).tolist()
    as_ids = sum(labels[row] == met[row] for row in rows)
    for first in (0, 1):
        agreed = sum(ids[row] == met[row] + first for row in rows)
        if agreed > 2 * as_ids + 2 and agreed >= 2 / 3 * len(rows):
            return first
    return None
