"""Simple copy-paste (Ghiasi et al., 2021): some of one image's objects are laid over another."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.data.pipeline.transforms import (
    MIN_VISIBLE,
    Example,
    hide_points,
    move,
    resize_and_crop,
    shrink_to_fit,
)
from detkit.ops.masks import paste_mask
from detkit.structures import MASK_SIDE


def copy_paste(target: Example, source: Example, rng: np.random.Generator) -> Example:
    source = _fit(source, target.image.size, rng)
    source = source.select(source.has_mask & (rng.random(len(source.boxes)) < 0.5))
    covered = np.zeros(target.image.size[::-1], bool)
    for grid, box in zip(source.masks, source.boxes, strict=True):
        pixels, top, left = paste_mask(torch.tensor(grid) / 255, torch.tensor(box), *covered.shape)
        covered[top : top + pixels.shape[0], left : left + pixels.shape[1]] |= pixels
    cover = Image.fromarray(covered * np.uint8(255))

    def is_covered(places: np.ndarray) -> np.ndarray:
        pixels = places.astype(int).clip(0, np.array(cover.size) - 1)
        return covered[pixels[..., 1], pixels[..., 0]]

    target = hide_points(_occlude(target, cover), is_covered)
    joined: dict[str, Any] = {
        name: np.concatenate([rows, getattr(source, name)])
        for name, rows in target.by_object().items()
    }
    return target._replace(image=Image.composite(source.image, target.image, cover), **joined)


def _fit(source: Example, size: tuple[int, int], rng: np.random.Generator) -> Example:
    """Cropped or padded, at a random place, to `size` (width, height)."""
    own = np.array(source.image.size)
    window = np.minimum(own, size)
    corner, shift = rng.integers(own - window + 1), rng.integers(size - window + 1)
    source = resize_and_crop(
        source, *(tuple(pair[::-1].tolist()) for pair in (own, corner, window))
    )
    canvas = Image.new("RGB", size)
    canvas.paste(source.image, tuple(shift.tolist()))
    return move(source, canvas, 1, shift)


def _occlude(example: Example, cover: Image.Image) -> Example:
    """Takes what `cover` hides out of the masks, and leaves out the objects that it hides."""
    boxes, masks = example.boxes.copy(), example.masks.copy()
    keep = np.ones(len(boxes), bool)
    for row, box in enumerate(example.boxes.clip(0, cover.size * 2).tolist()):
        shown = 1 - np.asarray(cover.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, box)) / 255
        before = masks[row] if example.has_mask[row] else np.ones_like(shown)
        keep[row] = (before * shown).sum() >= MIN_VISIBLE * before.sum()
        if example.has_mask[row] and shown.min() < 1:
            rest, frame = (masks[row] * shown).astype(np.uint8)[None], boxes[row, None]
            boxes[row : row + 1], masks[row : row + 1] = shrink_to_fit(rest, frame, frame)
    return example._replace(boxes=boxes, masks=masks).select(
        keep & (boxes[:, 2:] > boxes[:, :2]).all(1)
    )
