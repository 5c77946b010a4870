"""The sizes of a split's objects as the model will see them, and how well anchors fit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.config.schema import PreprocessSettings
from detkit.data.split import Split
from detkit.images.resizing import resize_factor

_MOST_OBJECTS = 20_000


def resized_boxes(split: Split, settings: PreprocessSettings) -> np.ndarray:
    """[M, 4]: the ordinary objects after resizing; of a large set, an even sample."""
    objects = split.non_crowd
    objects = objects[:: max(1, len(objects) // _MOST_OBJECTS)]
    sizes = split.sizes[objects["image"]]
    factors = np.where(sizes[:, 0] > 0, resize_factor(sizes.clip(1), settings), 1)
    return split.corners(objects) * factors[:, None]


def sides_of(boxes: np.ndarray) -> np.ndarray:
    """The square roots of the areas."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))


def ratios_of(boxes: np.ndarray) -> np.ndarray:
    """Height over width."""
    return (boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])


def best_anchor_ious(
    boxes: np.ndarray,
    sizes: Sequence[Sequence[float]],
    ratios: Sequence[Any],
    strides: Sequence[int],
) -> np.ndarray:
    """[M]: each box's IoU with its best anchor, at the places where anchors really are."""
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
    return {
        "images": len(split),
        "objects": len(split.non_crowd),
        "crowds": len(split.objects) - len(split.non_crowd),
        "classes": [category.name for category in split.classes if category.id is not None],
        "masks": int(split.non_crowd["has_mask"].sum()),
        "empty_images": int((split.objects_per_image() == 0).sum()),
        **({"keypoints": split.keypoints.names} if split.keypoints else {}),
    }
