"""The export check: compares an exported file's detections with its checkpoint's."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detkit.config.schema import Settings
from detkit.errors import InputError, abridge
from detkit.export.near_ties import reruns
from detkit.images.bands import LoadedImage
from detkit.images.resizing import resized_size
from detkit.inference.runners import Runner
from detkit.ops.boxes import box_iou
from detkit.ops.pairing import mutual_best_matches
from detkit.structures import EXTRA_PREFIX, Instances, named_outputs
from detkit.utils.console import print_table

log = logging.getLogger(__name__)

# Any other built-in output is compared in pixels, as boxes are.
_TOLERANCES = {"scores": 1e-3, "masks": 1e-2, "keypoint_scores": 1e-3}
PIXEL_TOLERANCE = 0.05

_EXTRA_TOLERANCE = 1e-2
_NOT_COMPARED = ("labels", "mask_frames")
_MAX_PAIR_DISTANCE = 20  # in tolerances: boxes further apart are different detections
_MAX_UNMATCHED_FRACTION = 0.1  # for weak detections, whose near ties are many and need no proof
_NEIGHBOUR_IOU = 0.1
_FLAT_SCORE_TOLERANCE = 0.05


class Comparison(NamedTuple):
    """The result of comparing two sets of detections in one image."""

    detections: int  # on the side that has more
    unmatched: int  # those without a match within the tolerances
    differences: dict[str, float]  # by output: the largest between paired detections
    passed: bool
    near_ties: int = 0  # the unmatched ones that a rerun explained


class _Unmatched(NamedTuple):
    """The detections of two sets that have no match in the other."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    is_found: Tensor  # in the second set, and not in the first

    def count_of(self, rows: Tensor | bool = True) -> int:
        """Count `rows` on the side that has more, so that a moved box counts once."""
        return int(max((rows & self.is_found).sum(), (rows & ~self.is_found).sum()))


def compare(
    expected: Instances,
    found: Instances,
    threshold: float,
    downscale: float = 1,
    is_flat: bool = False,
    display_threshold: float = 0.5,
    alternatives: Iterable[Instances] = (),
) -> Comparison:
    """Match the `found` detections of one image to the `expected` ones, and measure the errors.

    Args:
        threshold: The model's score threshold.
        downscale: Image pixels per resized pixel.
        is_flat: The image has one colour, so all positions tie. It is then enough that the outputs
            are finite and the best scores are close.
        display_threshold: Each detection above it must match, as must the best one.
        alternatives: What `expected` becomes with other rounding. A difference is a near tie if
            one of them agrees with `found` around it. No more are read than are needed.
    """
    unmatched, differences = _match(expected, found, threshold, downscale)
    count = max(len(expected.scores), len(found.scores))
    is_shown = ~(unmatched.scores <= display_threshold)  # as NaN is
    if len(expected.scores):
        is_shown |= unmatched.scores >= expected.scores.max()
    is_open = torch.ones_like(is_shown)

    def passes() -> bool:
        is_few = unmatched.count_of(is_open) <= _MAX_UNMATCHED_FRACTION * count
        return is_few and not (is_open & is_shown).any()

    passed = passes() or (is_flat and _best_scores_agree(expected, found))
    for alternative in () if passed else alternatives:
        is_open &= _has_neighbour(unmatched, _match(alternative, found, threshold, downscale)[0])
        if passed := passes():
            break
    return Comparison(
        count, unmatched.count_of(), differences, passed, unmatched.count_of(~is_open)
    )


def _has_neighbour(own: _Unmatched, others: _Unmatched) -> Tensor:
    """Return whether each of `own` overlaps one of `others` of its class that is not far weaker."""
    is_apart = box_iou(own.boxes, others.boxes) < _NEIGHBOUR_IOU
    is_apart &= (own.boxes[:, None] != others.boxes).any(2)  # an inverted box overlaps nothing
    is_weaker = others.scores < own.scores[:, None] / 2
    return (~is_apart & ~is_weaker & (own.labels[:, None] == others.labels)).any(1)


def _match(
    expected: Instances, found: Instances, threshold: float, downscale: float
) -> tuple[_Unmatched, dict[str, float]]:
    """Return the detections without a match, and each output's largest difference in a pair."""
    pixel = PIXEL_TOLERANCE * max(downscale, 1)
    rows, found_rows = _pair(expected, found, _MAX_PAIR_DISTANCE * pixel)
    is_match, differences = torch.ones(len(rows), dtype=torch.bool), {}
    # A keypoint is a peak's pixel, and rounding can flip a tie with the pixel next to it.
    tolerances = _TOLERANCES | {"keypoints": pixel + max(downscale, 1)}
    found_outputs = _compared_outputs(found)
    for name, field in _compared_outputs(expected).items():
        if len(rows):
            errors = (field[rows] - found_outputs[name][found_rows]).abs().reshape(len(rows), -1)
            errors = errors.nan_to_num(math.inf).amax(1)
            is_extra = name.startswith(EXTRA_PREFIX)
            is_match &= errors <= (
                _extra_tolerance(field) if is_extra else tolerances.get(name, pixel)
            )
            differences[name] = float(errors.max())

    sides = []
    for objects, paired, is_found in ((expected, rows, False), (found, found_rows, True)):
        # A score at the threshold may fall on either side of it.
        is_unmatched = ~(objects.scores <= threshold + _TOLERANCES["scores"])
        is_unmatched[paired] = ~is_match
        side = torch.full_like(is_unmatched, is_found)
        fields = (objects.boxes, objects.scores, objects.labels, side)
        sides.append([field[is_unmatched] for field in fields])
    return _Unmatched(*map(torch.cat, zip(*sides, strict=True))), differences


def _extra_tolerance(output: Tensor) -> float:
    """Return the tolerance for an extra head's output: relative, as its unit is unknown."""
    if not output.is_floating_point():
        return 0
    return _EXTRA_TOLERANCE * max(1, float(output.nan_to_num(0, 0, 0).abs().max()))


def _best_scores_agree(expected: Instances, found: Instances) -> bool:
    """Return whether `found` is finite throughout and its best score is near the expected one."""
    if len(expected.scores) == 0 or len(found.scores) == 0:
        return False
    is_finite = all(field.isfinite().all() for field in named_outputs(found).values())
    return is_finite and bool(abs(expected.scores[0] - found.scores[0]) <= _FLAT_SCORE_TOLERANCE)


def _compared_outputs(objects: Instances) -> dict[str, Tensor]:
    fields = {k: v for k, v in named_outputs(objects).items() if k not in _NOT_COMPARED}
    if (points := objects.keypoints) is not None:
        fields |= {"keypoints": points[..., :2], "keypoint_scores": points[..., 2]}
    return fields


def _pair(expected: Instances, found: Instances, max_distance: float) -> tuple[Tensor, Tensor]:
    """Return the rows of the detections that share a label and are each other's nearest box."""
    distance = (expected.boxes[:, None] - found.boxes).abs().amax(2)
    allowed = (distance <= max_distance) & (expected.labels[:, None] == found.labels)
    return mutual_best_matches(-distance, allowed)


def largest_differences(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Return each output's largest difference over all images."""
    names = dict.fromkeys(name for each in comparisons for name in each.differences)
    return {name: max(each.differences.get(name, 0) for each in comparisons) for name in names}


def check_export(
    reference: Runner,
    exported: Runner,
    images: Sequence[tuple[str, LoadedImage]],
    settings: Settings,
) -> dict[str, Any]:
    """Compare both runners on the named `images`, and return the summary for `model.json`.

    Print a table of the differences, and raise `InputError` if any image fails.
    """
    threshold, shown = settings.model.detections.score_threshold, settings.predict.score_threshold
    results: list[Comparison] = []
    for _, image in images:
        size = (image.height, image.width)
        downscale = max(size) / max(resized_size(size, settings.preprocess))
        is_flat = not np.ptp(np.asarray(image), axis=(0, 1)).any()
        others = reruns(reference, image) if all(r.passed for r in results) else ()  # slow
        pair = reference(image), exported(image)
        results.append(compare(*pair, threshold, downscale, is_flat, shown, others))
    _print_comparisons(images, results)
    if failed := [name for (name, _), r in zip(images, results, strict=True) if not r.passed]:
        raise InputError(
            f"The {settings.format} file does not give the detections of {settings.checkpoint} "
            f"(on {abridge(failed)}), so it was not kept. Try another format."
        )
    detections, largest = sum(r.detections for r in results), largest_differences(results)
    if largest:
        errors = ", ".join(f"{name} {error:.2g}" for name, error in largest.items())
        log.info("The check passed on %d detections. Largest differences: %s.", detections, errors)
    else:
        log.warning(
            "The model found nothing in any image, so the check proves little. "
            "Give images that show its objects: input=PATH."
        )
    if near_ties := sum(r.near_ties for r in results):
        log.info(
            "%d detections differ at near ties: with other rounding, the checkpoint itself gives "
            "the exported file's answer.",
            near_ties,
        )
    return {
        "images": len(results),
        "detections": detections,
        "without_twin": sum(r.unmatched for r in results),
        "near_ties": near_ties,
        "largest_difference": largest,
    }


def _print_comparisons(
    images: Sequence[tuple[str, LoadedImage]], results: Sequence[Comparison]
) -> None:
    outputs = list(largest_differences(results))
    rows = []
    for (name, image), (detections, unmatched, differences, *_) in zip(
        images, results, strict=True
    ):
        errors = [f"{differences[output]:.1e}" if differences else "-" for output in outputs]
        rows.append(
            [name, f"{image.height} x {image.width}", str(detections), str(unmatched), *errors]
        )
    print_table(["image", "size", "detections", "unmatched", *outputs], rows)
