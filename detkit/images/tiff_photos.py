"""Recognises a small TIFF of one plain 8-bit page, which Pillow reads sooner than tifffile."""

import contextlib
import struct
from typing import BinaryIO

from PIL import ImageFile
from PIL import TiffImagePlugin as Tags

from detkit.images.size_guard import open_unguarded
from detkit.images.tiff import GDAL_NO_DATA

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}


def open_photo(file: BinaryIO, max_values: int) -> ImageFile.ImageFile | None:
    """Return Pillow's image of such a TIFF, or None for any other file."""
    with contextlib.suppress(ValueError, OSError, KeyError, struct.error):
        tags = _tags_of_only_page(file)
        bands = tags.get(Tags.SAMPLESPERPIXEL, 1)
        if bands not in (1, 3) or tags.get(Tags.PLANAR_CONFIGURATION, 1) != 1:
            return None
        if (
            GDAL_NO_DATA in tags
            or tags[Tags.IMAGEWIDTH] * tags[Tags.IMAGELENGTH] * bands > max_values
        ):
            return None
        file.seek(0)
        image = open_unguarded(file, ["TIFF"])
        assert isinstance(image, Tags.TiffImageFile)
        # A large stack lists only its first page, and says so in its description.
        text = str(image.tag_v2.get(Tags.IMAGEDESCRIPTION))
        is_stack = any(word in text for word in ("images=", "truncated", "<OME"))
        is_8_bit = image.tag_v2[Tags.BITSPERSAMPLE][0] == 8 and tags.get(Tags.SAMPLEFORMAT) != 2
        if image.mode in ("L", "RGB") and is_8_bit and not is_stack:
            return image
    return None


def _tags_of_only_page(file: BinaryIO) -> dict[int, int]:
    """Return each tag's short or long value, or its offset; none if there are more pages."""
    file.seek(0)
    order = _BYTE_ORDERS[file.read(4)]
    file.seek(*struct.unpack(f"{order}I", file.read(4)))
    (count,) = struct.unpack(f"{order}H", file.read(2))
    entries = struct.iter_unpack(f"{order}HH4x4s", file.read(12 * count))
    if any(file.read(4)):
        return {}
    return {
        tag: struct.unpack_from(order + ("H" if kind == 3 else "I"), value)[0]
        for tag, kind, value in entries
    }
