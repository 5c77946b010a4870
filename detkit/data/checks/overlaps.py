"""Overlaps of XYWH boxes: their IoU, and the objects that repeat under several image ids."""

import numpy as np

_SAME_OBJECT_IOU = 0.8


def box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of XYWH boxes [..., 4], which are broadcast against each other."""
    end = np.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    shared = (end - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(-1)
    union = first[..., 2:].prod(-1) + second[..., 2:].prod(-1) - shared
    return shared / np.maximum(union, 1e-12)


def find_repeats(boxes: np.ndarray, groups: np.ndarray, listings: np.ndarray) -> np.ndarray:
    """Return a mask [M] of the boxes that repeat an earlier one from another listing.

    `groups` [M, G] holds what must be equal, such as image and class. `listings` [M] tells apart
    the image ids under which one file is listed.
    """
    repeated = np.zeros(len(boxes), bool)
    order = np.lexsort(groups.T)
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order], axis=0).any(1)) + 1):
        for at in range(1, len(rows) if len(np.unique(listings[rows])) > 1 else 0):
            row, earlier = rows[at], rows[:at]
            earlier = earlier[(listings[earlier] != listings[row]) & ~repeated[earlier]]
            repeated[row] = (box_ious(boxes[earlier], boxes[row]) >= _SAME_OBJECT_IOU).any()
    return repeated
