"""Decodes image files, in the same way for training, evaluation, prediction and export.

Sizes are (height, width), except in calls to Pillow.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from detkit.errors import InputError, first_line
from detkit.images.levels import to_rgb
from detkit.images.orientation import StoredSize, read_orientation, turn_upright
from detkit.images.png_metadata import without_large_metadata
from detkit.images.size_guard import load_unguarded, open_unguarded
from detkit.structures import Size

MAX_PIXELS = 1 << 30
SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .gif .avif .ppm .pgm .jp2".split()  # noqa: SIM905
)
# Pillow passes some other formats to external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000")


class DamagedImage(InputError):
    """An image is missing or cannot be decoded."""


class Header(NamedTuple):
    """What an image's header says about its geometry."""

    size: Size  # after EXIF rotation
    orientation: int  # EXIF's: 1 is upright, and from 5 up the sides are swapped


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as file:
            image = open_unguarded(without_large_metadata(file), _FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except FileNotFoundError:
        raise DamagedImage(f"{path}: there is no such image.") from None
    except Exception as error:  # each decoder has errors of its own
        raise DamagedImage(f"{path} cannot be read as an image: {first_line(error)}.") from error


def _header(image: Image.Image) -> Header:
    # Pillow rotates a TIFF by itself, and would decode a whole PNG to look for late EXIF data.
    has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    orientation = read_orientation(image) if has_exif else 1
    return Header(image.size if orientation >= 5 else image.size[::-1], orientation)


def read_header(path: Path) -> Header:
    """Return an image's size and EXIF orientation, without decoding its pixels."""
    with _opened(path) as image:
        return _header(image)


def read_image(
    path: Path, white_level: float | None, frame: Size | None = None, min_size: Size | None = None
) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF orientation applied.

    Args:
        white_level: The value of a high-bit-depth image that becomes 255; see `to_uint8`.
        frame: The size that its labels refer to. If that is the shape of the stored pixels, or a
            `StoredSize`, the labelling tool ignored EXIF, so it is ignored here too.
        min_size: The image may be decoded at a reduced size, but not below this one.

    Raises:
        DamagedImage: The file is missing, too large, or cannot be decoded.
    """
    with _opened(path) as image:
        size, orientation = _header(image)
        is_swapped = frame and (size[0] - size[1]) * (frame[0] - frame[1]) < 0
        if isinstance(frame, StoredSize) or (is_swapped and orientation >= 5):
            orientation = 1
        if min_size:
            image.draft(None, min_size if orientation >= 5 else min_size[::-1])
        load_unguarded(image)
        return to_rgb(turn_upright(image, orientation), white_level)
