"""What lies behind an AP: its uncertainty, the best threshold, and the images that cost most."""

import collections
from typing import Any, NamedTuple

import numpy as np

from detkit.evaluation.metrics import TaskResult, match_again

RECALLS = np.linspace(0, 1, 101)

_RESAMPLES = 200


class ClassMatches(NamedTuple):
    """One class's detections over all images, best first, at each of the ten IoU thresholds."""

    scores: np.ndarray  # [D]
    images: np.ndarray  # [D]
    hit: np.ndarray  # bool [10, D]
    ignored: np.ndarray  # bool [10, D]: it lies on a crowd
    object_images: np.ndarray  # [G]: the image of each object


class Threshold(NamedTuple):
    score: float
    f1: float
    precision: float
    recall: float


def collect_matches(scored: TaskResult, task: str) -> list[ClassMatches]:
    by_class = collections.defaultdict(list)
    for entry in sorted(match_again(scored.evaluator, task), key=lambda e: e["image_id"]):
        by_class[entry["category_id"]].append(entry)
    return [_join(entries) for entries in by_class.values()]


def _join(entries: list[dict[str, Any]]) -> ClassMatches:
    def rows(key: str) -> np.ndarray:
        joined = [
            [value for entry in entries if len(entry["dtScores"]) for value in entry[key][at]]
            for at in range(10)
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
    """[R]: COCO's AP if each image were there `weights` [R, N] times; NaN without any object."""
    sums, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for own in matches:
        objects = weights[:, own.object_images].sum(1)
        classes += objects > 0
        counted = weights[:, own.images]  # [R, D]
        ranks = counted.cumsum(1)
        # Precision matters only where recall rises, so only the hits are looked at.
        for hit, ignored in zip(own.hit, own.ignored, strict=True):
            at, passed = np.flatnonzero(hit), np.flatnonzero(ignored)
            hits = counted[:, at].cumsum(1)
            skipped = np.pad(counted[:, passed].cumsum(1), ((0, 0), (1, 0)))[
                :, passed.searchsorted(at)
            ]
            precision = hits / np.maximum(ranks[:, at] - skipped, 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = RECALLS.searchsorted(hits / np.maximum(objects, 1)[:, None], side="right")
            sums += (envelope * np.diff(reached, prepend=0)).sum(1) / (10 * len(RECALLS))
    return sums / np.where(classes > 0, classes, np.nan)


def ap_interval(matches: list[ClassMatches], images: int) -> tuple[float, float] | None:
    """The middle 95% of the APs of sets that are drawn from the images with replacement."""
    rng = np.random.default_rng(0)
    draws = rng.multinomial(images, np.full(images, 1 / images), _RESAMPLES).astype(np.int32)
    aps = np.concatenate([weighted_ap(matches, part) for part in np.split(draws, 10)])
    if images < 2 or np.isnan(aps).all():
        return None
    low, high = np.nanpercentile(aps, [2.5, 97.5])
    return float(low), float(high)


def f1_curve(matches: list[ClassMatches]) -> list[Threshold]:
    """Over all classes at IoU 0.5, for each hundredth of the score."""
    objects = sum(len(own.object_images) for own in matches)
    scores = np.concatenate([[], *(own.scores[~own.ignored[0]] for own in matches)])
    hit_scores = np.concatenate([[], *(own.scores[own.hit[0]] for own in matches)])
    curve = []
    for score in np.arange(100) / 100:
        found, hits = int((scores > score).sum()), int((hit_scores > score).sum())
        f1 = 2 * hits / max(found + objects, 1)
        curve.append(Threshold(float(score), f1, hits / max(found, 1), hits / max(objects, 1)))
    return curve


def best_threshold(curve: list[Threshold]) -> Threshold:
    """The middle one of those that share the best F1, which is the safest on new images."""
    top = max(point.f1 for point in curve)
    best = [point for point in curve if point.f1 == top]
    return best[len(best) // 2]


def errors_by_image(matches: list[ClassMatches], images: int, score: float) -> np.ndarray:
    """[N, 2]: the missed objects and the false detections at IoU 0.5, above `score`."""
    errors = np.zeros((images, 2), np.int64)
    for own in matches:
        shown = (own.scores > score) & ~own.ignored[0]
        errors[:, 0] += np.bincount(own.object_images, minlength=images)
        errors[:, 0] -= np.bincount(own.images[shown & own.hit[0]], minlength=images)
        errors[:, 1] += np.bincount(own.images[shown & ~own.hit[0]], minlength=images)
    return errors


# By TIDE's name (Bolya et al., 2020): ours, and what it means.
ERROR_KINDS = {
    "Cls": ("class", "in the right place, with the wrong class"),
    "Loc": ("place", "the right class, overlapping its object by 0.1 to 0.5"),
    "Both": ("class and place", "the wrong class, and badly placed too"),
    "Dupe": ("duplicate", "a second detection of one object"),
    "Bkg": ("background", "a detection where nothing is labelled"),
    "Miss": ("missed", "an object that no detection comes near"),
}


def ap_lost(scored: TaskResult) -> dict[str, tuple[float, int]] | None:
    """By kind: the AP50 that mending it would bring, and its count. None without hotcoco."""
    if not hasattr(scored.evaluator, "tide_errors"):
        return None
    found = scored.evaluator.tide_errors()
    return {kind: (found["delta_ap"][kind], found["counts"][kind]) for kind in ERROR_KINDS}


def confusions(scored: TaskResult, score: float) -> np.ndarray | None:
    """[K + 1, K + 1]: true class by predicted class, with "none" last. None without hotcoco."""
    if not hasattr(scored.evaluator, "confusion_matrix"):
        return None
    above = float(np.nextafter(score, 2))
    return scored.evaluator.confusion_matrix(min_score=above)["matrix"].astype(np.int64)
