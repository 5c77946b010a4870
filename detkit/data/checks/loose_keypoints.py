"""Gives keypoints that were saved as annotations of their own to the objects that they lie on.

Label Studio saves all the points of an image as one annotation, of a class named `default`.
"""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np

from detkit.data.split import Keypoints, Split

_MARGIN = 0.1  # of a box's side: a wrist may lie just outside


def attach_keypoints(
    split: Split, label: int, keep: np.ndarray, report: Callable[[str, np.ndarray], None]
) -> Split:
    """Move the keypoints of the class `label` to other objects, and remove that class.

    `split.objects` are in the file's order. The class's rows are cleared in `keep` [M].
    """
    objects, keypoints = split.objects, split.keypoints
    is_loose = keep & (objects["label"] == label)
    if keypoints is None:
        report("keypoints_unread", is_loose)
    else:
        hosts = _move_points(objects, keypoints, is_loose, keep & ~is_loose, report)
        names = keypoints.by_class.pop(split.classes[label].name)
        for host in np.unique(objects["label"][hosts]):
            keypoints.by_class[split.classes[host].name] = names
    keep &= ~is_loose
    objects["label"] -= objects["label"] > label
    return dataclasses.replace(split, classes=split.classes[:label] + split.classes[label + 1 :])


def _move_points(
    objects: np.ndarray,
    keypoints: Keypoints,
    is_loose: np.ndarray,
    is_host: np.ndarray,
    report: Callable[[str, np.ndarray], None],
) -> list[int]:
    """Copy each loose set of points to the box that holds most of them, and return those rows."""
    points, boxes, labels = keypoints.points, objects["bbox"], objects["label"]
    by_image = collections.defaultdict(list)
    for row in np.flatnonzero(is_host & ~objects["crowd"]).tolist():
        by_image[objects["image"][row]].append(row)

    def holding(row: int, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the free boxes [B] that hold most of the points `left`, and which, as [B, K]."""
        rows = np.array(by_image[objects["image"][row]], np.int64)
        rows = rows[~points[rows, :, 2].any(1)]
        start, size = boxes[rows, None, :2], boxes[rows, None, 2:]
        past_edge = (np.abs(points[row, :, :2] - start - size / 2) / size - 0.5).max(2)
        near = left & (past_edge <= _MARGIN)
        votes = near.sum(1) + (left & (past_edge <= 0)).sum(1)
        is_best = votes == votes.max(initial=1)
        return rows[is_best], near[is_best]

    loose = np.flatnonzero(is_loose).tolist()
    # Where a person and a bicycle both hold the points, the clear cases tell whose they are.
    fitting = (set(labels[holding(row, points[row, :, 2] > 0)[0]].tolist()) for row in loose)
    votes = collections.Counter(classes.pop() for classes in fitting if len(classes) == 1)
    hosts = []
    attached, ambiguous, lost = np.zeros((3, len(objects)), bool)
    for row in loose:
        left, first = points[row, :, 2] > 0, None
        # Of several people in an image, each point is that of the last one who has it.
        while left.any():
            rows, near = holding(row, left)
            if first is not None:
                rows, near = (
                    rows[labels[rows] == labels[first]],
                    near[labels[rows] == labels[first]],
                )
            if not len(rows):
                break
            ranks = np.array([votes[label] for label in labels[rows].tolist()])
            best = np.lexsort([boxes[rows, 2:].prod(1), -ranks])[0]
            ambiguous[row] |= (ranks == ranks[best]).sum() > 1
            points[rows[best], near[best]] = points[row, near[best]]
            left &= ~near[best]
            first = rows[best] if first is None else first
            hosts.append(int(rows[best]))
        if first is not None:
            points[first, left] = points[row, left]  # reported as outside their box
        attached[row], lost[row] = first is not None, first is None
    report("keypoints_attached", attached)
    report("keypoints_ambiguous", ambiguous)
    report("keypoints_unattached", lost)
    return hosts
