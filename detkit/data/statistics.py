"""Statistics of a split: counts, object sizes after resizing, and how well anchors fit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.config.schema import PreprocessSettings
from detkit.data.split import Split
from detkit.images.resizing import resize_factor

_MAX_OBJECTS = 20_000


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
