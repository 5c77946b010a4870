"""The files that hold all of a job's images, each written from the journal in constant memory."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from detkit.inference.active_learning import Lesson, rank_lessons
from detkit.inference.records import column
from detkit.inference.writers.journal import Snapshot
from detkit.structures import Category


def coco_lists(journal: Snapshot, part: str | None = None) -> dict[str, Iterator[dict[str, Any]]]:
    """Return COCO's `images` and `annotations`, numbered from 1: of each entry, or its `part`."""

    def numbered() -> Iterator[tuple[int, Any]]:
        return enumerate((own[part] if part else own for _, own in journal.entries()), 1)

    ids = itertools.count(1)
    return {
        "images": ({"id": id, **entry["image"]} for id, entry in numbered()),
        "annotations": (
            {"id": next(ids), **own, "image_id": id}
            for id, entry in numbered()
            for own in entry["annotations"]
        ),
    }


def object_rows(journal: Snapshot) -> Iterator[list[Any]]:
    """Yield the header and the rows of `predictions.csv`. Images may differ in their bands."""
    header = max((entry["columns"] for _, entry in journal.entries()), key=len)
    yield header
    for _, entry in journal.entries():
        yield from (row + [None] * (len(header) - len(row)) for row in entry["rows"])


def count_rows(journal: Snapshot, classes: Sequence[Category]) -> Iterator[list[Any]]:
    """Yield the header and the rows of `counts.csv`: for each image, in all and by class."""
    uses = collections.Counter(name for _, name in classes)
    names = [f"{name}_{n}" if uses[name] > 1 else name for n, (_, name) in enumerate(classes)]
    by_class = [f"{figure}_{name}" for figure in ("count", "area") for name in names]
    yield ["image", "frame", "seconds", "count", "area", "unit", *by_class, "label_next"]
    # A journal that an earlier release began has entries without a lesson.
    lessons = enumerate(entry.get("lesson") for _, entry in journal.entries())
    ranks = rank_lessons((number, Lesson(*own)) for number, own in lessons if own)
    for number, (_, entry) in enumerate(journal.entries()):
        counts, areas = [0] * len(classes), [0.0] * len(classes)
        at = column(entry["columns"], "physical_area")
        for label, row in zip(entry["labels"], entry["rows"], strict=True):
            counts[label] += 1
            areas[label] += row[at] or 0
        total, *areas = (float(f"{area:.10g}") for area in (sum(areas), *areas))
        where = entry["image"]["file_name"], entry["image"].get("frame"), entry["seconds"]
        yield [*where, sum(counts), total, entry["unit"], *counts, *areas, ranks.get(number)]
