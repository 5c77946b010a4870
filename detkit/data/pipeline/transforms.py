"""Augmentation transforms. Masks are box-relative, so only the image is resampled at full size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageStat
from torchvision.transforms.v2 import functional as vision

from detkit.data.pipeline.outlines import Outlines
from detkit.images import no_data
from detkit.images.bands import NO_DATA, BandImage, LoadedImage
from detkit.ops.masks import reframe_masks
from detkit.structures import MASK_SIDE, Size

MIN_VISIBLE = 0.1  # an object with a smaller visible fraction is no longer a target

HAS_NO_DATA = "detkit.has_no_data"  # in an image's `info`: some crowd regions are no-data

_PER_OBJECT = ("boxes", "labels", "masks", "has_mask", "keypoints", "attributes")


class _ExampleFields(NamedTuple):
    image: Any  # an RGB PIL image, or under `preprocess.levels` a `BandImage`
    boxes: np.ndarray  # float32 [G, 4]
    labels: np.ndarray  # int64 [G]
    masks: np.ndarray  # uint8 [G, M, M]: coverage inside each box; M is 0 for a model without masks
    has_mask: np.ndarray  # bool [G]
    crowds: np.ndarray  # float32 [R, 4]: regions that are neither object nor background
    keypoints: np.ndarray | None = None  # float32 [G, K, 3]: x, y, and above 0 if labelled
    mirror: Sequence[int] | None = None  # [K]: the index of each keypoint's flip pair


class Example(_ExampleFields):
    """One training image with its labels. Boxes are x1, y1, x2, y2 in the pixels of `image`."""

    # Not fields, so that transforms which unpack the eight fields keep working.
    attributes: np.ndarray | None = None  # float32 [G, A]: as in `Targets`
    outlines: Outlines | None = None  # the labels that `masks` were drawn from
    mirror_labels: np.ndarray | None = None  # int64 [classes]: each one's flip pair
    # [3, 2]: where the whole image's top left, top right and bottom left corners now lie
    corners: np.ndarray | None = None

    def _replace(self, **changes: Any) -> "Example":
        if "masks" in changes:  # other masks no longer show what the outlines do
            changes.setdefault("outlines", None)
        others = {name: changes.pop(name) for name in Example.__annotations__ if name in changes}
        replaced = Example(**(self._asdict() | changes))
        vars(replaced).update(vars(self) | others)
        return replaced

    def by_object(self) -> dict[str, np.ndarray]:
        """Return the fields that have one row per object, by name."""
        return {name: rows for name in _PER_OBJECT if (rows := getattr(self, name)) is not None}

    def select(self, keep: np.ndarray) -> "Example":
        """Return a copy with only the objects that the boolean mask `keep` [G] selects."""
        kept = {name: rows[keep] for name, rows in self.by_object().items()}
        return self._replace(**kept, outlines=self.outlines and self.outlines.select(keep))


Transform = Callable[[Example, np.random.Generator], Example]


def apply_affine(example: Example, image: LoadedImage, scale: object, shift: object) -> Example:
    """Replace the image, and map boxes and keypoints to (x, y) * scale + shift."""

    def moved(boxes: np.ndarray) -> np.ndarray:
        corners = boxes.reshape(-1, 2, 2) * np.asarray(scale) + np.asarray(shift)
        return np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32)

    if example.keypoints is not None:
        points = example.keypoints.copy()
        points[..., :2] = points[..., :2] * np.asarray(scale) + np.asarray(shift)
        example = example._replace(keypoints=points)
    if example.corners is not None:
        example = example._replace(corners=example.corners * np.asarray(scale) + np.asarray(shift))
    return example._replace(image=image, boxes=moved(example.boxes), crowds=moved(example.crowds))


def _swap_flip_pairs(example: Example) -> Example:
    """Swap left and right classes and keypoints, as any reflection makes a left hand a right."""
    if example.mirror_labels is not None:
        example = example._replace(labels=example.mirror_labels[example.labels])
    if example.keypoints is None or example.mirror is None:
        return example
    return example._replace(keypoints=example.keypoints[:, example.mirror])


def hide_keypoints(example: Example, is_hidden: Callable[[np.ndarray], np.ndarray]) -> Example:
    """Mark keypoints as unlabelled where `is_hidden`, given their x and y [G, K, 2], is true."""
    if (points := example.keypoints) is None:
        return example
    return example._replace(keypoints=points * ~is_hidden(points[..., :2])[..., None])


def flip(example: Example, vertically: bool) -> Example:
    """Flip an example horizontally or vertically."""
    example, (width, height) = _swap_flip_pairs(example), example.image.size
    outlines = example.outlines and example.outlines.flip(vertically)
    if vertically:
        image = example.image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return apply_affine(example, image, (1, -1), (0, height))._replace(
            masks=example.masks[:, ::-1], outlines=outlines
        )
    image = example.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return apply_affine(example, image, (-1, 1), (width, 0))._replace(
        masks=example.masks[:, :, ::-1], outlines=outlines
    )


def quarter_turn(example: Example, clockwise: bool) -> Example:
    """Rotate an example by 90 degrees."""
    transposed = example._replace(
        image=example.image.transpose(Image.Transpose.TRANSPOSE),
        boxes=example.boxes[:, [1, 0, 3, 2]],
        crowds=example.crowds[:, [1, 0, 3, 2]],
        masks=example.masks.transpose(0, 2, 1),
        outlines=example.outlines and example.outlines.transpose(),
        keypoints=None if example.keypoints is None else example.keypoints[..., [1, 0, 2]],
        corners=None if example.corners is None else example.corners[:, ::-1],
    )
    return flip(_swap_flip_pairs(transposed), vertically=not clockwise)  # two flips: a rotation


def resize_and_crop(example: Example, size: Size, corner: Size, window: Size) -> Example:
    """Resize an example to `size`, then crop a `window` at `corner` (top, left)."""
    scale = np.array(size[::-1]) / example.image.size
    start, extent = np.array(corner[::-1]), np.array(window[::-1])
    end = np.minimum((start + extent) / scale, example.image.size)
    region = (*(start / scale).tolist(), *end.tolist())
    if window == size and isinstance(example.image, Image.Image):
        image = _resize(example.image, size)
    else:
        image = example.image.resize(window[::-1], Image.Resampling.BILINEAR, region)
    return ignore_no_data(_clip(apply_affine(example, image, scale, -start)))


def ignore_no_data(example: Example) -> Example:
    """Turn the no-data areas of a newly read image into crowd regions, with the objects on them."""
    if (mask := example.image.info.pop(NO_DATA, None)) is None:
        return example
    size, example.image.info[HAS_NO_DATA] = example.image.size, True
    is_unseen = no_data.lies_on(mask, size, example.boxes)
    crowds = [example.crowds, no_data.covering_boxes(mask, size), example.boxes[is_unseen]]
    return example._replace(crowds=np.concatenate(crowds)).select(~is_unseen)


def _resize(image: Image.Image, size: Size) -> Image.Image:
    """Resize with PyTorch's vectorised bilinear filter, within one grey level of Pillow's."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.reshape(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    resized = Image.new("RGB", size[::-1], color=None)  # not cleared first
    resized.frombytes(pixels.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")
    return resized


def _clip(example: Example) -> Example:
    """Clip the labels to the image. An object that is mostly cut off becomes a crowd region."""
    limits = np.array(example.image.size * 2, np.float32)
    example = hide_keypoints(example, lambda xy: np.any((xy < 0) | (xy > limits[:2]), 2))
    whole, boxes = example.boxes, example.boxes.clip(0, limits)
    visible = (boxes[:, 2:] - boxes[:, :2]).prod(1) / (whole[:, 2:] - whole[:, :2]).prod(1).clip(
        1e-9
    )
    is_cut = (visible > 0) & (np.abs(boxes - whole) > 0.01).any(1)
    example = crop_objects(example, np.flatnonzero(is_cut & example.has_mask), boxes)
    boxes = example.boxes
    has_area = (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1)
    # An object that is larger than the window is never seen whole, and must still be learnt.
    fills = (boxes[:, 2:] - boxes[:, :2]).prod(1) > MIN_VISIBLE * limits[:2].prod()
    keep = has_area & ((visible >= MIN_VISIBLE) | fills)
    crowds = np.concatenate([example.crowds.clip(0, limits), boxes[has_area & ~keep]])
    crowds = crowds[(crowds[:, 2:] > crowds[:, :2]).all(1)]
    return example._replace(crowds=crowds).select(keep)


def crop_objects(example: Example, rows: np.ndarray, boxes: np.ndarray) -> Example:
    """Replace the boxes with `boxes` [G, 4], and shrink those of `rows` to their masks in them.

    A box that holds nothing of its mask becomes empty.
    """
    whole, boxes, outlines = example.boxes, boxes.copy(), example.outlines
    if len(rows) == 0 or (outlines is None and example.masks.shape[-1] == 0):
        return example._replace(boxes=boxes)
    masks = example.masks.copy()
    if outlines is None:
        boxes[rows] = _tighten(_reframe(masks[rows], whole[rows], boxes[rows]), boxes[rows])
        masks[rows] = _reframe(masks[rows], whole[rows], boxes[rows])
        return example._replace(boxes=boxes, masks=masks)
    outlines = outlines._replace(frames=outlines.frames.copy())
    for row in rows.tolist():
        if cropped := outlines.crop(row, whole[row], boxes[row]):
            boxes[row], outlines.frames[row] = cropped
            if masks.shape[-1]:
                masks[row] = outlines.grid(row)
        else:
            boxes[row] = 0
    return example._replace(boxes=boxes, masks=masks, outlines=outlines)


def _reframe(masks: np.ndarray, frames: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    coverage = reframe_masks(
        torch.tensor(masks), torch.tensor(frames), torch.tensor(boxes), MASK_SIDE
    )
    return coverage.round().to(torch.uint8).numpy()


def _tighten(masks: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the tight box of each mask [G, M, M] that spans `boxes`; empty if the mask is."""
    covered = masks > masks.max((1, 2), keepdims=True) // 4  # a thin object fills no cell
    lines = np.stack([covered.any(1), covered.any(2)], axis=1)  # [G, 2, M]: columns, then rows
    first = lines.argmax(2)
    last = np.where(lines.any(2), MASK_SIDE - lines[:, :, ::-1].argmax(2), first)
    cell = (boxes[:, 2:] - boxes[:, :2]) / MASK_SIDE
    return np.hstack([boxes[:, :2] + first * cell, boxes[:, :2] + last * cell])


def change_colors(example: Example, color: float, hue: float, rng: np.random.Generator) -> Example:
    """Apply colour jitter: brightness, contrast and saturation by `color`, and hue by `hue`."""
    image = example.image
    if isinstance(image, BandImage):
        return example._replace(image=_change_bands(image, color, rng) if color else image)
    if color:
        brightness, contrast, saturation = rng.uniform(1 - color, 1 + color, 3)
        image = _blend_with_grey(image, 0, brightness)
        mean = ImageStat.Stat(image.convert("L")).mean[0]
        image = _blend_with_grey(image, int(mean + 0.5), contrast)
        image = vision.adjust_saturation(image, saturation)
    if hue:
        image = vision.adjust_hue(image, rng.uniform(-hue, hue))
    return example._replace(image=image)


def _change_bands(image: BandImage, color: float, rng: np.random.Generator) -> BandImage:
    """Jitter brightness and contrast. Bands are not colours, so they have no hue or saturation."""
    brightness, contrast = rng.uniform(1 - color, 1 + color, 2).tolist()
    mean = image.pixels.mean((0, 1), dtype=np.float64).astype(np.float32)
    pixels = (image.pixels * contrast + mean * (1 - contrast)) * brightness
    return BandImage(pixels.clip(0, 1, out=pixels))


def _blend_with_grey(image: Image.Image, grey: int, factor: float) -> Image.Image:
    """Blend with a flat `grey` as Pillow does, but through a lookup table, which is faster."""
    levels = Image.frombytes("L", (256, 1), bytes(range(256)))
    table = Image.blend(Image.new("L", levels.size, grey), levels, factor)
    return image.point(list(table.tobytes()) * 3)
