"""Statistics of a split: counts, object sizes after resizing, and how well anchors fit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from detkit.config.schema import PreprocessSettings
from detkit.data.masks import Segmentations
from detkit.data.split import Split
from detkit.images.resizing import resize_factor

MIN_GRID_IOU = 0.9  # above it, fine masks gain nothing

_MAX_OBJECTS = 20_000
_MAX_MASKS, _MASKS_PER_CLASS = 400, (3, 50)  # that `grid_ious` measures
_MAX_PROBES = 224  # along a side of a mask


def resized_boxes(split: Split, settings: PreprocessSettings) -> np.ndarray:
    """Return the non-crowd boxes after resizing, XYXY [M, 4]. A large set is sampled evenly."""
    objects = split.non_crowd
    objects = objects[:: max(1, len(objects) // _MAX_OBJECTS)]
    sizes = split.sizes[objects["image"]]
    factors = np.where(sizes[:, 0] > 0, resize_factor(sizes.clip(1), settings), 1)
    return split.corners(objects) * factors[:, None]


def sqrt_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the square root of each box's area."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))


def aspect_ratios_of(boxes: np.ndarray) -> np.ndarray:
    """Return each box's aspect ratio: height over width."""
    return (boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])


def best_anchor_ious(
    boxes: np.ndarray,
    sizes: Sequence[Sequence[float]],
    ratios: Sequence[Any],
    strides: Sequence[int],
) -> np.ndarray:
    """Return each box's IoU with its best anchor, as [M], for anchors on their real grid."""
    centres, extents = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    best = np.zeros(len(boxes))
    for level, (stride, level_sizes) in enumerate(zip(strides, sizes, strict=False)):
        offsets = np.abs(centres - (centres / stride).round() * stride)  # to the nearest cell
        for ratio in ratios[level % len(ratios)] if isinstance(ratios[0], list) else ratios:
            for size in level_sizes:
                anchor = size * np.array([ratio**-0.5, ratio**0.5])
                shared = np.minimum((anchor + extents) / 2 - offsets, np.minimum(anchor, extents))
                overlap = shared.clip(0).prod(1)
                best = np.maximum(best, overlap / (size**2 + extents.prod(1) - overlap))
    return best


def summarise_split(split: Split) -> dict[str, Any]:
    """Return a split's counts and class names, for `summary.json`."""
    return {
        "images": len(split),
        "objects": len(split.non_crowd),
        "crowds": len(split.objects) - len(split.non_crowd),
        "classes": [category.name for category in split.classes if category.id is not None],
        "masks": int(split.non_crowd["has_mask"].sum()),
        "empty_images": int((split.objects_per_image() == 0).sum()),
        **({"keypoints": split.keypoints.names} if split.keypoints else {}),
    }


def grid_ious(split: Split, side: int) -> dict[int, float]:
    """Return, by label, the mean IoU of the true masks with their best `side` x `side` grid.

    It bounds what a plain mask head can reach. Of a large class, a sample is measured.
    """
    objects = split.non_crowd[split.non_crowd["has_mask"]]
    labels = np.unique(objects["label"]).tolist()
    count = int(np.clip(_MAX_MASKS // max(len(labels), 1), *_MASKS_PER_CLASS))
    ious = {}
    for label in labels:
        own = objects[objects["label"] == label]
        own = own[np.linspace(0, len(own) - 1, min(count, len(own))).astype(int)]
        pairs = zip(own["row"].tolist(), split.corners(own), strict=True)
        ious[label] = float(np.mean([_grid_iou(split.shapes, *pair, side) for pair in pairs]))
    return ious


def mask_width(split: Split) -> float:
    """Return the masks' median width, as area over length, in units of the image's short side."""
    objects = split.non_crowd[split.non_crowd["has_mask"]]
    objects = objects[:: max(1, len(objects) // _MAX_MASKS)]
    boxes = split.corners(objects)
    pairs = zip(objects["row"].tolist(), boxes, strict=True)
    filled = np.array([split.shapes.in_box(*pair).mean() / 255 for pair in pairs])
    sides = boxes[:, 2:] - boxes[:, :2]
    widths = filled * sides.prod(1) / np.hypot(*sides.T)
    return float(np.median(widths / split.sizes[objects["image"]].min(1)))


def _grid_iou(shapes: Segmentations, row: int, box: np.ndarray, side: int) -> float:
    """Compare a mask with its grid at the centres of the image's pixels, or of a sample of them."""
    sides = box[2:] - box[:2]
    counts = sides.round().clip(1, _MAX_PROBES).astype(int).tolist()
    x, y = np.meshgrid(*((np.arange(count) + 0.5) / count for count in counts))
    points = box[:2] + np.column_stack([x.ravel(), y.ravel()]) * sides
    truth = shapes.contains(row, box, points).reshape(x.shape)
    grid = Image.fromarray(truth.astype(np.float32)).resize((side, side), Image.Resampling.BOX)
    drawn = np.asarray(grid.resize(truth.shape[::-1], Image.Resampling.BILINEAR)) >= 0.5
    return float((truth & drawn).sum() / (truth | drawn).sum()) if truth.any() else 0.0
