"""Formats metrics as text and tables."""

import logging
from typing import Any

from detkit.utils.console import print_table

log = logging.getLogger(__name__)

TASK_NAMES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def format_metric(value: float | None) -> str:
    """Return a metric with three decimals, or "n/a" for None."""
    return "n/a" if value is None else f"{value:.3f}"


def summary_line(metrics: dict[str, Any]) -> str:
    """Return each task's AP and AP50 on one line."""
    return ", ".join(
        f"{TASK_NAMES[task]} AP {format_metric(scores['AP'])} "
        f"(AP50 {format_metric(scores['AP50'])})"
        for task, scores in metrics.items()
    )


def class_table(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows: one per class with objects or detections, then the totals."""
    columns = [(task, name) for task in metrics for name in ("AP", "AP50", "AP75")]
    header = ["class", "objects", "detections", *(f"{TASK_NAMES[t]} {name}" for t, name in columns)]
    counts, rows = metrics["bbox"]["per_class"], []
    for name, count in counts.items():
        if count["objects"] or count["detections"]:
            figures = [metrics[task]["per_class"][name][figure] for task, figure in columns]
            rows.append(
                [
                    name,
                    str(count["objects"]),
                    str(count["detections"]),
                    *map(format_metric, figures),
                ]
            )
    totals = [
        str(sum(count[key] for count in counts.values())) for key in ("objects", "detections")
    ]
    rows.append(["all", *totals, *(format_metric(metrics[task][name]) for task, name in columns)])
    return header, rows


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print the per-class table, and log the cap on detections."""
    print_table(*class_table(metrics))
    cap = metrics["bbox"]["max_detections"]
    reason = "" if cap == 100 else " pycocotools stops at 100, too few here, and so scores lower."
    log.info("Up to %d detections count for each image and class.%s", cap, reason)
