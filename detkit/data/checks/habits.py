"""Recognises how a whole file writes its numbers, such as boxes as corners.

A habit is decided by a vote, so that a few outliers neither hide one nor fake one.
"""

from typing import NamedTuple

import numpy as np

EDGE_TOLERANCE = 1.0  # pixels by which tools round a box past the edge


class Habit(NamedTuple):
    """Which of M rows follow a habit, and which disagree with the rest of the file."""

    rows: np.ndarray  # bool [M]; all false if the file does not have the habit
    outliers: np.ndarray  # bool [M]


def nearly_all(count: int, total: int) -> bool:
    """Return whether `count` is `total`, or short of it by outliers only: one, or 5%."""
    return count == total or (count >= 3 and total - count <= max(1, total / 20))


def find_fractions(values: np.ndarray, given: np.ndarray, limits: np.ndarray) -> Habit:
    """Find the rows of coordinates `values` [M, C] that are fractions of their image's size.

    `given` [M] selects the rows that vote. `limits` [M, 2] is infinite for an unknown size.
    """
    reach = np.abs(values).max(1, initial=0)
    given = given & (limits.min(1) > 8)
    small = np.flatnonzero(given & (reach <= 1.1))
    votes = np.zeros(len(values), bool)
    votes[small] = (values[small] % 1 > 0).any(1)  # or it may be the corner pixel
    if not votes.any() or 2 * votes.sum() < (given & (votes | (reach > 2))).sum():
        return Habit(np.zeros_like(votes), votes)
    rows = given & (reach <= 2) & np.isfinite(limits).all(1)  # some reach past the edge
    return Habit(rows, given & ~rows)


def find_corners(
    boxes: np.ndarray, given: np.ndarray, limits: np.ndarray, extents: np.ndarray
) -> Habit:
    """Find the `boxes` [M, 4] that are XYXY and not XYWH.

    `extents` [M, 4] are the XYXY boxes of the masks, and NaN without one.
    """
    start, rest, none = boxes[:, :2], boxes[:, 2:], np.zeros(len(boxes), bool)
    is_ordered = given & (rest >= start).all(1)
    fits = is_ordered & (rest <= limits + EDGE_TOLERANCE).all(1)
    if (given & ~fits).sum() > max(1, given.sum() / 5):
        return Habit(none, none)
    # Boxes at the top left pass that test in either format, so it takes more evidence.
    as_corners = given & (np.abs(boxes - extents).max(1) <= 2)
    as_sizes = given & (np.abs(start + rest - extents[:, 2:]).max(1) <= 2)
    unmasked = given & np.isnan(extents[:, 0])
    overflows = (fits & unmasked & (start + rest > 1.1 * limits).any(1)).sum()
    by_size = overflows if overflows >= max(3, unmasked.sum() / 5) else 0
    by_mask = as_corners.sum() if as_corners.sum() >= (given & ~unmasked).sum() / 5 else 0
    if by_size + by_mask <= 2 * as_sizes.sum():
        return Habit(none, none)
    rows = is_ordered & (as_corners | ~as_sizes)
    return Habit(rows, given & ~rows)
