"""Decompresses a TIFF's tiles or strips with Pillow's libtiff, where imagecodecs is missing."""

import functools
import io
import struct

from PIL import TiffImagePlugin
from tifffile import COMPRESSION

from detkit.images.size_guard import load_unguarded

# These compress plain bytes, whatever the bands and their depth.
IN_PILLOW = (COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD)
IN_TIFFFILE = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.LZMA)


@functools.cache
def has_imagecodecs() -> bool:
    """Return whether the `tiff` extra is installed."""
    try:
        import imagecodecs  # noqa: F401
    except ImportError:
        return False
    return True


def decompress(data: bytes, compression: int, rows: int, row_bytes: int) -> bytes:
    """Return a segment's bytes, by handing it to Pillow as the one strip of a grey image."""
    tags = {
        TiffImagePlugin.IMAGEWIDTH: row_bytes,
        TiffImagePlugin.IMAGELENGTH: rows,
        TiffImagePlugin.BITSPERSAMPLE: 8,
        TiffImagePlugin.COMPRESSION: compression,
        TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 1,
        TiffImagePlugin.STRIPOFFSETS: 8,
        TiffImagePlugin.STRIPBYTECOUNTS: len(data),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    file = header + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    image = TiffImagePlugin.TiffImageFile(io.BytesIO(file))
    load_unguarded(image)
    return image.tobytes()
