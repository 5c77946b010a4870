"""Splits crowded images into parts that can be scored separately, with the same result.

COCO's libraries compare every detection of an image with every object in it. Only those that
overlap can match, so each group of them may as well be an image of its own.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.rasterizing import encode

Entry = dict[str, Any]

_MAX_PAIRS = 100_000  # of detections and objects in an image that is scored whole
_PART_SIZE, _BLOCK_SIZE = 64, 64
# Just below the IoUs from which a detection can match an object, or count as an error on it.
_MATCH_IOU, _ERROR_IOU = 0.499, 0.099


class Parts(NamedTuple):
    """Ground truth and results in which parts of images have ids of their own."""

    ground_truth: Entry
    results: list[Entry]
    images: dict[int, int]  # the id of each part's image


def best_results(results: Sequence[Entry], cap: int) -> list[Entry]:
    """Return the `cap` best results of each image and class, in the order that COCO ranks them."""
    counts: collections.Counter[tuple[int, int]] = collections.Counter()
    kept = []
    for entry in sorted(results, key=lambda entry: (-entry["score"], entry["image_id"])):
        counts[key := (entry["image_id"], entry["category_id"])] += 1
        if counts[key] <= cap:
            kept.append(entry)
    return kept


def split_crowded(ground_truth: Entry, results: list[Entry], task: str, cap: int) -> Parts | None:
    """Split the crowded images for the task `bbox` or `segm`. Return None if there are none."""
    objects, found = _by_image(ground_truth["annotations"]), _by_image(results)
    crowded = [id for id, own in found.items() if len(own) * len(objects[id]) > _MAX_PAIRS]
    if not crowded:
        return None
    found = _by_image(results := _without_ties(best_results(results, cap)))
    images = {image["id"]: image for image in ground_truth["images"]}
    objects = _by_image(annotations := [dict(entry) for entry in ground_truth["annotations"]])
    sources = {}
    next_id = max(images) + 1
    for id in crowded:
        crowds = [entry for entry in objects[id] if entry["iscrowd"]]
        others = [entry for entry in objects[id] if not entry["iscrowd"]]
        shapes = [_shapes(own, task, images[id]) for own in (found[id], others, crowds)]
        labels = [np.array([e["category_id"] for e in own]) for own in (found[id], others)]
        parts = next_id + _pack(_links(shapes[0], shapes[1], *labels), len(found[id]) + len(others))
        for entry, part in zip(found[id] + others, parts.tolist(), strict=True):
            entry["image_id"], sources[part] = part, id
        # A crowd takes any number of detections, so each part that meets it gets a copy.
        met = {
            (columns[to], int(parts[rows[at]]))
            for rows, columns, iou in _blocks(shapes[0], shapes[2])
            for at, to in np.argwhere(iou > 0)
        }
        for column, part in sorted(met):
            annotations.append(crowds[column] | {"id": len(annotations) + 1, "image_id": part})
        next_id = int(parts.max()) + 1
    listed = [*images.values(), *(images[id] | {"id": part} for part, id in sources.items())]
    return Parts(ground_truth | {"images": listed, "annotations": annotations}, results, sources)


def _by_image(entries: Sequence[Entry]) -> dict[int, list[Entry]]:
    grouped = collections.defaultdict(list)
    for entry in entries:
        grouped[entry["image_id"]].append(entry)
    return grouped


def _without_ties(ranked: list[Entry]) -> list[Entry]:
    """Lower tied scores by the least amount, so that the ranking does not depend on image ids."""
    untied, ceiling = [], np.inf
    for entry in ranked:
        ceiling = min(entry["score"], float(np.nextafter(ceiling, -np.inf)))
        untied.append(entry | {"score": ceiling})
    return untied


class _Shapes(NamedTuple):
    regions: list[Any]  # XYWH boxes or RLE, as pycocotools takes them
    boxes: np.ndarray  # [N, 4]: XYXY around them


def _shapes(entries: list[Entry], task: str, image: Entry) -> _Shapes:
    if task == "bbox":
        regions = boxes = [entry["bbox"] for entry in entries]
    else:
        regions = [encode(e["segmentation"], image["height"], image["width"]) for e in entries]
        boxes = [coco_mask.toBbox(region) for region in regions]
    corners = np.array(boxes, float).reshape(-1, 2, 2).cumsum(1)
    return _Shapes(regions, corners.reshape(-1, 4))


def _blocks(found: _Shapes, objects: _Shapes) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield rows of nearby detections, the columns of the objects near them, and their IoU."""
    pending = [(np.arange(len(found.boxes)), np.arange(len(objects.boxes)))]
    while pending:
        rows, columns = pending.pop()
        own, other = found.boxes[rows], objects.boxes[columns]
        is_near = (other[:, :2] < own[:, 2:].max(0)) & (other[:, 2:] > own[:, :2].min(0))
        if len(columns := columns[is_near.all(1)]) == 0:
            continue
        if len(rows) > _BLOCK_SIZE:  # halve them along their longer side, as a k-d tree does
            centres = own[:, :2] + own[:, 2:]
            order = centres[:, np.ptp(centres, axis=0).argmax()].argsort()
            pending += [(half, columns) for half in np.array_split(rows[order], 2)]
            continue
        regions = [found.regions[row] for row in rows], [objects.regions[c] for c in columns]
        yield rows, columns, coco_mask.iou(*regions, [0] * len(columns))


def _links(
    found: _Shapes, objects: _Shapes, labels: np.ndarray, object_labels: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield the detections and objects that must stay together, numbered in that order."""
    for rows, columns, iou in _blocks(found, objects):
        # An error is blamed on the nearest object of the detection's class, or else of any.
        is_near, is_own = iou > _ERROR_IOU, labels[rows, None] == object_labels[columns]
        rank = is_near * (iou + is_own)
        at, to = np.nonzero((iou > _MATCH_IOU) | (is_near & (rank == rank.max(1, keepdims=True))))
        yield from zip(rows[at].tolist(), (len(labels) + columns[to]).tolist(), strict=True)


def _pack(links: Iterator[tuple[int, int]], count: int) -> np.ndarray:
    """Return a part for each of `count` items, from 0. Linked items are in the same one."""
    parents = list(range(count))

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for first, second in links:
        parents[find_root(first)] = find_root(second)
    roots = np.array([find_root(item) for item in range(count)])
    return np.bincount(roots).cumsum()[roots] // _PART_SIZE
