"""Error analysis: bootstrap intervals of AP, the best score threshold, and error types."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from detkit.data.formats.json_file import gc_paused
from detkit.evaluation.metrics import TaskResult, per_image_matches

RECALLS = np.linspace(0, 1, 101)

_RESAMPLES = 200
_VALUES_AT_ONCE = 1 << 18


class ClassMatches(NamedTuple):
    """One class's detections over all images by falling score, matched at ten IoU thresholds."""

    scores: np.ndarray  # [D]
    images: np.ndarray  # [D]
    hit: np.ndarray  # bool [10, D]: it is a true positive
    ignored: np.ndarray  # bool [10, D]: it lies on a crowd
    object_images: np.ndarray  # [G]: the image of each object


class Threshold(NamedTuple):
    """A score threshold, with the F1, precision and recall that it gives."""

    score: float
    f1: float
    precision: float
    recall: float


@gc_paused()
def collect_matches(scored: TaskResult, task: str) -> list[ClassMatches]:
    """Return each class's matches between detections and ground truth, for one task."""
    by_class = collections.defaultdict(list)
    for entry in sorted(per_image_matches(scored.evaluator, task), key=lambda e: e["image_id"]):
        image = scored.images.get(entry["image_id"], entry["image_id"])
        by_class[entry["category_id"]].append(entry | {"image_id": image})
    return [_join(entries) for entries in by_class.values()]


def _join(entries: list[dict[str, Any]]) -> ClassMatches:
    def rows(key: str) -> np.ndarray:
        joined = [
            [value for entry in entries if len(entry["dtScores"]) for value in entry[key][iou]]
            for iou in range(10)
        ]
        return np.array(joined, bool).reshape(10, -1)[:, order]

    scores = np.array([score for entry in entries for score in entry["dtScores"]])
    order = np.argsort(-scores, kind="stable")
    images = np.array([entry["image_id"] - 1 for entry in entries])
    detections = [len(entry["dtScores"]) for entry in entries]
    objects = [len(entry["gtIgnore"]) - int(sum(entry["gtIgnore"])) for entry in entries]
    ignored = rows("dtIgnore")
    hit = rows("dtMatches") & ~ignored
    return ClassMatches(
        scores[order], images.repeat(detections)[order], hit, ignored, images.repeat(objects)
    )


def weighted_ap(matches: list[ClassMatches], weights: np.ndarray) -> np.ndarray:
    """Return COCO's AP [R] for R resamplings, with image n counted `weights[r, n]` times.

    A resampling without any object gives NaN.
    """
    if not (matches := [match for match in matches if len(match.object_images)]):
        return np.full(len(weights), np.nan)
    # All classes one after the other, so that no loop runs over them.
    joined = ClassMatches(*(np.concatenate(field, axis=-1) for field in zip(*matches, strict=True)))
    labels = np.arange(len(matches)).repeat([len(match.scores) for match in matches])
    object_starts = np.cumsum([0, *(len(match.object_images) for match in matches[:-1])])
    count = math.ceil(len(weights) * (len(labels) + len(joined.object_images)) / _VALUES_AT_ONCE)
    parts = np.array_split(weights, min(count, len(weights)))
    return np.concatenate([_mean_ap(joined, labels, object_starts, part) for part in parts])


def _mean_ap(
    joined: ClassMatches, labels: np.ndarray, object_starts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return `weighted_ap` for detections that are sorted by `labels` [D]."""
    objects = np.add.reduceat(weights[:, joined.object_images], object_starts, axis=1)  # [R, K]
    counted, sums = weights[:, joined.images], np.zeros(len(weights))  # [R, D], [R]
    class_starts = labels.searchsorted(labels)

    def totals(values: np.ndarray) -> np.ndarray:
        """Return the sums [R, N + 1] of the first 0 to N `values`."""
        return np.pad(values, ((0, 0), (1, 0))).cumsum(1)

    ranks = totals(counted)
    # Precision matters only where recall rises, so only true positives are visited.
    for hit, ignored in zip(joined.hit, joined.ignored, strict=True):
        rows, ignored_rows = np.flatnonzero(hit), np.flatnonzero(ignored)
        starts, own = class_starts[rows], labels[rows]
        hits, skipped = totals(counted[:, rows]), totals(counted[:, ignored_rows])
        hits = hits[:, 1:] - hits[:, first_hits := rows.searchsorted(starts)]
        skipped = (
            skipped[:, ignored_rows.searchsorted(rows)]
            - skipped[:, ignored_rows.searchsorted(starts)]
        )
        precision = hits / np.maximum(ranks[:, rows + 1] - ranks[:, starts] - skipped, 1)
        # Lowered class by class, so that the running maximum does not pass from one to the next.
        envelope = np.maximum.accumulate((precision - own)[:, ::-1], axis=1)[:, ::-1] + own
        reached = RECALLS.searchsorted(hits / np.maximum(objects, 1)[:, own], side="right")
        before = np.roll(reached, 1, axis=1) * (first_hits < np.arange(len(rows)))
        sums += (envelope * (reached - before)).sum(1) / (10 * len(RECALLS))
    classes = (objects > 0).sum(1)
    return sums / np.where(classes > 0, classes, np.nan)


def ap_interval(matches: list[ClassMatches], images: int) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of AP over the images, or None if it is undefined."""
    if images < 2:
        return None
    rng = np.random.default_rng(0)
    draws = rng.multinomial(images, np.full(images, 1 / images), _RESAMPLES).astype(np.int32)
    aps = weighted_ap(matches, draws)
    if np.isnan(aps).all():
        return None
    low, high = np.nanpercentile(aps, [2.5, 97.5])
    return float(low), float(high)


def f1_curve(matches: list[ClassMatches]) -> list[Threshold]:
    """Return F1, precision and recall over all classes at IoU 0.5, in score steps of 0.01."""
    objects = sum(len(match.object_images) for match in matches)
    scores = np.concatenate([[], *(match.scores[~match.ignored[0]] for match in matches)])
    hit_scores = np.concatenate([[], *(match.scores[match.hit[0]] for match in matches)])
    curve = []
    for score in np.arange(100) / 100:
        found, hits = int((scores > score).sum()), int((hit_scores > score).sum())
        f1 = 2 * hits / max(found + objects, 1)
        curve.append(Threshold(float(score), f1, hits / max(found, 1), hits / max(objects, 1)))
    return curve


def best_threshold(curve: list[Threshold]) -> Threshold:
    """Return the threshold with the best F1; of ties the middle one, the safest on new images."""
    top = max(point.f1 for point in curve)
    best = [point for point in curve if point.f1 == top]
    return best[len(best) // 2]


def errors_by_image(matches: list[ClassMatches], images: int, score: float) -> np.ndarray:
    """Return each image's false negatives and false positives, [N, 2], at IoU 0.5 above `score`."""
    errors = np.zeros((images, 2), np.int64)
    for match in matches:
        shown = (match.scores > score) & ~match.ignored[0]
        np.add.at(errors[:, 0], match.object_images, 1)
        np.add.at(errors[:, 0], match.images[shown & match.hit[0]], -1)
        np.add.at(errors[:, 1], match.images[shown & ~match.hit[0]], 1)
    return errors


# TIDE's error types (Bolya et al., 2020), with the name and the description that the report shows.
ERROR_KINDS = {
    "Cls": ("classification", "a well localized detection of the wrong class"),
    "Loc": ("localization", "the right class, at an IoU of 0.1 to 0.5 with its object"),
    "Both": ("both", "the wrong class, and poorly localized too"),
    "Dupe": ("duplicate", "a second detection of one object"),
    "Bkg": ("background", "a detection where nothing is labelled"),
    "Miss": ("missed", "an object that no detection comes near"),
}


def ap_lost(scored: TaskResult) -> dict[str, tuple[float, int]] | None:
    """Return, by TIDE error type, the AP50 that fixing it would gain and its count.

    None without hotcoco.
    """
    if not hasattr(scored.evaluator, "tide_errors"):
        return None
    found = scored.evaluator.tide_errors()
    return {kind: (found["delta_ap"][kind], found["counts"][kind]) for kind in ERROR_KINDS}


def confusions(scored: TaskResult, score: float) -> np.ndarray | None:
    """Return the confusion matrix [K + 1, K + 1] above `score`, or None without hotcoco.

    Rows are ground-truth classes and columns are predicted ones. Background is index K.
    """
    if not hasattr(scored.evaluator, "confusion_matrix"):
        return None
    above = float(np.nextafter(score, 2))
    # Its default cap would count an image's detections of all classes together.
    found = scored.evaluator.confusion_matrix(min_score=above, max_det=1 << 30)
    return found["matrix"].astype(np.int64)
