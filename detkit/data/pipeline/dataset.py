"""Turns an image of a split into an augmented training example."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.config.schema import PreprocessSettings, Settings
from detkit.config.schema.flip_pairs import flip_indices
from detkit.data.pipeline import transforms
from detkit.data.pipeline.copy_paste import copy_paste
from detkit.data.pipeline.outlines import Outlines
from detkit.data.pipeline.transforms import Example, Transform
from detkit.data.split import Split
from detkit.errors import InputError
from detkit.images.decoding import open_image
from detkit.images.resizing import resize_factor, resized_size, scaled_size
from detkit.images.windowed import WindowedImage, load
from detkit.structures import MASK_SIDE, PIXEL_CENTRE, Size

_MAX_CROPS = 8  # tried for one example, while they are nothing but no-data
_MIN_CACHED = 0.1  # of the images: a cache of fewer is not worth its memory


class BatchStyle(NamedTuple):
    """The scale and 90-degree rotation that a batch's images share, to keep padding small."""

    scale: float = 1.0
    turned: bool = False


def load_example(
    split: Split,
    index: int,
    preprocess: PreprocessSettings | None,
    with_masks: bool,
    min_size: Size | None = None,
    is_cropped: bool = False,
) -> Example:
    """Load an image with its labels, at full size or downscaled to no less than `min_size`.

    A large raster that `is_cropped` stays on disk, without masks: a crop reads only its window.
    """
    frame = split.size_of(index)
    image = open_image(Path(split.paths[index]), preprocess, frame, min_size)
    factor = min(image.height // min_size[0], image.width // min_size[1]) if min_size else 1
    if is_cropped and isinstance(image, WindowedImage):
        with_masks = False  # of its many objects, a crop needs few
    elif factor > 1:
        image = image.resize((image.width // factor, image.height // factor), reducing_gap=2)
    else:
        image = load(image)

    objects = split.objects_of(index)
    corners, non_crowd = split.corners(objects), ~objects["crowd"]
    boxes = (corners * np.tile(np.divide(image.size, frame[::-1]), 2)).astype(np.float32)
    objects = objects[non_crowd]
    masks = np.zeros((len(objects), 0, 0), np.uint8)
    labels = objects["label"].astype(np.int64)
    example = Example(
        image, boxes[non_crowd], labels, masks, objects["has_mask"], boxes[~non_crowd]
    )
    frames = corners[non_crowd].reshape(-1, 2, 2)
    example = example._replace(outlines=Outlines(split.shapes, objects["row"], frames))
    if with_masks:
        example = _draw_masks(example)
    if split.attribute_targets is not None:
        example = example._replace(attributes=split.attribute_targets[objects["row"]])
    if split.keypoints is None:
        return transforms.ignore_no_data(example)
    points = split.keypoints.points[objects["row"]].astype(np.float32)
    points[..., :2] = (points[..., :2] + PIXEL_CENTRE) * np.divide(image.size, frame[::-1])
    return transforms.ignore_no_data(example._replace(keypoints=points))


def _draw_masks(example: Example) -> Example:
    """Rasterise the masks of an example that was loaded without them."""
    assert example.outlines is not None
    masks = np.zeros((len(example.boxes), MASK_SIDE, MASK_SIDE), np.uint8)
    for row in np.flatnonzero(example.has_mask).tolist():
        masks[row] = example.outlines.grid(row)
    return example._replace(masks=masks, outlines=example.outlines)


def load_validation_example(split: Split, index: int, settings: Settings) -> Example:
    """Load an image without augmentation: resized, and centre-cropped to any `data.crop_size`.

    The centre of a large raster may well be empty, so its crop lies on an object.
    """
    preprocess, with_masks = settings.preprocess, settings.model.mask_head.enabled
    size = resized_size(split.size_of(index), preprocess)
    example = load_example(split, index, preprocess, False, size, bool(settings.data.crop_size))
    height, width = (min(side, settings.data.crop_size or side) for side in size)
    corner = ((size[0] - height) // 2, (size[1] - width) // 2)
    if isinstance(example.image, WindowedImage) and len(example.boxes):
        box = example.boxes[len(example.boxes) // 2].reshape(2, 2) / example.image.size
        start = box.mean(0)[::-1] * size - (height / 2, width / 2)
        corner = tuple(start.clip(0, np.subtract(size, (height, width))).astype(int).tolist())
    example = transforms.resize_and_crop(example, size, corner, (height, width))
    return _draw_masks(example) if with_masks else example


class TrainingSet:
    """Loads, caches and augments the examples of a training split.

    `extra` are the user's transforms. `copies` instances will exist at once, each with its own
    cache, so together they must fit into `data.cache_megabytes`.
    """

    def __init__(
        self, split: Split, settings: Settings, extra: Sequence[Transform] = (), copies: int = 1
    ) -> None:
        self.split, self._extra = split, extra
        self._data, self._augment = settings.data, settings.augment
        self._preprocess, self._with_masks = settings.preprocess, settings.model.mask_head.enabled
        self._is_fine = settings.model.mask_head.is_fine
        self._flip_indices = settings.model.keypoint_head.flip_indices if split.keypoints else None
        names = [category.name for category in split.classes]
        self._flip_labels = np.array(flip_indices(names, self._augment.flip_classes), np.int64)
        max_factor = resize_factor(split.sizes, self._preprocess, max(self._augment.scales))
        self._max_factor = max_factor * max(self._augment.zoom)  # [N]

        # A downscaled image is at most twice as wide and as high as it needs to be.
        pixels = split.sizes.prod(1) * np.minimum(2 * self._max_factor, 1) ** 2
        bands = len(self._preprocess.band_indices) if self._preprocess.levels else 1
        needed = 4 * bands * pixels + split.objects_per_image() * MASK_SIDE**2
        fitting = int((needed.cumsum() * copies <= self._data.cache_megabytes << 20).sum())
        self._cached_images = fitting if fitting >= _MIN_CACHED * len(split) else 0  # the first
        self._cache: dict[int, Example] = {}

    def _load(self, index: int) -> Example:
        """Load an image. Unless it is cached, its masks are left to be drawn after the crop."""
        if index in self._cache:
            return self._cache[index]
        min_size = scaled_size(self.split.size_of(index), self._max_factor[index])
        is_cached = index < self._cached_images
        example = load_example(
            self.split,
            index,
            self._preprocess,
            self._with_masks and is_cached,
            min_size,
            bool(self._data.crop_size),
        )
        corners = np.array([[0, 0], [1, 0], [0, 1]]) * example.image.size
        example = example._replace(
            mirror=self._flip_indices, mirror_labels=self._flip_labels, corners=corners
        )
        if is_cached:
            self._cache[index] = example
        return example

    def example(self, index: int, style: BatchStyle, rng: np.random.Generator) -> Example:
        """Return image `index`, augmented with random numbers from `rng` only."""
        example = self._augmented(index, style, rng)
        if self._augment.copy_paste and rng.random() < self._augment.copy_paste:
            source = self._augmented(int(rng.integers(len(self.split))), style, rng)
            example = copy_paste(example, source, rng)
        masks, outlines = example.masks, example.outlines
        example = example._replace(outlines=None)  # a user's transform would not move them
        for transform in self._extra:
            has_attributes, example = example.attributes is not None, transform(example, rng)
            if has_attributes:
                _check_rows(example, transform)
        if self._is_fine and example.masks is masks:
            example = example._replace(outlines=outlines)
        if self._data.crowds == "drop":
            example = example._replace(crowds=example.crowds[:0])
        return example

    def _augmented(self, index: int, style: BatchStyle, rng: np.random.Generator) -> Example:
        augment = self._augment
        whole = self._load(index)
        for _ in range(_MAX_CROPS):
            example = self._random_crop(whole, self.split.size_of(index), style.scale, rng)
            if not _is_all_no_data(example):
                break
        if self._with_masks and example.masks.shape[-1] == 0:
            example = _draw_masks(example)
        if rng.random() < augment.horizontal_flip:
            example = transforms.flip(example, vertically=False)
        if rng.random() < augment.vertical_flip:
            example = transforms.flip(example, vertically=True)
        if style.turned:
            example = transforms.quarter_turn(example, clockwise=rng.random() < 0.5)
        return transforms.change_colors(example, augment.color, augment.hue, rng)

    def _random_crop(
        self, example: Example, frame: Size, scale: float, rng: np.random.Generator
    ) -> Example:
        """Resize, apply scale jitter and take a random crop."""
        base_size = resized_size(frame, self._preprocess, scale)
        low, high = sorted(self._augment.zoom)
        size = scaled_size(base_size, rng.uniform(low, high))
        window = np.minimum(size, self._data.crop_size or base_size)
        max_offset = size - window
        corner = (rng.random(2) * (max_offset + 1)).astype(int)
        # Most crops of a large, sparse image would be empty, so half are placed on an object.
        if self._preprocess.short_side is None and len(example.boxes) and rng.random() < 0.5:
            box = example.boxes[rng.integers(len(example.boxes))]
            centre = ((box[:2] + box[2:]) / 2 / example.image.size)[::-1] * size
            corner = (centre - rng.uniform(0.1, 0.9, 2) * window).clip(0, max_offset).astype(int)
        return transforms.resize_and_crop(
            example, size, tuple(corner.tolist()), tuple(window.tolist())
        )


def _is_all_no_data(example: Example) -> bool:
    """Return whether a crop has no objects, and lies inside one of its image's no-data regions."""
    if len(example.boxes) or transforms.HAS_NO_DATA not in example.image.info:
        return False
    sides = example.crowds[:, 2:] - example.crowds[:, :2]
    return bool((sides > np.subtract(example.image.size, 1)).all(1).any())


def _check_rows(example: Example, transform: Transform) -> None:
    """Raise if a user's transform left the boxes and attributes with different lengths."""
    count = 0 if example.attributes is None else len(example.attributes)
    if example.attributes is None or count != len(example.boxes):
        raise InputError(
            f"augment.extra: {type(transform).__name__} gives {len(example.boxes)} boxes, but "
            f"attributes for {count}. Drop objects with `example.select(keep)`, and change "
            "fields with `example._replace`."
        )
