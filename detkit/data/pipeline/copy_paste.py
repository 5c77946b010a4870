"""Simple copy-paste (Ghiasi et al., 2021): some of one image's objects are pasted on another."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.data.pipeline.transforms import (
    MIN_VISIBLE,
    Example,
    apply_affine,
    crop_masks,
    hide_keypoints,
    resize_and_crop,
)
from detkit.ops.masks import paste_mask
from detkit.structures import MASK_SIDE


def copy_paste(target: Example, source: Example, rng: np.random.Generator) -> Example:
    """Paste a random half of `source`'s masked objects on `target`, occluding what lies below."""
    source = _fit(source, target.image.size, rng)
    source = source.select(source.has_mask & (rng.random(len(source.boxes)) < 0.5))
    covered = np.zeros(target.image.size[::-1], bool)
    for grid, box in zip(source.masks, source.boxes, strict=True):
        pixels, top, left = paste_mask(torch.tensor(grid) / 255, torch.tensor(box), *covered.shape)
        covered[top : top + pixels.shape[0], left : left + pixels.shape[1]] |= pixels
    cover = Image.fromarray(covered * np.uint8(255))

    def is_covered(points: np.ndarray) -> np.ndarray:
        pixels = points.astype(int).clip(0, np.array(cover.size) - 1)
        return covered[pixels[..., 1], pixels[..., 0]]

    target = hide_keypoints(_occlude(target, cover), is_covered)
    joined: dict[str, Any] = {
        name: np.concatenate([rows, getattr(source, name)])
        for name, rows in target.by_object().items()
    }
    return target._replace(image=Image.composite(source.image, target.image, cover), **joined)


def _fit(source: Example, size: tuple[int, int], rng: np.random.Generator) -> Example:
    """Crop or pad `source` to `size` (width, height), at a random offset."""
    source_size = np.array(source.image.size)
    window = np.minimum(source_size, size)
    corner, shift = rng.integers(source_size - window + 1), rng.integers(size - window + 1)
    source = resize_and_crop(
        source, *(tuple(pair[::-1].tolist()) for pair in (source_size, corner, window))
    )
    canvas = Image.new("RGB", size)
    canvas.paste(source.image, tuple(shift.tolist()))
    return apply_affine(source, canvas, 1, shift)


def _occlude(example: Example, cover: Image.Image) -> Example:
    """Subtract `cover` from the masks, and drop the objects that it hides almost entirely."""
    boxes, masks = example.boxes.copy(), example.masks.copy()
    keep = np.ones(len(boxes), bool)
    for row, box in enumerate(example.boxes.clip(0, cover.size * 2).tolist()):
        visible = (
            1 - np.asarray(cover.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, box)) / 255
        )
        before = masks[row] if example.has_mask[row] else np.ones_like(visible)
        keep[row] = (before * visible).sum() >= MIN_VISIBLE * before.sum()
        if example.has_mask[row] and visible.min() < 1:
            rest, frame = (masks[row] * visible).astype(np.uint8)[None], boxes[row, None]
            boxes[row : row + 1], masks[row : row + 1] = crop_masks(rest, frame, frame)
    return example._replace(boxes=boxes, masks=masks).select(
        keep & (boxes[:, 2:] > boxes[:, :2]).all(1)
    )
