"""Simple copy-paste (Ghiasi et al., 2021): some of one image's objects are pasted on another."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.data.pipeline.transforms import (
    MIN_VISIBLE,
    Example,
    apply_affine,
    crop_objects,
    hide_keypoints,
    resize_and_crop,
)
from detkit.images.bands import BandImage, from_pixels
from detkit.ops.masks import MaskPatch, paste_mask
from detkit.structures import MASK_SIDE


def copy_paste(target: Example, source: Example, rng: np.random.Generator) -> Example:
    """Paste a random half of `source`'s masked objects on `target`, occluding what lies below."""
    source = _fit(source, target.image.size, rng)
    source = source.select(source.has_mask & (rng.random(len(source.boxes)) < 0.5))
    covered = np.zeros(target.image.size[::-1], bool)
    for row in range(len(source.boxes)):
        pixels, top, left = _pixels_of(source, row)
        covered[top : top + pixels.shape[0], left : left + pixels.shape[1]] |= pixels
    cover = Image.fromarray(covered * np.uint8(255))

    def is_covered(points: np.ndarray) -> np.ndarray:
        pixels = points.astype(int).clip(0, np.array(cover.size) - 1)
        return covered[pixels[..., 1], pixels[..., 0]]

    target = hide_keypoints(_occlude(target, covered, cover), is_covered)
    joined: dict[str, Any] = {
        name: np.concatenate([rows, getattr(source, name)])
        for name, rows in target.by_object().items()
    }
    if isinstance(target.image, BandImage):
        pasted = np.where(covered[:, :, None], source.image.pixels, target.image.pixels)
        return target._replace(image=BandImage(pasted), **joined)
    return target._replace(image=Image.composite(source.image, target.image, cover), **joined)


def _fit(source: Example, size: tuple[int, int], rng: np.random.Generator) -> Example:
    """Crop or pad `source` to `size` (width, height), at a random offset."""
    source_size = np.array(source.image.size)
    window = np.minimum(source_size, size)
    corner, shift = rng.integers(source_size - window + 1), rng.integers(size - window + 1)
    source = resize_and_crop(
        source, *(tuple(pair[::-1].tolist()) for pair in (source_size, corner, window))
    )
    (left, top), (right, bottom) = shift, size - window - shift
    canvas = from_pixels(np.pad(np.asarray(source.image), [(top, bottom), (left, right), (0, 0)]))
    return apply_affine(source, canvas, 1, shift)


def _has_area(boxes: np.ndarray) -> np.ndarray:
    return np.all(boxes[:, 2:] > boxes[:, :2], axis=1)


def _pixel_box(example: Example, row: int) -> np.ndarray:
    """Return an object's box, grown to whole pixels."""
    box = example.boxes[row]
    grown = np.concatenate([np.floor(box[:2] + 1e-3), np.ceil(box[2:] - 1e-3)])
    return grown.clip(0, example.image.size * 2).astype(int)


def _pixels_of(example: Example, row: int) -> MaskPatch:
    """Return an object's pixels: those of its mask, or else all of its box."""
    box, part = example.boxes[row], _pixel_box(example, row)
    left, top, right, bottom = part.tolist()
    if not example.has_mask[row] or left == right or top == bottom:
        return MaskPatch(np.ones((bottom - top, right - left), bool), top, left)
    if example.outlines:
        return MaskPatch(example.outlines.footprint(row, box, part), top, left)
    grid = torch.tensor(example.masks[row].copy()) / 255
    return paste_mask(grid, torch.tensor(box), *example.image.size[::-1])


def _occlude(example: Example, covered: np.ndarray, cover: Image.Image) -> Example:
    """Subtract `covered`, also given as an image, from the masks, and shrink their boxes to fit.

    Objects that it hides almost entirely are dropped.
    """
    boxes, keep = example.boxes.copy(), np.ones(len(example.boxes), bool)
    is_cut = ~keep
    # A rim of one pixel beside the cover is mere rounding, and must not hold a box open.
    rim = np.pad(covered, 1)
    rim = rim[:-2] | rim[1:-1] | rim[2:]
    clear = ~(rim[:, :-2] | rim[:, 1:-1] | rim[:, 2:])
    for row in range(len(boxes)):
        left, top, right, bottom = _pixel_box(example, row)
        if not covered[top:bottom, left:right].any():
            continue
        pixels, top, left = _pixels_of(example, row)
        window = np.s_[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        area, hidden = np.count_nonzero(pixels), np.count_nonzero(pixels & covered[window])
        keep[row] = area - hidden >= MIN_VISIBLE * area
        if keep[row] and example.has_mask[row] and hidden:
            is_cut[row], rest = True, pixels & clear[window]
            x, y = left + np.flatnonzero(rest.any(0)), top + np.flatnonzero(rest.any(1))
            seen = [x[0] - 1, y[0] - 1, x[-1] + 2, y[-1] + 2] if len(x) else [0] * 4
            boxes[row] = np.clip(seen, *np.tile(boxes[row].reshape(2, 2), 2))
    example = crop_objects(example, np.flatnonzero(is_cut & _has_area(boxes)), boxes)
    keep &= _has_area(example.boxes)
    masks = example.masks.copy()
    for row in np.flatnonzero(is_cut & keep & (masks.shape[-1] > 0)).tolist():
        region = example.boxes[row].clip(0, cover.size * 2).tolist()
        shade = np.asarray(cover.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, region))
        masks[row] = masks[row] * (1 - shade / 255)
    return example._replace(masks=masks).select(keep)
