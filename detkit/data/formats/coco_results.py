"""Reads a COCO results file from any framework, and renumbers its ids as `Split.to_coco` does."""

import collections
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.classes import as_text, match_classes
from detkit.data.formats.json_file import (
    MAX_FILE_BYTES,
    as_id,
    as_number,
    gc_paused,
    read_json,
)
from detkit.data.masks import MAX_COORDINATE, SegmentationsBuilder, check_rle, encode
from detkit.data.split import Split
from detkit.errors import InputError, abridge
from detkit.structures import Category
from detkit.utils.files import read_bytes

log = logging.getLogger(__name__)


def mentions_keypoints(path: Path) -> bool:
    """Return whether a results file holds keypoints, without parsing it.

    That decides which annotation file the results are scored against.
    """
    return (
        re.search(rb'"keypoints"\s*:\s*\[\s*[^\s\]"]', read_bytes(path, MAX_FILE_BYTES)) is not None
    )


def read_results(path: Path, split: Split) -> list[dict[str, Any]]:
    """Read and validate a results file, and return its entries in the ids of `split.to_coco()`.

    The file is a list of results, or a whole COCO data set with scores, such as `predict` writes.
    """
    images: dict[Any, int] = {as_id(split.id_of(image)): image for image in range(len(split))}
    labels = {category.id: label for label, category in enumerate(split.classes)}
    with gc_paused():
        entries = read_json(path)
        if isinstance(entries, dict) and isinstance(entries.get("annotations"), list):
            entries, images, labels = _match_by_name(entries, split, images, labels, path)
        if not isinstance(entries, list):
            raise InputError(
                f"{path} is not a COCO results file, which is a list of objects with 'image_id', "
                "'category_id', 'score', and 'bbox' or 'segmentation'."
            )
        results = []
        for index, entry in enumerate(entries):
            try:
                if (result := _read_result(entry, split, images, labels)) is not None:
                    results.append(result)
            except ValueError as error:
                raise InputError(f"{path}: result {index} cannot be scored: {error}.") from None
    if skipped := len(entries) - len(results):
        log.warning(
            "%d results are of images or classes that %s does not list.", skipped, split.file
        )
    return results


def _match_by_name(
    content: dict[str, Any],
    split: Split,
    images: dict[Any, int],
    labels: dict[Any, int],
    path: Path,
) -> tuple[list[Any], dict[Any, int], dict[Any, int]]:
    """Return a data set's annotations, and maps from its ids to the split's indices.

    Such a file has its own ids, so images and classes are matched by name. -1 means no match.
    """

    def base(name: Any) -> str:
        return str(name).replace("\\", "/").rpartition("/")[2]

    names = split.names.tolist()
    known = {name: image for image, name in enumerate(names)}
    if len(short := {base(name): image for image, name in enumerate(names)}) == len(names):
        known = short | known
    try:
        if "images" in content:
            listed = [(as_id(entry["id"]), entry["file_name"]) for entry in content["images"]]
            images = {id: known.get(name, known.get(base(name), -1)) for id, name in listed}
            claims = collections.Counter(images.values())
            if ambiguous := [
                name for id, name in listed if images[id] >= 0 and claims[images[id]] > 1
            ]:
                raise InputError(
                    f"{path}: {abridge(ambiguous)} cannot be told apart by the names in "
                    f"{split.file}. Predict on that split's images alone."
                )
        if "categories" in content:
            classes = [Category(None, as_text(entry["name"])) for entry in content["categories"]]
            matches = match_classes(classes, split.classes)
            labels = {
                as_id(c["id"]): matches.get(index, -1)
                for index, c in enumerate(content["categories"])
            }
            _order_points(content, split)
    except (KeyError, TypeError):
        raise InputError(f"{path}: each image and category needs an id and a name.") from None
    for kind, found in (("images", images), ("classes", labels)):
        if max(found.values(), default=-1) < 0:
            raise InputError(f"None of the {kind} of {path} is in {split.file}.")
    return content["annotations"], images, labels


def _order_points(content: dict[str, Any], split: Split) -> None:
    """Reorder each result's keypoints in place to the split's order, if the file names them."""
    target_names = split.keypoints.names if split.keypoints else []
    listed = {as_id(c["id"]): c.get("keypoints") or [] for c in content["categories"]}
    for entry in content["annotations"] if target_names else ():
        if not isinstance(entry, dict) or not isinstance(points := entry.get("keypoints"), list):
            continue
        names = listed.get(as_id(entry.get("category_id")), [])
        if len(points) == 3 * len(names) and any(name in target_names for name in names):
            by_name = {name: points[3 * index : 3 * index + 3] for index, name in enumerate(names)}
            entry["keypoints"] = [
                value for name in target_names for value in by_name.get(name, (0, 0, 0))
            ]


def _read_result(
    entry: Any, split: Split, images: dict[Any, int], labels: dict[Any, int]
) -> dict[str, Any] | None:
    """Return one validated result, or None if its image or class is outside the split."""
    if not isinstance(entry, dict):
        raise ValueError("it is not an object")
    if (image := images.get(as_id(entry.get("image_id")))) is None:
        raise ValueError(f"image_id {entry.get('image_id')!r} is not in {split.file}")
    label = labels.get(as_id(entry.get("category_id")))
    if label is None and "category_id" not in entry and len(labels) == 1:
        label = 0
    if label is None:
        raise ValueError(
            f"category_id {entry.get('category_id')!r} is not in {split.file}, whose ids are "
            f"{abridge(labels, 10)}"
        )
    if not math.isfinite(score := as_number(entry.get("score"))):
        raise ValueError("it has no 'score'")
    if image < 0 or label < 0:
        return None

    result: dict[str, Any] = {"image_id": image + 1, "category_id": label + 1, "score": score}
    if mask := entry.get("segmentation"):
        if isinstance(mask, dict) and not split.sizes[image, 0]:
            split.sizes[image] = check_rle(mask)[:2]
        if rle := _as_rle(mask, *split.frame_of(image)):
            result["segmentation"] = rle
    if split.keypoints and split.keypoints.names and (points := entry.get("keypoints")):
        result["keypoints"] = _as_points(points, len(split.keypoints.names))
    if isinstance(box := entry.get("bbox"), list) and len(box) == 4:
        result["bbox"] = [as_number(value) for value in box]
    elif "segmentation" in result:
        result["bbox"] = coco_mask.toBbox(result["segmentation"]).tolist()
    elif "keypoints" in result:
        xy = np.reshape(result["keypoints"], (-1, 3))[:, :2]
        result["bbox"] = [*xy.min(0).tolist(), *np.ptp(xy, axis=0).tolist()]
    else:
        raise ValueError("it has neither a 'bbox' of four numbers nor a 'segmentation'")
    if not all(abs(value) <= MAX_COORDINATE for value in result["bbox"]):
        raise ValueError(f"its bbox is {box}")
    return result


def _as_points(given: Any, count: int) -> list[float]:
    values = [as_number(value) for value in given] if isinstance(given, list) else []
    if len(values) != 3 * count or not all(abs(value) <= MAX_COORDINATE for value in values):
        raise ValueError(f"its 'keypoints' are not three numbers for each of {count} points")
    return values


def _as_rle(segmentation: Any, height: int, width: int) -> dict[str, Any] | None:
    if isinstance(segmentation, list):
        builder = SegmentationsBuilder()
        builder.add(segmentation, report=lambda kind: None)
        shapes = builder.finish()
        if not math.isfinite(shapes.extents()[0, 0]):
            return None
        rle = encode(shapes.segmentation(0, height, width), height, width)
        return {"size": [height, width], "counts": rle["counts"].decode("ascii")}
    *size, counts = check_rle(segmentation)
    if size != [height, width]:
        raise ValueError(f"its mask has size {size}, and its image {[height, width]}")
    return {"size": size, "counts": counts}


def with_original_ids(results: list[dict[str, Any]], split: Split) -> list[dict[str, Any]]:
    """Return `results` with the annotation file's own image ids, category ids and keypoint order.

    Results for a class that the file does not list have no id there, and are dropped.
    """
    images = [split.id_of(image) for image in range(len(split))]
    if split.keypoints:
        results = [_in_file_order(entry, split.keypoints.file_order) for entry in results]
    return [
        {**entry, "image_id": images[entry["image_id"] - 1], "category_id": id}
        for entry in results
        if (id := split.classes[entry["category_id"] - 1].id) is not None
    ]


def _in_file_order(entry: dict[str, Any], order: list[int]) -> dict[str, Any]:
    """Return `entry` with its keypoints in the annotation file's order, not the model's."""
    if not (points := entry.get("keypoints")):
        return entry
    triples = (points[3 * index : 3 * index + 3] if index >= 0 else [0, 0, 0] for index in order)
    return {**entry, "keypoints": [value for triple in triples for value in triple]}
