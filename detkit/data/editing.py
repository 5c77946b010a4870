"""`SplitEditor`: adds, changes and removes a split's objects, in a copy."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detkit.data.attributes import MASK_MARKS, AttributeCollector
from detkit.data.split import OBJECT, Split, string_array
from detkit.data.writers.records import attributes_by_row

Rle = dict[str, Any]


def model_labelled(model: str, confidence: float) -> dict[str, Any]:
    """Return the attributes that mark a mask as the work of `model`."""
    return dict(zip(MASK_MARKS, ("model-labelled", model, round(confidence, 3)), strict=True))


class SplitEditor:
    """Collects changes to `split`. An `index` is an object's position in `split.objects`."""

    def __init__(self, split: Split) -> None:
        self._split, self._objects = split, split.objects.copy()
        self._keep = np.ones(len(split.objects), bool)
        self._added: list[tuple[Any, ...]] = []
        self._masks: dict[int, Rle | None] = {}
        self._attributes = attributes_by_row(split)

    def remove(self, index: int) -> None:
        """Remove an object."""
        self._keep[index] = False

    def set_label(self, index: int, label: int) -> None:
        """Change an object's class."""
        self._objects["label"][index] = label

    def set_box(self, index: int, bbox: Sequence[float]) -> None:
        """Change an object's x, y, width and height."""
        self._objects["bbox"][index], self._objects["area"][index] = bbox, np.nan

    def set_mask(self, index: int, mask: Rle | None, marks: Mapping[str, Any] = {}) -> None:
        """Replace or remove an object's mask. `marks` are from `model_labelled`."""
        self._objects["has_mask"][index], self._objects["area"][index] = bool(mask), np.nan
        self._store_mask(int(self._objects["row"][index]), mask, marks)

    def add(
        self,
        image: int,
        label: int,
        bbox: Sequence[float],
        mask: Rle | None = None,
        marks: Mapping[str, Any] = {},
    ) -> int:
        """Add an object, and return its `row`."""
        row = len(self._split.shapes) + len(self._added)
        self._added.append((image, label, bbox, np.nan, False, bool(mask), row))
        self._store_mask(row, mask, marks)
        return row

    def _store_mask(self, row: int, mask: Rle | None, marks: Mapping[str, Any]) -> None:
        others = {k: v for k, v in self._attributes.get(row, {}).items() if k not in MASK_MARKS}
        self._masks[row], self._attributes[row] = mask, others | dict(marks if mask else {})

    def finish(self) -> Split:
        """Return the changed split. Its objects keep their `row`."""
        split, added = self._split, len(self._added)
        objects = np.concatenate([self._objects[self._keep], np.array(self._added, OBJECT)])
        attributes = AttributeCollector()
        for row, values in sorted(self._attributes.items()):
            attributes.add(row, values)
        ids, points = split.annotation_ids, split.keypoints
        if points:
            points = points._replace(points=np.pad(points.points, ((0, added), (0, 0), (0, 0))))
        return dataclasses.replace(
            split,
            objects=objects[objects["image"].argsort(kind="stable")],
            shapes=split.shapes.replaced(self._masks, len(split.shapes) + added),
            keypoints=points,
            attributes=attributes.finish(),
            annotation_ids=None if ids is None else np.append(ids, string_array(["null"] * added)),
        )
