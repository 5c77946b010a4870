"""Vectorised checks of a file's annotations, which repair or drop those that cannot be used."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.data.checks.habits import (
    EDGE_TOLERANCE,
    Habit,
    find_corners,
    find_fractions,
    nearly_all,
)
from detkit.data.checks.loose_keypoints import attach_keypoints
from detkit.data.checks.overlaps import find_repeats
from detkit.data.checks.problems import Problems
from detkit.data.classes import as_text
from detkit.data.masks import MAX_COORDINATE
from detkit.data.split import Split

_MIN_SIDE = 1e-2
_NOMINAL_SIDE = 1000  # of an image that was not found, for checking labels that are fractions


class RawSplit:
    """A split before its repairs: the objects are as the file has them, and in its order."""

    # What a reader may know beyond the split.
    has_habits = True  # its numbers may not mean what COCO says; other formats leave no doubt
    from_label_studio = False
    in_fractions = False  # coordinates are fractions of the image, whose size is read later
    loose_keypoints: int | None = None  # the label of a class that is keypoints and no objects
    unread_keypoints: Sequence[str] = ()  # the classes whose keypoints were not asked for
    listings: np.ndarray | None = None  # [M]: each object's image id, if a file has several

    def __init__(self, split: Split, annotation_ids: Sequence[Any], problems: Problems) -> None:
        self.split, self._ids, self._problems = split, annotation_ids, problems
        self._is_coco = split.format == "coco"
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
    def name_annotation(ids: Sequence[Any], row: int, is_coco: bool = True) -> str:
        """Return how messages refer to an annotation: by its id, its index, or its place."""
        if not is_coco:
            return as_text(ids[row])
        is_named = isinstance(ids[row], int | float | str)
        return f"annotation id {as_text(ids[row])}" if is_named else f"annotation at index {row}"

    def report(self, kind: str, affected: np.ndarray) -> None:
        """Record a problem of `kind` for the objects in the mask `affected` [M] not yet dropped."""
        rows = np.flatnonzero(affected & self._keep)
        names, images = self.split.names, self.split.objects["image"]
        examples = (
            self.name_annotation(self._ids, row, self._is_coco)
            + (f" in {names[image]}" if image >= 0 and self._is_coco else "")
            for row, image in zip(rows.tolist(), images[rows], strict=True)
        )
        self._problems.add(self.split.file, kind, examples, len(rows))

    def _drop(self, kind: str, affected: np.ndarray) -> None:
        self.report(kind, affected)
        self._keep &= ~affected

    @property
    def is_polygon(self) -> np.ndarray:
        """A mask [M] of the objects that have a polygon."""
        return np.isfinite(self._extents[:, 0]) & (self.split.shapes.rle_sizes[:, 0] == 0)

    def count_misfits(self, sizes: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """Count each image's objects, of the mask `among` [M], that do not fit `sizes` [N, 2]."""
        objects, rle_sizes = self.split.objects, self.split.shapes.rle_sizes
        boxes, own = objects["bbox"], sizes[objects["image"]]
        with np.errstate(all="ignore"):
            is_xyxy = find_corners(boxes, self._has_box(), self._limits(), self._extents).rows
            end = boxes[:, 2:] + np.where(is_xyxy[:, None], 0, boxes[:, :2])
            end = np.where(self.is_polygon[:, None], self._extents[:, 2:], end)
            misfits = (end[:, ::-1] > 1.02 * own + 1).any(1)
        misfits = np.where(rle_sizes[:, 0] > 0, (rle_sizes != own).any(1), misfits) & self._keep
        misfits = misfits if among is None else misfits & among
        return np.bincount(objects["image"][misfits], minlength=len(sizes))

    def stretch_polygons(self, images: np.ndarray, factors: np.ndarray) -> None:
        """Scale the polygons of the mask `images` [N], with their boxes, by y and x [N, 2]."""
        objects = self.split.objects
        rows, by_row = self.is_polygon & images[objects["image"]], factors[objects["image"], ::-1]
        self.report("polygons_stretched", rows)
        self._scale_polygons(rows, by_row)
        objects["bbox"][rows] *= np.tile(by_row[rows], 2)

    def _scale_polygons(self, rows: np.ndarray, factors: np.ndarray) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.split.shapes.scale(row, factors[row])
        self._extents[rows] *= np.tile(factors[rows], 2)

    def _limits(self) -> np.ndarray:
        """Return the width and height [M, 2] of each object's image; infinite if unknown."""
        sizes = self.split.sizes[self.split.objects["image"]]
        return np.where(sizes > 0, sizes, np.inf)[:, ::-1]

    def _has_box(self) -> np.ndarray:
        boxes = self.split.objects["bbox"]
        return self._keep & np.isfinite(boxes).all(1) & boxes.any(1)

    def finish(self) -> Split:
        """Run all checks, and return the repaired split with its objects sorted by image."""
        objects = self.split.objects
        sizes, limits = self.split.sizes[objects["image"]], self._limits()
        with np.errstate(all="ignore"):
            if self.in_fractions:
                self._scale_to_pixels(np.where(np.isfinite(limits), limits, _NOMINAL_SIDE))
            self._check_masks(sizes)
            if self.has_habits:
                self._check_box_format(limits)
            if self.split.keypoints and self.split.keypoints.names:
                self._check_keypoints(self.split.keypoints.points, limits)
            self._check_boxes(limits)
            if self.loose_keypoints is not None:
                label = self.loose_keypoints
                self.split = attach_keypoints(self.split, label, self._keep, self.report)
            if self.split.keypoints and self.split.keypoints.names:
                self._check_keypoints_in_boxes(self.split.keypoints.points)
        self._check_crowds()
        self._check_merged_images()
        objects["area"][~((objects["area"] > 0) & np.isfinite(objects["area"]))] = np.nan
        if self._is_coco:
            self._check_ids()
            self.report("area_missing", np.isnan(objects["area"]))
        if objects["has_mask"][self._keep].any():
            self.report("mask_missing", ~objects["has_mask"] & ~objects["crowd"])
        self._check_duplicates()
        kept = objects[self._keep]
        return dataclasses.replace(self.split, objects=kept[kept["image"].argsort(kind="stable")])

    def _scale_to_pixels(self, factors: np.ndarray) -> None:
        self.split.objects["bbox"] *= np.tile(factors, 2)
        self.split.shapes.scale_all(factors)
        self._extents = self.split.shapes.extents()
        if self.split.keypoints:
            self.split.keypoints.points[..., :2] *= factors[:, None]

    def _check_masks(self, sizes: np.ndarray) -> None:
        rle_sizes = self.split.shapes.rle_sizes
        size_mismatch = (rle_sizes[:, 0] > 0) & (rle_sizes != sizes).any(1)
        self.report("mask_invalid", size_mismatch | np.isinf(self._extents[:, 0]))
        has_area = (self._extents[:, 2:] > self._extents[:, :2]).all(1)
        self.split.objects["has_mask"] = has_area & ~size_mismatch

    def _check_box_format(self, limits: np.ndarray) -> None:
        """Convert a file's normalised or XYXY boxes to XYWH in pixels, and its polygons too."""
        objects = self.split.objects
        boxes, given = objects["bbox"], self._has_box()
        fractions = find_fractions(boxes, given, limits)
        self.report("boxes_as_fractions", fractions.rows)
        boxes[fractions.rows] *= np.tile(limits[fractions.rows], 2)
        outlines = find_fractions(self._extents, self._keep & self.is_polygon, limits)
        self.report("polygons_as_fractions", outlines.rows & ~fractions.rows)
        self._scale_polygons(outlines.rows, limits)
        objects["area"][(fractions.rows | outlines.rows) & (objects["area"] <= 1)] = np.nan

        extents = np.where(objects["has_mask"][:, None], self._extents, np.nan)
        corners = find_corners(boxes, given, limits, extents)
        self.report("boxes_as_corners", corners.rows)
        boxes[corners.rows, 2:] -= boxes[corners.rows, :2]
        self.report("format_outlier", fractions.outliers | outlines.outliers | corners.outliers)

    def _check_keypoints(self, points: np.ndarray, limits: np.ndarray) -> None:
        objects, xy = self.split.objects, points[..., :2]
        boxes, has_points = objects["bbox"], (points[..., 2] > 0).any(1) & self._keep
        voters = has_points & self.has_habits
        fractions = find_fractions(xy.reshape(len(xy), 2 * xy.shape[1]), voters, limits)
        self.report("keypoints_as_fractions", fractions.rows)
        self.report("format_outlier", fractions.outliers)
        xy[fractions.rows] *= limits[fractions.rows, None]
        has_box = np.isfinite(boxes).all(1) & (np.abs(boxes[:, 2:]) >= _MIN_SIDE).all(1)
        derived = has_points & ~has_box & ~objects["has_mask"]
        self.report("box_from_keypoints", derived & ~self._is_loose())
        low, high = _point_extents(points[derived])
        boxes[derived] = np.hstack([low, high - low + 1])

    def _check_keypoints_in_boxes(self, points: np.ndarray) -> None:
        boxes, (low, high) = self.split.objects["bbox"], _point_extents(points)
        # A wrist just past its box is common in COCO, and is not reported.
        centre, radius = boxes[:, :2] + boxes[:, 2:] / 2, 0.6 * boxes[:, 2:] + EDGE_TOLERANCE
        self.report(
            "keypoints_outside", ((low < centre - radius) | (high > centre + radius)).any(1)
        )

    def _is_loose(self) -> np.ndarray:
        return self.split.objects["label"] == self.loose_keypoints

    def _check_boxes(self, limits: np.ndarray) -> None:
        objects = self.split.objects
        boxes, masked, extents = objects["bbox"], objects["has_mask"], self._extents
        start, size = boxes[:, :2], boxes[:, 2:]
        self.report("box_inverted", np.minimum(size[:, 0], size[:, 1]) < 0)
        start += np.minimum(size, 0)
        size[:] = np.abs(size)

        usable = (np.abs(boxes) <= MAX_COORDINATE).all(1) & (size >= _MIN_SIDE).all(1)
        derived = ~usable & masked
        self.report("box_from_mask", derived & (self._is_coco | ~np.isnan(boxes[:, 0])))
        start[derived], size[derived] = (
            extents[derived, :2],
            extents[derived, 2:] - extents[derived, :2],
        )
        self._drop("box_unusable", ~usable & ~masked & ~self._is_loose())

        end = start + size
        visible = np.minimum(end, limits) - np.maximum(start, 0)
        self._drop("box_outside", (visible < _MIN_SIDE).any(1) & ~self._is_loose())
        self.report(
            "box_past_edge", ((start < -EDGE_TOLERANCE) | (end > limits + EDGE_TOLERANCE)).any(1)
        )
        gap = np.abs(np.hstack([start, end]) - extents)
        self.report("box_mask_mismatch", masked & (gap > np.tile(size, 2) / 2 + 2).any(1))

    def _check_crowds(self) -> None:
        """Clear `iscrowd` where a tool set it on every object, or on every RLE mask.

        Some tools do the latter because COCO stores its crowds as RLE.
        """
        objects = self.split.objects
        crowd, is_rle = objects["crowd"], self.split.shapes.rle_sizes[:, 0] > 0
        count, total = (crowd & self._keep).sum(), self._keep.sum()
        # True crowds are rare: one annotation in a hundred in COCO.
        by_format = nearly_all((crowd == is_rle)[self._keep].sum(), total) and count > total / 2
        if self.has_habits and nearly_all(count, total):
            habit = Habit(crowd.copy(), ~crowd)
        elif self.has_habits and by_format and count >= 20:
            habit = Habit(crowd & is_rle, crowd != is_rle)
        else:
            habit = Habit(*np.zeros((2, len(crowd)), bool))
        self.report("all_crowds", habit.rows)
        self.report("crowd_outlier", habit.outliers)
        crowd[habit.rows] = False
        if (crowd & self._keep).sum() >= max(5, total / 5):
            self.report("many_crowds", crowd)

    def _check_merged_images(self) -> None:
        if self.listings is None:
            return
        objects, repeated = self.split.objects[self._keep], np.zeros_like(self._keep)
        groups = np.column_stack([objects["image"], objects["label"], objects["crowd"]])
        repeated[self._keep] = find_repeats(objects["bbox"], groups, self.listings[self._keep])
        self._drop("object_merged", repeated)

    def _check_ids(self) -> None:
        ids = [id if isinstance(id, int | float | str) else 0 for id in self._ids]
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


def _point_extents(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest x and y [M, 2] of the labelled `points` [M, K, 3]."""
    xy, labelled = points[..., :2], points[..., 2:] > 0
    return xy.min(1, where=labelled, initial=np.inf), xy.max(1, where=labelled, initial=-np.inf)
