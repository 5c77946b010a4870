"""The page that `check_data` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema import Settings
from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.data.statistics import best_anchor_ious, ratios_of, resized_boxes, sides_of
from detkit.reports.page import Bar, write_page
from detkit.reports.pictures import Canvas

_GALLERY, _MOST_CLASSES = 12, 100


def write_data_report(
    path: Path,
    splits: dict[str, Split],
    problems: Problems,
    settings: Settings,
    reasons: Sequence[str],
    strides: Sequence[int],
) -> None:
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
        sides=_histogram(sides_of(boxes), [4, 8, 16, 32, 64, 128, 256, 512]),
        ratios=_histogram(ratios_of(boxes), [0.125, 0.25, 0.5, 0.8, 1.25, 2, 4, 8]),
        per_image=_histogram(
            train.objects_per_image(), [1, 2, 5, 10, 20, 50, 100, 200], whole=True
        ),
        ious=_histogram(ious, [0.3, 0.4, 0.5, 0.6, 0.7, 0.8]),
        covered=float((ious >= 0.5).mean()) if len(ious) else 0,
        gallery=_gallery(train, settings.preprocess.white_level),
    )


def _histogram(values: np.ndarray, edges: list[float], whole: bool = False) -> list[Bar]:
    counts = np.bincount(np.searchsorted(edges, values, side="right"), minlength=len(edges) + 1)
    names = ["0" if whole else f"under {edges[0]:g}"]
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        names.append(f"{low:g}" if high - whole == low else f"{low:g} to {high - whole:g}")
    names.append(f"{edges[-1]:g} and over")
    shares = counts / max(len(values), 1)
    return [
        Bar(name, share, f"{share:.1%}" if share else "")
        for name, share in zip(names, shares, strict=True)
    ]


def _classes(splits: dict[str, Split]) -> list[Bar]:
    """The commonest first. Of very many, the two ends."""
    counts = splits["train"].objects_per_class()
    in_val = splits["val"].objects_per_class() if "val" in splits else None
    order = [
        label
        for label in np.argsort(-counts, kind="stable")
        if counts[label] or len(counts) <= _MOST_CLASSES
    ]
    if len(order) > _MOST_CLASSES:
        order = order[: _MOST_CLASSES // 2] + order[-_MOST_CLASSES // 2 :]
    return [
        Bar(
            splits["train"].classes[label].name,
            counts[label],
            f"{counts[label]:,}",
            "" if in_val is None else f"{in_val[label]:,} in validation",
        )
        for label in order
    ]


def _gallery(split: Split, white_level: float | None) -> list[dict[str, Any]]:
    """Up to half are chosen for the rarest classes, and the rest evenly."""
    objects, counts = split.non_crowd, split.objects_per_class()
    rarest = [label for label in counts.argsort(kind="stable") if counts[label]][: _GALLERY // 2]
    chosen = [objects["image"][objects["label"] == label][0] for label in rarest]
    chosen += np.linspace(0, len(split) - 1, min(_GALLERY, len(split))).astype(int).tolist()
    return [
        {"name": split.names[image], "picture": Canvas(split, image, white_level).with_truth()}
        for image in list(dict.fromkeys(map(int, chosen)))[:_GALLERY]
    ]
