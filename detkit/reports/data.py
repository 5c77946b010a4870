"""The HTML report of `check_data`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema import PreprocessSettings, Settings
from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.data.statistics import aspect_ratios_of, best_anchor_ious, resized_boxes, sqrt_areas
from detkit.inference.drawing import close_up
from detkit.reports.page import Bar, write_page
from detkit.reports.pictures import Canvas

_GALLERY_SIZE, _MAX_CLASSES = 12, 100


def write_data_report(
    path: Path,
    splits: dict[str, Split],
    problems: Problems,
    settings: Settings,
    reasons: Sequence[str],
    strides: Sequence[int],
    grid_ious: Mapping[str, float],
) -> None:
    """Write the report: problems, class counts, object sizes, anchor coverage and a gallery.

    `reasons` explain the values that the `auto` rules chose, and `strides` are the pyramid's.
    `grid_ious` are what a plain mask head's grid keeps of each class.
    """
    train = splits["train"]
    boxes, anchors = resized_boxes(train, settings.preprocess), settings.model.anchors
    ious = best_anchor_ious(boxes, anchors.sizes, anchors.aspect_ratios, strides)
    write_page(
        path,
        "data.html",
        splits=splits,
        problems=list(problems),
        reasons=reasons,
        settings=settings,
        classes=_classes(splits),
        grid_losses=[
            Bar(name, 1 - iou, f"{1 - iou:.0%}")
            for name, iou in sorted(grid_ious.items(), key=lambda item: item[1])[:_MAX_CLASSES]
        ],
        sides=_histogram(sqrt_areas(boxes), [4, 8, 16, 32, 64, 128, 256, 512]),
        ratios=_histogram(aspect_ratios_of(boxes), [0.125, 0.25, 0.5, 0.8, 1.25, 2, 4, 8]),
        per_image=_histogram(
            train.objects_per_image(), [1, 2, 5, 10, 20, 50, 100, 200], integer=True
        ),
        ious=_histogram(ious, [0.3, 0.4, 0.5, 0.6, 0.7, 0.8]),
        covered=float((ious >= 0.5).mean()) if len(ious) else 0,
        gallery=_gallery(train, settings.preprocess),
    )


def _histogram(values: np.ndarray, edges: list[float], integer: bool = False) -> list[Bar]:
    counts = np.bincount(np.searchsorted(edges, values, side="right"), minlength=len(edges) + 1)
    names = ["0" if integer else f"under {edges[0]:g}"]
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        names.append(f"{low:g}" if high - integer == low else f"{low:g} to {high - integer:g}")
    names.append(f"{edges[-1]:g} and over")
    shares = counts / max(len(values), 1)
    return [
        Bar(name, share, f"{share:.1%}" if share else "")
        for name, share in zip(names, shares, strict=True)
    ]


def _classes(splits: dict[str, Split]) -> list[Bar]:
    """Return a bar per class, commonest first. Of many classes, only the commonest and rarest."""
    counts = splits["train"].objects_per_class()
    in_val = splits["val"].objects_per_class() if "val" in splits else None
    order = [
        label
        for label in np.argsort(-counts, kind="stable")
        if counts[label] or len(counts) <= _MAX_CLASSES
    ]
    if len(order) > _MAX_CLASSES:
        order = order[: _MAX_CLASSES // 2] + order[-_MAX_CLASSES // 2 :]
    return [
        Bar(
            splits["train"].classes[label].name,
            counts[label],
            f"{counts[label]:,}",
            "" if in_val is None else f"{in_val[label]:,} in validation",
        )
        for label in order
    ]


def _gallery(split: Split, preprocess: PreprocessSettings) -> list[dict[str, Any]]:
    """Return annotated images: up to half for the rarest classes, the rest evenly spaced.

    Large rasters are shown in close-ups of their objects, several if the rasters are few.
    """
    objects, counts = split.non_crowd, split.objects_per_class()
    rarest = [label for label in counts.argsort(kind="stable") if counts[label]][
        : _GALLERY_SIZE // 2
    ]
    rows = [int(np.argmax(objects["label"] == label)) for label in rarest]
    chosen = [(int(objects["image"][row]), objects[row : row + 1]) for row in rows]
    for number, image in enumerate(np.linspace(0, len(split) - 1, _GALLERY_SIZE).round().tolist()):
        own = split.objects_of(int(image))
        chosen.append((int(image), own[len(own) * number // _GALLERY_SIZE :][:1]))
    views: dict[
        tuple[int, Any], np.ndarray | None
    ] = {}  # an image that is shown whole is shown once
    for image, own in chosen:
        focus = split.corners(own)[0] if len(own) else None
        views.setdefault((image, close_up(split.frame_of(image), focus, preprocess)), focus)
    canvases = (
        Canvas(split, image, preprocess, focus)
        for (image, _), focus in list(views.items())[:_GALLERY_SIZE]
    )
    return [{"name": canvas.name, "picture": canvas.with_ground_truth()} for canvas in canvases]
