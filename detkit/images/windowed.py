"""A large raster that stays on disk, and is read one window at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from detkit.images.bands import NO_DATA, NOTES, LoadedImage, Region, from_pixels, source_window
from detkit.images.parts import Window


class WindowedImage:
    """An image whose `crop` and `resize` read only what they need, and return a loaded image.

    `size` and `block` are width and height; the block is what a resize reads at once.
    """

    def __init__(
        self, size: tuple[int, int], read: Callable[[Window], LoadedImage], block: tuple[int, int]
    ) -> None:
        self.size, self.crop, self._block = size, read, block
        self.width, self.height = size
        self.info: dict[Any, Any] = {}

    def resize(
        self,
        size: tuple[int, int],
        resample: Image.Resampling = Image.Resampling.BILINEAR,
        box: Region | None = None,
        reducing_gap: float | None = None,
    ) -> LoadedImage:
        """Resize the image, or its region `box`, to `size` (width, height), block by block."""
        corners = np.reshape(box or (0, 0, *self.size), (2, 2))
        scale = (corners[1] - corners[0]) / size
        pixels, no_data = np.empty(0), np.zeros(size[::-1], bool)
        for x, y, right, bottom in blocks(size, np.maximum(self._block // scale, 1).astype(int)):
            own, target = (right - x, bottom - y), np.s_[y:bottom, x:right]
            source = np.minimum(corners[0] + [[x, y], [right, bottom]] * scale, self.size)
            window, region = source_window(tuple(source.ravel().tolist()), own, self.size)
            block = self.crop(window)
            if NO_DATA in block.info:
                mask = Image.fromarray(block.info[NO_DATA])
                no_data[target] = mask.resize(own, Image.Resampling.NEAREST, region)
            resized = np.asarray(block.resize(own, resample, region, reducing_gap))
            if x == y == 0:
                pixels = np.empty((*size[::-1], resized.shape[2]), resized.dtype)
            pixels[target] = resized
        image = from_pixels(pixels)
        image.info = dict(self.info)
        if no_data.any():
            image.info[NO_DATA] = no_data
        return image


AnyImage = LoadedImage | WindowedImage


def blocks(size: tuple[int, int], block: Any) -> Iterator[Window]:
    """Yield the windows that cut an image into blocks, row by row. Sizes are width and height."""
    (width, height), (across, down) = size, map(int, block)
    for y, x in itertools.product(range(0, height, down), range(0, width, across)):
        yield x, y, min(x + across, width), min(y + down, height)


def crop(image: AnyImage, box: Window) -> LoadedImage:
    """Return a window of `image`, with its part of the no-data.

    Only the top left window gets the image's notes, so that its tiles count them once.
    """
    window = image.crop(box)
    window.info.pop(NOTES, None)
    if NOTES in image.info and box[:2] == (0, 0):
        window.info[NOTES] = image.info[NOTES]
    if NO_DATA in image.info:
        mask = image.info[NO_DATA]
        x1, y1, x2, y2 = np.multiply(box, mask.shape[::-1] * 2) // (image.size * 2)
        window.info[NO_DATA] = mask[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]
    return window


def load(image: AnyImage) -> LoadedImage:
    """Return `image` with all its pixels in memory."""
    return crop(image, (0, 0, *image.size)) if isinstance(image, WindowedImage) else image
