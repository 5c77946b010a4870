"""Reads a COCO results file from any framework, and renumbers its ids as `Split.to_coco` does."""

import heapq
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.checks.habits import find_fractions
from detkit.data.checks.overlaps import find_repeats
from detkit.data.checks.problems import Problems
from detkit.data.classes import as_text, match_classes, normalize_name
from detkit.data.formats import result_habits as habits
from detkit.data.formats.image_index import path_parts
from detkit.data.formats.json_file import MAX_FILE_BYTES, as_id, as_number, gc_paused, read_json
from detkit.data.formats.result_images import (
    UNLISTED,
    images_by_id,
    images_by_name,
    images_by_stem,
)
from detkit.data.masks import MAX_COORDINATE, SegmentationsBuilder, check_rle, encode
from detkit.data.split import Split
from detkit.errors import InputError, abridge
from detkit.structures import Category
from detkit.utils.files import read_bytes

Entry = dict[str, Any]
Column = list[int | None]  # each result's image; None if its id is unknown


def mentions_keypoints(path: Path) -> bool:
    """Return whether a results file holds keypoints, without parsing it.

    That decides which annotation file the results are scored against.
    """
    return (
        re.search(rb'"keypoints"\s*:\s*\[\s*[^\s\]"]', read_bytes(path, MAX_FILE_BYTES)) is not None
    )


def read_results(path: Path, split: Split) -> list[Entry]:
    """Read and validate a results file, and return its entries in the ids of `split.to_coco()`.

    The file is a list of results, or a whole COCO data set with scores, such as `predict` writes.
    """
    reader = _ResultsReader(path, split)
    with gc_paused():
        results = reader.read(read_json(path))
    reader.problems.announce()
    return results


class _ResultsReader:
    """Reads one results file, and counts what it converts or leaves out."""

    def __init__(self, path: Path, split: Split) -> None:
        self._path, self._split, self.problems = path, split, Problems()
        self._labels: dict[Any, int] = {c.id: label for label, c in enumerate(split.classes)}

    def _report(self, kind: str, rows: Any) -> None:
        self.problems.add(self._path, kind, (f"result {row}" for row in rows), len(rows))

    def read(self, content: Any) -> list[Entry]:
        is_data_set = isinstance(content, dict) and isinstance(content.get("annotations"), list)
        entries = content["annotations"] if is_data_set else content
        if not isinstance(entries, list):
            raise InputError(
                f"{self._path} is not a COCO results file, which is a list of objects with "
                "'image_id', 'category_id', 'score', and 'bbox' or 'segmentation'."
            )
        for row, entry in enumerate(entries):
            if not isinstance(entry, dict):
                raise self._refusal(row, "it is not an object")
        ids = [as_id(entry.get("image_id")) for entry in entries]
        if is_data_set and (by_id := self._match_data_set(content)):
            columns = {"": [by_id.get(id) for id in ids]}
        else:
            columns = self._image_columns(entries, ids)
        images, box_format = self._choose_reading(entries, columns)

        results = {}
        for row, (entry, image) in enumerate(zip(entries, images, strict=True)):
            try:
                if result := self._read_result(row, entry, image):
                    results[row] = result
            except ValueError as error:
                raise self._refusal(row, error) from None
        self._report("results_unlisted", [r for r in range(len(entries)) if r not in results])
        if any("segmentation" in result for result in results.values()):
            self._report(
                "results_maskless", [r for r in results if "segmentation" not in results[r]]
            )
        self._convert_boxes({r: results[r] for r in results if _has_box(entries[r])}, box_format)
        self._convert_points({r: results[r] for r in results if "keypoints" in results[r]})
        return self._without_repeats(results, ids)

    def _refusal(self, row: int, cause: object) -> InputError:
        return InputError(f"{self._path}: result {row} cannot be scored: {cause}.")

    def _match_data_set(self, content: Entry) -> dict[Any, int]:
        """Match a data set's classes by name, and return the image of each of its ids.

        Such a file has ids of its own. Without a list of images, the result is empty.
        """
        images = {}
        try:
            if "images" in content:
                names = {as_id(e["id"]): as_text(e["file_name"]) for e in content["images"]}
                known = self._match_names(list(names.values()))
                images = {id: known[name] for id, name in names.items()}
                self._require_one("images", images)
            if "categories" in content:
                listed = content["categories"]
                classes = [Category(None, as_text(entry["name"])) for entry in listed]
                matches = match_classes(classes, self._split.classes)
                self._labels = {
                    as_id(c["id"]): matches.get(n, UNLISTED) for n, c in enumerate(listed)
                }
                self._require_one("classes", self._labels)
                self._order_points(content)
        except (KeyError, TypeError):
            raise InputError(
                f"{self._path}: each image and category needs an id and a name."
            ) from None
        return images

    def _require_one(self, kind: str, matches: dict[Any, int]) -> None:
        if max(matches.values(), default=UNLISTED) < 0:
            raise InputError(f"None of the {kind} of {self._path} is in {self._split.file}.")

    def _match_names(self, names: list[str]) -> dict[str, int]:
        known, ambiguous = images_by_name(self._split, names)
        if ambiguous:
            raise InputError(
                f"{self._path}: {abridge(ambiguous)} cannot be told apart by the names in "
                f"{self._split.file}. Predict on that split's images alone."
            )
        return known

    def _order_points(self, content: Entry) -> None:
        """Reorder each result's keypoints in place to the split's order, if the file names them."""
        own = self._split.keypoints.names if self._split.keypoints else []
        spelling = {normalize_name(name): name for name in own}
        listed = {
            as_id(category["id"]): [
                name if name in own else spelling.get(normalize_name(str(name)))
                for name in category.get("keypoints") or []
            ]
            for category in content["categories"]
        }
        unread = []
        for row, entry in enumerate(content["annotations"]):
            points, names = entry.get("keypoints"), listed.get(as_id(entry.get("category_id")), [])
            if isinstance(points, list) and len(points) == 3 * len(names) and any(names):
                by_name = {name: points[3 * n : 3 * n + 3] for n, name in enumerate(names)}
                entry["keypoints"] = [v for name in own for v in by_name.get(name, (0, 0, 0))]
                unread += [row] * (None in by_name)
        self._report("results_unread", unread)

    def _image_columns(self, entries: list[Entry], ids: list[Any]) -> dict[str, Column]:
        """Return the ways to read a list's images, by problem kind, with the likeliest first."""
        by_id = images_by_id(self._split)
        if column := self._by_file_name(entries, ids, by_id):
            return {"": column}
        columns: dict[str, Column] = {"": [by_id.get(id) for id in ids]}
        by_stem, distinct = images_by_stem(self._split), set(ids)
        as_stems, as_ids = len(distinct & by_stem.keys()), len(distinct & by_id.keys())
        if 2 * as_stems >= len(distinct) and any(by_stem.get(i) != by_id.get(i) for i in distinct):
            stems: dict[str, Column] = {"results_by_stem": [by_stem.get(i, UNLISTED) for i in ids]}
            return stems | columns if as_stems > as_ids else columns | stems
        return columns

    def _by_file_name(self, entries: list[Entry], ids: list[Any], by_id: dict[Any, int]) -> Column:
        """Return the results' images, if they give a `file_name` as Ultralytics does; else []."""
        names = [name if type(name := e.get("file_name")) is str else "" for e in entries]
        pairs = {(id, name) for id, name in zip(ids, names, strict=True) if name}
        images = {
            (id, name): by_id[id]
            for id, name in pairs
            if id in by_id and path_parts(name)[-1] == path_parts(self._split.names[by_id[id]])[-1]
        }
        others = sorted(pairs - images.keys(), key=lambda pair: pair[1])
        known = self._match_names([name for _, name in others])
        images |= {(id, name): known[name] for id, name in others}
        found = sum(image >= 0 for image in images.values())
        if not found or 2 * found < min(len(images), len(self._split)):
            return []
        learnt = by_id | {id: image for (id, _), image in images.items()}
        column = [images.get((id, n), learnt.get(id)) for id, n in zip(ids, names, strict=True)]
        moved = [r for r, id in enumerate(ids) if column[r] not in (UNLISTED, by_id.get(id))]
        self._report("results_by_name", moved)
        return column

    def _choose_reading(
        self, entries: list[Entry], columns: dict[str, Column]
    ) -> tuple[Column, str]:
        """Return the results' images and box format, and settle what their category ids mean."""
        split, kinds = self._split, list(columns)
        scores = [as_number(entry.get("score")) for entry in entries]
        listed = (r for r, image in enumerate(columns[kinds[0]]) if image != UNLISTED)
        count = min(habits.SAMPLE_SIZE, len(split.objects))
        best = heapq.nlargest(count, listed, key=scores.__getitem__)
        boxes = {row: box for row in best if (box := _box_as_written(entries[row]))}
        sampled = [
            np.array([UNLISTED if column[r] is None else column[r] for r in boxes], np.int64)
            for column in columns.values()
        ]
        reading = habits.choose_reading(split, np.reshape(list(boxes.values()), (-1, 4)), sampled)
        if kind := kinds[reading.images]:
            self._report(kind, range(len(entries)))
        if 10 * (reading.met >= 0).sum() < len(boxes):
            self._report("results_far_off", list(boxes))

        ids = [as_id(entries[row].get("category_id")) for row in boxes]
        first = habits.find_first_index(ids, [self._labels.get(id) for id in ids], reading.met)
        if first is not None:
            # A model may confuse its classes, so only an id that cannot be one is proof.
            used = {as_id(entry.get("category_id")) for entry in entries}
            positions = {label + first: label for label in range(len(split.classes))}
            if (used - self._labels.keys()) & positions.keys():
                self._labels = positions
                self._report("results_by_index", range(len(entries)))
            else:
                self._report("results_shifted", range(len(entries)))
        return columns[kind], reading.box_format

    def _read_result(self, row: int, entry: Entry, image: int | None) -> Entry | None:
        """Return one validated result, or None if its image or class is outside the split."""
        split = self._split
        if image is None:
            raise ValueError(f"image_id {entry.get('image_id')!r} is not in {split.file}")
        if (label := self._labels.get(as_id(entry.get("category_id")))) is None:
            label = self._label_without_id(row, entry)
        if not math.isfinite(score := as_number(entry.get("score"))):
            raise ValueError("it has no 'score'")
        if image < 0 or label < 0:
            return None

        result: Entry = {"image_id": image + 1, "category_id": label + 1, "score": score}
        if mask := entry.get("segmentation"):
            if isinstance(mask, dict) and not split.sizes[image, 0]:
                split.sizes[image] = check_rle(mask)[:2]
            if rle := _as_rle(mask, *split.frame_of(image), lambda kind: self._report(kind, [row])):
                result["segmentation"] = rle
        if points := entry.get("keypoints"):
            if split.keypoints and split.keypoints.names:
                result["keypoints"] = _as_points(points, len(split.keypoints.names))
            else:
                self._report("results_unread", [row])
        if _has_box(entry):
            result["bbox"] = list(map(as_number, entry["bbox"]))
        elif "segmentation" in result:
            result["bbox"] = coco_mask.toBbox(result["segmentation"]).tolist()
        elif "keypoints" in result:
            xy = np.reshape(result["keypoints"], (-1, 3))[:, :2]
            result["bbox"] = [*xy.min(0).tolist(), *np.ptp(xy, axis=0).tolist()]
        else:
            raise ValueError("it has neither a 'bbox' of four numbers nor a 'segmentation'")
        for value in result["bbox"]:
            if not abs(value) <= MAX_COORDINATE:
                raise ValueError(f"its bbox is {entry.get('bbox')}")
        return result

    def _label_without_id(self, row: int, entry: Entry) -> int:
        """Return the label of a result that gives its class by name, or that needs to give none."""
        given, classes = entry.get("category_id"), self._split.classes
        if "category_id" not in entry and len(self._labels) == 1:
            self._report("category_missing", [row])
            return next(iter(self._labels.values()))
        if isinstance(given, str) and (found := match_classes([Category(None, given)], classes)):
            return self._labels.setdefault(as_id(given), found[0])
        raise ValueError(
            f"category_id {given!r} is not in {self._split.file}, whose ids are "
            f"{abridge(self._labels, 10)}"
        )

    def _fraction_scales(
        self, results: dict[int, Entry], values: np.ndarray, kind: str
    ) -> np.ndarray:
        """Return the factors [R, 2] that bring the coordinates `values` [R, C] to pixels."""
        rows = np.array(list(results), np.int64)
        images = np.array([result["image_id"] - 1 for result in results.values()], np.int64)
        limits = habits.image_limits(self._split, images)
        fractions = find_fractions(values, np.ones(len(rows), bool), limits)
        self._report(kind, rows[fractions.rows])
        self._report("format_outlier", rows[fractions.outliers])
        return np.where(fractions.rows[:, None], limits, 1)

    def _convert_boxes(self, results: dict[int, Entry], box_format: str) -> None:
        """Bring the boxes of `results` to XYWH in pixels, in place."""
        rows = np.array(list(results), np.int64)
        written = np.reshape([result["bbox"] for result in results.values()], (-1, 4))
        scales = self._fraction_scales(results, written, "boxes_as_fractions")
        boxes = habits.to_xywh(written, box_format, scales)
        if box_format:
            fits = habits.are_ordered(written) | (box_format == "boxes_as_centres")
            self._report(box_format, rows[fits])
            self._report("format_outlier", rows[~fits])
        self._report("results_inverted", rows[(boxes[:, 2:] < 0).any(1)])
        for at in np.flatnonzero((boxes != written).any(1)).tolist():
            results[rows[at]]["bbox"] = boxes[at].tolist()

    def _convert_points(self, results: dict[int, Entry]) -> None:
        """Bring the keypoints of `results` to pixels, in place."""
        if not results:
            return
        points = np.reshape([r["keypoints"] for r in results.values()], (len(results), -1, 3))
        xy = points[..., :2].reshape(len(results), -1)
        points[..., :2] *= self._fraction_scales(results, xy, "keypoints_as_fractions")[:, None]
        for result, own in zip(results.values(), points, strict=True):
            result["keypoints"] = own.ravel().tolist()

    def _without_repeats(self, results: dict[int, Entry], ids: list[Any]) -> list[Entry]:
        """Drop what a model found again under another id of the same image."""
        kept = list(results.values())
        listings = {(results[row]["image_id"], ids[row]) for row in results}
        if len(listings) == len({image for image, _ in listings}):
            return kept
        numbers = {id: number for number, (_, id) in enumerate(listings)}
        repeated = find_repeats(
            np.array([result["bbox"] for result in kept]),
            np.array([(result["image_id"], result["category_id"]) for result in kept]),
            np.array([numbers[ids[row]] for row in results]),
        )
        self._report("object_merged", np.array(list(results))[repeated])
        return [result for result, again in zip(kept, repeated, strict=True) if not again]


def _has_box(entry: Entry) -> bool:
    return isinstance(box := entry.get("bbox"), list) and len(box) == 4


def _box_as_written(entry: Entry) -> list[float] | None:
    """Return a result's four numbers, or else the box of its RLE. None if it has no valid one."""
    if _has_box(entry):
        box = [as_number(value) for value in entry["bbox"]]
        return box if all(abs(value) <= MAX_COORDINATE for value in box) else None
    try:
        *size, counts = check_rle(entry.get("segmentation"))
    except ValueError:
        return None
    return coco_mask.toBbox({"size": size, "counts": counts}).tolist()


def _as_points(given: Any, count: int) -> list[float]:
    values = [as_number(value) for value in given] if isinstance(given, list) else []
    if len(values) != 3 * count or not all(abs(value) <= MAX_COORDINATE for value in values):
        raise ValueError(f"its 'keypoints' are not three numbers for each of {count} points")
    return values


def _as_rle(
    segmentation: Any, height: int, width: int, report: Callable[[str], None]
) -> Entry | None:
    if isinstance(segmentation, list):
        builder = SegmentationsBuilder()
        builder.add(segmentation, report)
        shapes = builder.finish()
        if not math.isfinite(left := shapes.extents()[0, 0]):
            if math.isinf(left):
                report("mask_invalid")
            return None
        rle = encode(shapes.segmentation(0, height, width), height, width)
        return {"size": [height, width], "counts": rle["counts"].decode("ascii")}
    *size, counts = check_rle(segmentation)
    if size != [height, width]:
        raise ValueError(f"its mask has size {size}, and its image {[height, width]}")
    return {"size": size, "counts": counts}
