"""A part of the validation split, for a time budget that all of it would use up."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.schema import PredictSettings
from detkit.data.rasterizing import encode
from detkit.data.split import Split
from detkit.inference.tiling import tile_boxes

Box = tuple[int, int, int, int]

_MIN_IMAGES = 8  # rather than fewer whole images, take a window of each of this many


class Costs(NamedTuple):
    """The seconds that the parts of a validation take."""

    read: float  # for an image
    detect: float  # for a tile, or for an image if there are no tiles

    def seconds(self, tiles: int, images: int, loss_images: int) -> float:
        losses = min(images, loss_images)
        return self.read * (images + losses) + self.detect * (tiles + losses)


class Sample(NamedTuple):
    """Some images of a split, and the window of each that is validated."""

    split: Split
    windows: list[Box] | None = None  # None for whole images


def count_tiles(sample: Sample, settings: PredictSettings) -> int:
    """Return how many times the model runs to predict on `sample`."""
    if (side := settings.tile_size) is None:
        return len(sample.split)
    sizes = [(y2 - y1, x2 - x1) for x1, y1, x2, y2 in sample.windows or ()]
    counts = collections.Counter(sizes or map(sample.split.size_of, range(len(sample.split))))
    return sum(
        n * len(tile_boxes(*size, side, settings.tile_overlap)) for size, n in counts.items()
    )


def choose_sample(
    split: Split, settings: PredictSettings, costs: Costs, loss_images: int, seconds: float
) -> Sample:
    """Return evenly spaced images, or windows of them, that take about `seconds` to validate."""
    has_objects = split.objects_per_image() > 0
    tiles = count_tiles(Sample(split), settings)
    count = int(len(split) * seconds / costs.seconds(tiles, len(split), loss_images))
    if count >= _MIN_IMAGES:
        return Sample(_spaced(split, count))
    split = split.subset(has_objects) if has_objects.any() else split
    count = int(np.clip(seconds / costs.seconds(1, 1, loss_images), 1, _MIN_IMAGES))
    split = _spaced(split, count)
    if (tile := settings.tile_size) is None:
        return Sample(split)
    spare = (seconds / len(split) - costs.seconds(0, 1, loss_images)) / costs.detect
    side = tile + int((math.isqrt(int(max(spare, 1))) - 1) * tile * (1 - settings.tile_overlap))
    return Sample(split, [_window(split, index, side) for index in range(len(split))])


def _spaced(split: Split, count: int) -> Split:
    chosen = np.linspace(0, len(split) - 1, count).astype(int)
    return split.subset(np.isin(np.arange(len(split)), chosen))


def _window(split: Split, index: int, side: int) -> Box:
    """Return a square around one of an image's objects, as most of a large image may be empty."""
    size, objects = np.array(split.size_of(index)[::-1]), split.objects_of(index)
    boxes = split.corners(objects[~objects["crowd"]])
    centre = boxes[len(boxes) // 2].reshape(2, 2).mean(0) if len(boxes) else size / 2
    extent = np.minimum(size, side)
    low = (centre - extent / 2).clip(0, size - extent).astype(int)
    return (*low.tolist(), *(low + extent).tolist())


def crop_ground_truth(ground_truth: dict[str, Any], windows: list[Box]) -> dict[str, Any]:
    """Return COCO ground truth with only what each image's window shows."""
    cropped = (
        _crop(entry, windows[entry["image_id"] - 1], ground_truth["images"][entry["image_id"] - 1])
        for entry in ground_truth["annotations"]
    )
    return ground_truth | {"annotations": [entry for entry in cropped if entry]}


def _crop(entry: dict[str, Any], window: Box, image: dict[str, Any]) -> dict[str, Any] | None:
    """Crop an annotation. One that is cut counts for nothing, unless it is too large to fit."""
    (start, size), (low, high) = np.reshape(entry["bbox"], (2, 2)), np.reshape(window, (2, 2))
    corner = np.maximum(start, low)
    if ((seen := np.minimum(start + size, high) - corner) <= 0).any():
        return None
    if np.allclose(seen, size):
        return entry
    is_ignored = entry["iscrowd"] or "keypoints" in entry or (size < (high - low) / 2).all()
    entry = entry | {"bbox": [*corner.tolist(), *seen.tolist()], "area": float(seen.prod())}
    entry["iscrowd"] = int(is_ignored)
    if "segmentation" not in entry:
        return entry
    x1, y1, x2, y2 = window
    shapes = (entry["segmentation"], [[x1, y1, x2, y1, x2, y2, x1, y2]])
    rle = coco_mask.merge([encode(s, image["height"], image["width"]) for s in shapes], True)
    if not (area := float(coco_mask.area(rle))):
        return None
    rle["counts"] = rle["counts"].decode("ascii")
    return entry | {"segmentation": rle, "bbox": coco_mask.toBbox(rle).tolist(), "area": area}
