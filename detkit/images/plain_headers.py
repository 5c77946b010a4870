"""Reads the size of an upright JPEG or PNG in a fraction of the time that Pillow takes.

Labels that are fractions need the size of every image. Whatever is unusual is left to Pillow.
"""

import re
import struct
from typing import BinaryIO

from detkit.structures import Size

_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # JPEG's baseline, extended and progressive
_SKIPPED = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables and metadata
_APP1, _MAX_SEGMENTS = 0xFFE1, 100
# An orientation other than 1: EXIF's entry in either byte order, or XMP's.
_TURNED = re.compile(
    rb"\x01\x12\0(?!\x03\0\0\0\x01\0\x01)|\x12\x01(?!\x03\0\x01\0\0\0\x01\0).\0"
    rb'|tiff:Orientation(="|>)[2-8]',
    re.DOTALL,
)


def plain_size(path: str) -> Size | None:
    """Return an image's height and width, or None if it is not surely an upright JPEG or PNG."""
    try:
        with open(path, "rb", 4096) as file:  # noqa: PTH123 (pathlib is slow)
            size = _jpeg_size(file) if file.read(2) == b"\xff\xd8" else _png_size(file)
    except (OSError, ValueError, struct.error):
        return None
    return size if size and 0 < min(size) <= max(size) <= 1 << 15 else None


def _jpeg_size(file: BinaryIO) -> Size | None:
    size = None
    for _ in range(_MAX_SEGMENTS):
        marker, length = struct.unpack(">HH", file.read(4))
        if marker == 0xFFDA:  # the pixels start
            return size
        if length < 2 or not (marker in _SKIPPED or marker in _FRAMES):
            return None
        content = file.read(length - 2)
        if marker in _FRAMES:
            size = struct.unpack_from(">HH", content, 1) if content[:1] == b"\x08" else None
        elif marker == _APP1 and _TURNED.search(content):
            return None
    return None


def _png_size(file: BinaryIO) -> Size | None:
    file.seek(0)
    head, has_pixels, _ = file.read(4096).partition(b"IDAT")
    if not (head.startswith(_PNG) and has_pixels) or b"exif" in head.lower():
        return None
    width, height = struct.unpack_from(">II", head, len(_PNG))
    return height, width
