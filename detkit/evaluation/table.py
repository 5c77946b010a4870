"""Metrics as text."""

import logging
from typing import Any

from detkit.utils.console import print_table

log = logging.getLogger(__name__)

TASK_NAMES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def show_figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def summary_line(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{TASK_NAMES[task]} AP {show_figure(figures['AP'])} (AP50 {show_figure(figures['AP50'])})"
        for task, figures in metrics.items()
    )


def class_table(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each class that has objects or detections, then one for all."""
    columns = [(task, name) for task in metrics for name in ("AP", "AP50", "AP75")]
    header = ["class", "objects", "detections", *(f"{TASK_NAMES[t]} {name}" for t, name in columns)]
    counts, rows = metrics["bbox"]["per_class"], []
    for name, own in counts.items():
        if own["objects"] or own["detections"]:
            figures = [metrics[task]["per_class"][name][figure] for task, figure in columns]
            rows.append(
                [name, str(own["objects"]), str(own["detections"]), *map(show_figure, figures)]
            )
    totals = [str(sum(own[key] for own in counts.values())) for key in ("objects", "detections")]
    rows.append(["all", *totals, *(show_figure(metrics[task][name]) for task, name in columns)])
    return header, rows


def print_metrics(metrics: dict[str, Any]) -> None:
    print_table(*class_table(metrics))
    cap = metrics["bbox"]["max_detections"]
    reason = "" if cap == 100 else " pycocotools stops at 100, too few here, and so scores lower."
    log.info("Up to %d detections count for each image and class.%s", cap, reason)
