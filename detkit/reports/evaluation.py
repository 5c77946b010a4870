"""The HTML report of `eval`."""

from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.schema import PreprocessSettings
from detkit.data.split import Split
from detkit.evaluation import analysis
from detkit.evaluation.metrics import TaskResult
from detkit.evaluation.table import TASK_NAMES, class_table
from detkit.reports.page import Bar, Line, css_color, write_page
from detkit.reports.pictures import Canvas

_MAX_CURVES, _MAX_CONFUSION_CLASSES, _WORST_IMAGES = 10, 20, 8
_MAX_COMPARED = 200  # labels of an image, in choosing where to look at it


def write_evaluation_report(
    path: Path,
    title: str,
    split: Split,
    results: list[dict[str, Any]],
    scored: dict[str, TaskResult],
    preprocess: PreprocessSettings | None,
) -> analysis.Threshold:
    """Write the report, and return the score threshold with the best box F1."""
    matches = {task: analysis.collect_matches(scored[task], task) for task in scored}
    curve = analysis.f1_curve(matches["bbox"])
    best = analysis.best_threshold(curve)
    colors = {"F1": "#1c1c1e", "precision": "#2563c9", "recall": "#d9730d"}
    write_page(
        path,
        "evaluation.html",
        title=title,
        split=split,
        tasks=[_task(task, scored[task], matches[task], split) for task in scored],
        classes=class_table({task: result.metrics for task, result in scored.items()}),
        best=best,
        error_kinds=analysis.ERROR_KINDS.values(),
        threshold_lines=[
            Line(
                name,
                color,
                [(point.score, getattr(point, name.lower())) for point in curve if point.precision],
            )
            for name, color in colors.items()
        ],
        confusion=_confusion(scored["bbox"], best.score, split),
        worst=_worst_images(matches["bbox"], best.score, split, results, preprocess),
    )
    return best


def _task(
    task: str, scored: TaskResult, matches: list[analysis.ClassMatches], split: Split
) -> dict[str, Any]:
    at_iou50 = scored.precision[0]  # [101, K]
    known = np.flatnonzero(at_iou50[0] > -1)
    weakest = known[at_iou50[:, known].mean(0).argsort()][:_MAX_CURVES]

    def line(name: str, color: str, precision: np.ndarray) -> Line:
        return Line(
            name, color, list(zip(analysis.RECALLS.tolist(), precision.tolist(), strict=True))
        )

    lines = [line(split.classes[k].name, css_color(k), at_iou50[:, k]) for k in sorted(weakest)]
    if len(known) > 1:
        lines.append(line("all classes", "#1c1c1e", at_iou50[:, known].mean(1)))
    uses_iou = task != "keypoints"  # TIDE's error types are defined by IoU
    lost = (uses_iou and analysis.ap_lost(scored)) or {}
    return {
        "name": TASK_NAMES[task],
        "metrics": scored.metrics,
        "measure": "IoU" if uses_iou else "OKS",
        "interval": analysis.ap_interval(matches, len(split)),
        "lines": lines,
        "is_abridged": len(known) > len(weakest),
        "lost": [
            Bar(name, lost[kind][0], f"{lost[kind][0]:.3f}", f"{lost[kind][1]:,} times")
            for kind, (name, _) in analysis.ERROR_KINDS.items()
            if kind in lost
        ],
    }


def _confusion(scored: TaskResult, score: float, split: Split) -> dict[str, Any] | None:
    """Return the confusion matrix to show. Of many classes, only those with the most errors."""
    if (matrix := analysis.confusions(scored, score)) is None:
        return None
    involved = (matrix.sum(0) + matrix.sum(1))[:-1]
    errors = involved - 2 * matrix.diagonal()[:-1]
    active = np.flatnonzero(involved)
    shown = sorted(active[np.argsort(-errors[active], kind="stable")][:_MAX_CONFUSION_CLASSES])
    rows = [*shown, len(matrix) - 1]
    return {
        "names": [split.classes[label].name for label in shown],
        "counts": matrix[np.ix_(rows, rows)].tolist(),
        "totals": np.maximum(matrix.sum(1)[rows], 1).tolist(),
        "is_abridged": len(active) > len(shown),
    }


def _worst_images(
    matches: list[analysis.ClassMatches],
    score: float,
    split: Split,
    results: list[dict[str, Any]],
    preprocess: PreprocessSettings | None,
) -> list[dict[str, Any]]:
    """Return the images with the most errors, each drawn with ground truth and predictions."""
    errors = analysis.errors_by_image(matches, len(split), score)
    worst = []
    for image in np.argsort(-errors.sum(1), kind="stable")[:_WORST_IMAGES].tolist():
        if errors[image].any():
            shown = [e for e in results if e["image_id"] == image + 1 and e["score"] > score]
            canvas = Canvas(split, image, preprocess, _error_site(split, image, shown))
            false_negatives, false_positives = errors[image].tolist()
            worst.append(
                {
                    "name": canvas.name,
                    "false_negatives": false_negatives,
                    "false_positives": false_positives,
                    "ground_truth": canvas.with_ground_truth(),
                    "predicted": canvas.with_results(shown),
                }
            )
    return worst


def _error_site(split: Split, image: int, shown: list[dict[str, Any]]) -> np.ndarray | None:
    """Return the box of the label that the detections fit worst, or else of a detection."""
    objects = split.objects_of(image)[:_MAX_COMPARED]
    found = np.reshape([entry["bbox"] for entry in shown], (-1, 4)).astype(float)
    if len(objects) == 0:
        return found[0].reshape(2, 2).cumsum(0).ravel() if shown else None
    ious = coco_mask.iou(found, objects["bbox"].copy(), [0] * len(objects)) if shown else [[0]]
    return split.corners(objects)[np.max(ious, 0).argmin()]
