"""A large raster that stays on disk, and is read one window at a time."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from detkit.images.bands import NO_DATA, LoadedImage, Region, from_pixels, source_window
from detkit.images.parts import Window

_BLOCK_SIDE = 2048  # of the pixels that a resize holds at once


class WindowedImage:
    """An image whose `crop` and `resize` read only what they need, and return a loaded image."""

    def __init__(self, size: tuple[int, int], read: Callable[[Window], LoadedImage]) -> None:
        self.size, self.crop = size, read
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
        step_x, step_y = np.maximum(_BLOCK_SIDE // scale, 1).astype(int).tolist()
        pixels, no_data = np.empty(0), np.zeros(size[::-1], bool)
        for y, x in itertools.product(range(0, size[1], step_y), range(0, size[0], step_x)):
            right, bottom = min(x + step_x, size[0]), min(y + step_y, size[1])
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
        if no_data.any():
            image.info[NO_DATA] = no_data
        return image


AnyImage = LoadedImage | WindowedImage


def load(image: AnyImage) -> LoadedImage:
    """Return `image` with all its pixels in memory."""
    return image.crop((0, 0, *image.size)) if isinstance(image, WindowedImage) else image
