"""An image of any number of bands at full depth, with the PIL methods that the pipeline uses."""

import math
from typing import Any

import numpy as np
from PIL import Image

from detkit.images.parts import Window

Region = tuple[float, float, float, float]  # x1, y1, x2, y2

# Entries of an image's `info`.
NO_DATA = "detkit.no_data"  # a bool array that spans the image, true where it holds no data
NOTES = "detkit.notes"  # each thing that was left out or guessed in reading it, with its fix


class BandImage:
    """An image whose `pixels` are float32 [H, W, C], with black at 0 and white at 1."""

    def __init__(self, pixels: np.ndarray, info: dict[Any, Any] | None = None) -> None:
        self.pixels, self.info = pixels, dict(info or {})
        self.height, self.width = pixels.shape[:2]
        self.size = (self.width, self.height)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pixels, dtype, copy=copy, order="C" if copy else "K")

    def crop(self, box: Window) -> "BandImage":
        """Return the window `box`, which must lie inside the image."""
        return BandImage(self.pixels[box[1] : box[3], box[0] : box[2]])

    def resize(
        self,
        size: tuple[int, int],
        resample: Image.Resampling = Image.Resampling.BILINEAR,
        box: Region | None = None,
        reducing_gap: float | None = None,
    ) -> "BandImage":
        """Resize the image, or its region `box`, to `size` (width, height), as Pillow does."""
        window, region = source_window(box or (0, 0, *self.size), size, self.size)
        bands = [
            Image.fromarray(np.ascontiguousarray(band)).resize(size, resample, region, reducing_gap)
            for band in np.moveaxis(self.crop(window).pixels, 2, 0)
        ]
        return BandImage(np.stack([np.asarray(band) for band in bands], axis=2), self.info)

    def transpose(self, method: Image.Transpose) -> "BandImage":
        """Flip the image, or mirror it in its diagonal."""
        views = {
            Image.Transpose.FLIP_LEFT_RIGHT: self.pixels[:, ::-1],
            Image.Transpose.FLIP_TOP_BOTTOM: self.pixels[::-1],
            Image.Transpose.TRANSPOSE: self.pixels.swapaxes(0, 1),
        }
        return BandImage(views[method])

    def to_rgb(self) -> Image.Image:
        """Return a picture: one band in grey, two in magenta and green, or else the first three."""
        shown = self.pixels[:, :, np.arange(3) % self.pixels.shape[2]]
        return Image.fromarray((shown * 255 + 0.5).clip(0, 255).astype(np.uint8))


LoadedImage = Image.Image | BandImage


def from_pixels(pixels: np.ndarray) -> LoadedImage:
    """Undo `np.asarray` of an image: uint8 [H, W, 3] is RGB, and floats are bands."""
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else BandImage(pixels)


def as_rgb(image: LoadedImage) -> Image.Image:
    """Return `image` as a picture to look at."""
    return image.to_rgb() if isinstance(image, BandImage) else image


def add_note(image: Any, what: str, fix: str) -> None:
    """Note what reading `image` left out or guessed, as a plural that `Notices` can count."""
    image.info[NOTES] = image.info.get(NOTES, {}) | {what: fix}


def source_window(
    box: Region, size: tuple[int, int], image_size: tuple[int, int]
) -> tuple[Window, Region]:
    """Return the window of pixels that resizing `box` to `size` reads, and `box` inside it."""
    reach_x, reach_y = (2 * max(1, (box[axis + 2] - box[axis]) / size[axis]) for axis in (0, 1))
    x1, y1 = max(0, math.floor(box[0] - reach_x)), max(0, math.floor(box[1] - reach_y))
    x2 = min(image_size[0], math.ceil(box[2] + reach_x))
    y2 = min(image_size[1], math.ceil(box[3] + reach_y))
    return (x1, y1, x2, y2), (box[0] - x1, box[1] - y1, box[2] - x1, box[3] - y1)
