"""Vectorised checks of a file's annotations, which repair or drop those that cannot be used."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.data.checks.problems import Problems
from detkit.data.classes import as_text
from detkit.data.masks import MAX_COORDINATE
from detkit.data.split import Split

_EDGE_TOLERANCE = 1.0  # pixels by which tools round a box past the edge
_MIN_SIDE = 1e-2


class RawSplit:
    """A split before its repairs: the objects are as the file has them, and in its order."""

    def __init__(self, split: Split, annotation_ids: Sequence[Any], problems: Problems) -> None:
        self.split, self._ids, self._problems = split, annotation_ids, problems
        self._extents = split.shapes.extents()
        objects = split.objects
        self._keep = np.ones(len(objects), bool)
        self._drop("image_unknown", objects["image"] < 0)
        self._drop("category_unknown", objects["label"] < 0)
        # An RLE mask stores its image's size, which fills in a missing one.
        sizes = split.shapes.rle_sizes
        gives_size = self._keep & (sizes[:, 0] > 0) & (split.sizes[objects["image"], 0] == 0)
        split.sizes[objects["image"][gives_size]] = sizes[gives_size]

    @staticmethod
    def name_annotation(ids: Sequence[Any], row: int) -> str:
        """Return how messages refer to an annotation: by its id, or else by its index."""
        is_named = isinstance(ids[row], int | float | str)
        return f"annotation id {as_text(ids[row])}" if is_named else f"annotation at index {row}"

    def report(self, kind: str, affected: np.ndarray) -> None:
        """Record a problem of `kind` for the objects in the mask `affected` [M] not yet dropped."""
        rows = np.flatnonzero(affected & self._keep)
        names, images = self.split.names, self.split.objects["image"]
        examples = (
            self.name_annotation(self._ids, row) + (f" in {names[image]}" if image >= 0 else "")
            for row, image in zip(rows.tolist(), images[rows], strict=True)
        )
        self._problems.add(self.split.file, kind, examples, len(rows))

    def _drop(self, kind: str, affected: np.ndarray) -> None:
        self.report(kind, affected)
        self._keep &= ~affected

    def label_extents(self) -> np.ndarray:
        """Return the largest y and x of each image's labels, as [N, 2].

        An RLE mask spans its whole image, so an image that has one gets NaN.
        """
        objects = self.split.objects[self._keep]
        boxes = np.nan_to_num(objects["bbox"], nan=0, posinf=0, neginf=0)
        reach = np.zeros((len(self.split), 2))
        np.maximum.at(reach, objects["image"], (boxes[:, :2] + boxes[:, 2:])[:, ::-1])
        reach[objects["image"][self.split.shapes.rle_sizes[self._keep, 0] > 0]] = np.nan
        return reach

    def finish(self) -> Split:
        """Run all checks, and return the repaired split with its objects sorted by image."""
        objects = self.split.objects
        sizes = self.split.sizes[objects["image"]]
        limits = np.where(sizes > 0, sizes, np.inf)[:, ::-1]  # [M, 2]: width and height
        with np.errstate(all="ignore"):
            self._check_masks(sizes)
            self._check_box_format(limits)
            if self.split.keypoints and self.split.keypoints.names:
                self._check_keypoints(self.split.keypoints.points, limits)
            self._check_boxes(limits)
        self._check_crowds()
        self._check_ids()
        objects["area"][~((objects["area"] > 0) & np.isfinite(objects["area"]))] = np.nan
        self.report("area_missing", np.isnan(objects["area"]))
        if objects["has_mask"][self._keep].any():
            self.report("mask_missing", ~objects["has_mask"] & ~objects["crowd"])
        self._check_duplicates()
        kept = objects[self._keep]
        return dataclasses.replace(self.split, objects=kept[kept["image"].argsort(kind="stable")])

    def _check_masks(self, sizes: np.ndarray) -> None:
        rle_sizes = self.split.shapes.rle_sizes
        size_mismatch = (rle_sizes[:, 0] > 0) & (rle_sizes != sizes).any(1)
        self.report("mask_invalid", size_mismatch | np.isinf(self._extents[:, 0]))
        has_area = (self._extents[:, 2:] > self._extents[:, :2]).all(1)
        self.split.objects["has_mask"] = has_area & ~size_mismatch

    def _check_box_format(self, limits: np.ndarray) -> None:
        """Convert a file whose boxes are all normalised or XYXY to XYWH in pixels."""
        objects = self.split.objects
        boxes, masked = objects["bbox"], objects["has_mask"]
        given = self._keep & np.isfinite(boxes).all(1) & boxes.any(1)
        start, rest, edge = boxes[given, :2], boxes[given, 2:], limits[given]
        if not given.any() or not np.isfinite(edge).all():
            return
        if boxes[given].max() <= 1 and (rest < 1).any() and edge.min() > 8:
            self.report("boxes_as_fractions", given)
            boxes[given] *= np.tile(edge, 2)
            for row in np.flatnonzero(given & masked & (self._extents.max(1) <= 1)).tolist():
                self.split.shapes.scale(row, limits[row])
                self._extents[row] *= np.tile(limits[row], 2)
            objects["area"][given & (objects["area"] <= 1)] = np.nan
        elif ((rest >= start) & (rest <= edge + _EDGE_TOLERANCE)).all(1).mean() >= 0.95:
            # Boxes at the top left pass that test in either format, so it takes more evidence.
            far_outside = (start + rest > 1.1 * edge).any(1)
            as_corners = np.abs(boxes - self._extents)[given & masked].max(1) <= 2
            as_sizes = np.abs(start + rest - self._extents[given, 2:])[masked[given]].max(1) <= 2
            overflows = far_outside.sum() >= max(3, len(start) / 5)
            if as_corners.sum() > 2 * as_sizes.sum() if len(as_sizes) else overflows:
                self.report("boxes_as_corners", given)
                boxes[given, 2:] = rest - start

    def _check_keypoints(self, points: np.ndarray, limits: np.ndarray) -> None:
        objects, xy, labelled = self.split.objects, points[..., :2], points[..., 2:] > 0
        boxes, has_points = objects["bbox"], labelled.any((1, 2)) & self._keep
        if has_points.any() and xy[has_points].max() <= 1 and limits[has_points].min() > 8:
            is_known = has_points & np.isfinite(limits).all(1)
            self.report("keypoints_as_fractions", is_known)
            xy[is_known] *= limits[is_known, None]
        low = xy.min(1, where=labelled, initial=np.inf)
        high = xy.max(1, where=labelled, initial=-np.inf)
        has_box = np.isfinite(boxes).all(1) & (np.abs(boxes[:, 2:]) >= _MIN_SIDE).all(1)
        derived = has_points & ~has_box & ~objects["has_mask"]
        self.report("box_from_keypoints", derived)
        boxes[derived] = np.hstack([low, high - low + 1])[derived]
        # A wrist just past its box is common in COCO, and is not reported.
        centre, radius = (
            boxes[:, :2] + boxes[:, 2:] / 2,
            0.6 * np.abs(boxes[:, 2:]) + _EDGE_TOLERANCE,
        )
        self.report(
            "keypoints_outside", ((low < centre - radius) | (high > centre + radius)).any(1)
        )

    def _check_boxes(self, limits: np.ndarray) -> None:
        objects = self.split.objects
        boxes, masked, extents = objects["bbox"], objects["has_mask"], self._extents
        start, size = boxes[:, :2], boxes[:, 2:]
        self.report("box_inverted", np.minimum(size[:, 0], size[:, 1]) < 0)
        start += np.minimum(size, 0)
        size[:] = np.abs(size)

        usable = (np.abs(boxes) <= MAX_COORDINATE).all(1) & (size >= _MIN_SIDE).all(1)
        derived = ~usable & masked
        self.report("box_from_mask", derived)
        start[derived], size[derived] = (
            extents[derived, :2],
            extents[derived, 2:] - extents[derived, :2],
        )
        self._drop("box_unusable", ~usable & ~masked)

        end = start + size
        visible = np.minimum(end, limits) - np.maximum(start, 0)
        self._drop("box_outside", (visible < _MIN_SIDE).any(1))
        self.report(
            "box_past_edge", ((start < -_EDGE_TOLERANCE) | (end > limits + _EDGE_TOLERANCE)).any(1)
        )
        gap = np.abs(np.hstack([start, end]) - extents)
        self.report("box_mask_mismatch", masked & (gap > np.tile(size, 2) / 2 + 2).any(1))

    def _check_crowds(self) -> None:
        """Clear `iscrowd` where a tool set it on every object, or on every RLE mask.

        Some tools do the latter because COCO stores its crowds as RLE.
        """
        objects = self.split.objects
        crowd, is_rle = objects["crowd"], self.split.shapes.rle_sizes[:, 0] > 0
        count = (crowd & self._keep).sum()
        # True crowds are rare: one annotation in a hundred in COCO.
        flagged_by_format = (crowd == is_rle)[self._keep].all() and count > self._keep.sum() / 2
        if count == self._keep.sum() or (flagged_by_format and count >= 20):
            self.report("all_crowds", crowd)
            crowd[:] = False
        elif count >= max(5, self._keep.sum() / 5):
            self.report("many_crowds", crowd)

    def _check_ids(self) -> None:
        ids = [id if isinstance(id, int | str) else 0 for id in self._ids]
        if len(distinct := set(ids)) < len(ids) or 0 in distinct:
            first = {id: row for row, id in reversed(list(enumerate(ids)))}
            affected = [id == 0 or first[id] != row for row, id in enumerate(ids)]
            self.report("ids_renumbered", np.array(affected))

    def _check_duplicates(self) -> None:
        objects = self.split.objects
        columns = np.column_stack([objects["bbox"], objects["image"], objects["label"]])
        columns[~self._keep] = np.nan
        # Sorting by one hash of the six columns groups equal rows far faster than a lexsort.
        order = (columns * np.sqrt([2, 3, 5, 7, 11, 13])).sum(1).argsort(kind="stable")
        repeated = np.zeros(len(objects), bool)
        repeated[order[1:]] = (columns[order[1:]] == columns[order[:-1]]).all(1)
        self.report("object_repeated", repeated)
