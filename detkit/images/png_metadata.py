"""Leaves out PNG metadata that Pillow refuses for its size, such as a scanner's colour profile.

Pillow's limit is one setting for the whole process, so it is not raised.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from PIL import PngImagePlugin

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COMPRESSED = (b"iCCP", b"zTXt", b"iTXt")
_MAX_RATIO = 1032  # of deflate


def without_large_metadata(file: BinaryIO) -> BinaryIO:
    """Return `file` at its start, or a copy of a PNG without its oversized metadata chunks."""
    large = list(_large_chunks(file)) if file.read(8) == _SIGNATURE else []
    file.seek(0)
    if not large:
        return file
    parts = []
    for start, end in large:
        parts.append(file.read(start - file.tell()))
        file.seek(end)
    return io.BytesIO(b"".join([*parts, file.read()]))


def _large_chunks(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each chunk that inflates past Pillow's limit."""
    limit, start = PngImagePlugin.MAX_TEXT_CHUNK, file.tell()
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            return
        end = start + length + 12  # with the length, the kind and the checksum
        is_candidate = kind in _COMPRESSED and length * _MAX_RATIO > limit
        if is_candidate and (length > limit or _inflates_past(kind, file.read(length), limit)):
            yield start, end
        start = file.seek(end)


def _inflates_past(kind: bytes, data: bytes, limit: int) -> bool:
    # A keyword and a method come first; in iTXt also a flag, a language and a translation.
    data = data.partition(b"\0")[2]
    data = data[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else data[1:]
    try:
        return len(zlib.decompressobj().decompress(data, limit)) == limit
    except zlib.error:
        return False
