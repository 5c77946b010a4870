"""Compares an exported file's detections with its checkpoint's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from detkit.structures import Objects

# Any other output is taken to hold pixels, as boxes do.
_TOLERANCES = {"scores": 1e-3, "masks": 1e-2, "keypoint_scores": 1e-3}
PIXEL_TOLERANCE = 0.05

_NOT_MEASURED = ("labels", "mask_frames")
_PAIRING_REACH = 20  # in tolerances: boxes further apart are different detections
# Rounding can tip a near tie in NMS, and a weak detection then differs altogether.
_MOST_STRAYS = 0.1
_FLAT_SCORE_TOLERANCE = 0.05


class Comparison(NamedTuple):
    """Of one image."""

    detections: int  # on the side that has more
    strays: int  # those without a twin within the tolerances
    differences: dict[str, float]  # by output: the largest between paired detections
    passed: bool


def compare(
    wanted: Objects, found: Objects, threshold: float, shrinkage: float = 1, is_flat: bool = False
) -> Comparison:
    """`threshold` is the model's lowest score. `shrinkage` is image pixels per resized pixel.

    In an image of one colour all places tie, and rounding alone decides which of them are chosen.
    So there it is enough that the outputs are finite and the best scores are close.
    """
    pixel = PIXEL_TOLERANCE * max(shrinkage, 1)
    ours, theirs = _pair(wanted, found, _PAIRING_REACH * pixel)
    is_twin, differences = torch.ones(len(ours), dtype=torch.bool), {}
    # A keypoint is a peak's pixel, and rounding can tip a tie with the pixel next to it.
    tolerances = _TOLERANCES | {"keypoints": pixel + max(shrinkage, 1)}
    others = _measured(found)
    for name, field in _measured(wanted).items():
        if len(ours):
            gaps = (field[ours] - others[name][theirs]).abs().reshape(len(ours), -1)
            gaps = gaps.nan_to_num(math.inf).amax(1)
            is_twin &= gaps <= tolerances.get(name, pixel)
            differences[name] = float(gaps.max())

    def strays(objects: Objects, paired: torch.Tensor) -> int:
        # A score at the threshold may fall on either side of it.
        is_stray = ~(objects.scores <= threshold + _TOLERANCES["scores"])
        is_stray[paired] = ~is_twin
        return int(is_stray.sum())

    count = max(len(wanted.scores), len(found.scores))
    lone = max(strays(wanted, ours), strays(found, theirs))
    passed = lone <= _MOST_STRAYS * count or (is_flat and _are_alike(wanted, found))
    return Comparison(count, lone, differences, passed)


def _are_alike(wanted: Objects, found: Objects) -> bool:
    if len(wanted.scores) == 0 or len(found.scores) == 0:
        return False
    is_finite = all(field.isfinite().all() for field in found if field is not None)
    return is_finite and bool(abs(wanted.scores[0] - found.scores[0]) <= _FLAT_SCORE_TOLERANCE)


def _measured(objects: Objects) -> dict[str, torch.Tensor]:
    fields = {
        k: v for k, v in objects._asdict().items() if v is not None and k not in _NOT_MEASURED
    }
    if (points := objects.keypoints) is not None:
        fields |= {"keypoints": points[..., :2], "keypoint_scores": points[..., 2]}
    return fields


def _pair(wanted: Objects, found: Objects, reach: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of each that have one label and are each other's nearest box."""
    rows = torch.arange(len(wanted.boxes))
    if len(rows) == 0 or len(found.boxes) == 0:
        return rows[:0], rows[:0]
    distance = (wanted.boxes[:, None] - found.boxes).abs().amax(2).nan_to_num(math.inf)
    distance[wanted.labels[:, None] != found.labels] = math.inf
    gap, nearest = distance.min(1)
    is_paired = (gap <= reach) & (distance.argmin(0)[nearest] == rows)
    return rows[is_paired], nearest[is_paired]


def largest_differences(comparisons: Sequence[Comparison]) -> dict[str, float]:
    names = dict.fromkeys(name for each in comparisons for name in each.differences)
    return {name: max(each.differences.get(name, 0) for each in comparisons) for name in names}
