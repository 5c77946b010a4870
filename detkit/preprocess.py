"""Decoding and resizing: one rule for training, evaluation, prediction and export.

Sizes are (height, width) everywhere but in calls to Pillow.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from detkit.errors import InputError, first_line
from detkit.settings import PreprocessSettings

Size = tuple[int, int]

MAX_PIXELS = 1 << 30
SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .gif .avif .ppm .pgm .jp2".split()  # noqa: SIM905
)
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000")


class DamagedImage(InputError):
    """An image that is missing or cannot be decoded."""


class Header(NamedTuple):
    size: Size  # as a viewer shows it
    orientation: int  # EXIF's: 1 is upright, and from 5 up the sides are swapped


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    guard, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # too low for slides
    try:
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except FileNotFoundError:
        raise DamagedImage(f"{path}: there is no such image.") from None
    except Exception as error:  # each decoder has errors of its own
        raise DamagedImage(f"{path} cannot be read as an image: {first_line(error)}.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = guard


def _header(image: Image.Image) -> Header:
    # Pillow turns a TIFF by itself, and would decode a whole PNG to look for late EXIF data.
    has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    orientation = orientation if orientation in range(2, 9) else 1
    return Header(image.size if orientation >= 5 else image.size[::-1], orientation)


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        return _header(image)


def read_image(
    path: Path, white_level: float | None, frame: Size | None = None, enough: Size | None = None
) -> Image.Image:
    """The image in 8-bit RGB, turned as a viewer shows it.

    Args:
        frame: The size that its labels refer to. If that is the shape of the pixels as they are
            stored, the labelling tool ignored EXIF, and so does this.
        enough: The image may be decoded at a reduced size, but not below this one.
    """
    with _opened(path) as image:
        size, orientation = _header(image)
        if frame and orientation >= 5 and (size[0] - size[1]) * (frame[0] - frame[1]) < 0:
            orientation = 1
        if enough:
            image.draft(None, enough if orientation >= 5 else enough[::-1])
        image.load()
        if orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image, white_level)


def to_rgb(image: Image.Image, white_level: float | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which `convert` would clip
        image = Image.fromarray(to_bytes(np.asarray(image), white_level))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():  # else the fourth channel is mere padding
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bytes(values: np.ndarray, white_level: float | None) -> np.ndarray:
    """Scales deep or floating-point pixels so that `white_level` becomes 255.

    Without a level, white is the top of the least common depth that holds every value: cameras
    of 10 to 14 bits save 16-bit files, which would otherwise come out nearly black.
    """
    is_float = values.dtype.kind in "fb"
    values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if white_level is None:
        if low < -0.1 * high:  # signed data, and not just the ringing of a filter
            values, white_level = values - low, max(high - low, 1e-12)
        elif is_float and high <= 1.1:
            white_level = 1
        else:
            white_level = next((2**n - 1 for n in (8, 10, 12, 14, 16) if high < 2**n), high)
    return (values * (255 / white_level) + 0.5).clip(0, 255).astype(np.uint8)


def resize_factor(sizes: np.ndarray, settings: PreprocessSettings, scale: float = 1) -> np.ndarray:
    """[...]: by how much images of `sizes` [..., 2] grow. `scale` multiplies the short side."""
    if settings.short_side is None:
        return np.full(sizes.shape[:-1], float(scale))
    factor = settings.short_side * scale / sizes.min(-1)
    return np.minimum(factor, (settings.max_long_side or np.inf) / sizes.max(-1))


def resized_size(size: Size, settings: PreprocessSettings, scale: float = 1) -> Size:
    return scaled_size(size, float(resize_factor(np.array(size), settings, scale)))


def scaled_size(size: Size, factor: float) -> Size:
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


def to_tensor(image: Image.Image) -> Tensor:
    """uint8 [3, H, W], with the channels last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def input_size(size: Size, settings: PreprocessSettings) -> Size:
    """The size that `resize` gives an image of `size`."""
    if settings.resize != "plain":
        return resized_size(size, settings)
    factor = float(resize_factor(np.array(size), settings))
    return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


def resize(image: Image.Image, settings: PreprocessSettings) -> Tensor:
    """[3, h, w]: an RGB image as the model is to see it.

    Bytes, or floats from 0 to 1 under `preprocess.resize=plain`, whose values are never rounded.
    """
    height, width = input_size((image.height, image.width), settings)
    if settings.resize == "plain":
        pixels = to_tensor(image)[None] / 255
        return torch.nn.functional.interpolate(pixels, (height, width), mode="bilinear")[0]
    return to_tensor(image.resize((width, height), Image.Resampling.BILINEAR))
