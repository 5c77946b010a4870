"""EXIF orientation: reads it, and turns an image upright."""

import struct

import numpy as np
from PIL import ExifTags, Image

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HOLD_ORIENTATION = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


class StoredSize(tuple[int, int]):
    """A height and width that refer to an image's stored pixels, whatever its EXIF orientation.

    A plain size cannot say that of a square image, a flip or a half turn.
    """


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. Unreadable EXIF gives 1, as in image viewers."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(orientation) if orientation in range(2, 9) else 1


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` as it is displayed with this EXIF orientation.

    Pillow's `exif_transpose` writes all tags again, and fails on those of an unexpected type.
    """
    if orientation == 1:
        return image
    turned = image.transpose(_TRANSPOSES[orientation])
    turned.info = {key: value for key, value in image.info.items() if key not in _HOLD_ORIENTATION}
    return turned


def turn_array_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return `values` [H, W, C] as they are displayed with this EXIF orientation."""
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if down else 1, :: -1 if across else 1]
