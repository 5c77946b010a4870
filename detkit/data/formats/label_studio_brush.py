"""Decodes Label Studio's brush masks, which are a bit-packed RLE of the image's RGBA bytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from detkit.data.formats.json_file import as_number
from detkit.data.formats.label_files import items_of
from detkit.data.formats.shapes import check_mask_size
from detkit.structures import Size

_OPAQUE = 128  # strokes have soft edges


def decode_brush(rle: Any, size: Size) -> np.ndarray:
    """Return the painted pixels, bool [H, W]. Raises ValueError if `rle` is not of that size."""
    check_mask_size(*size)
    values = np.array([as_number(value) for value in items_of(rle)])
    if not np.isin(values, np.arange(256)).all():
        raise ValueError("its RLE is not a list of bytes")
    data = values.astype(np.uint8).tobytes()
    if int.from_bytes(data[:4]) != 4 * size[0] * size[1]:
        raise ValueError("its RLE is not of an image of {1} x {0} pixels".format(*size))
    try:
        ends, values = np.array(list(_runs(data))).T
    except IndexError:
        raise ValueError("its RLE is cut short") from None
    pixels = np.diff((ends // 4).clip(max=size[0] * size[1]), prepend=0)  # alpha is the 4th byte
    # Scripts that import masks paint with any value, such as 1.
    threshold = min(_OPAQUE, max(values[pixels > 0].max(), 1))
    return np.repeat(values >= threshold, pixels).reshape(size)


def _runs(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the end and the value of each run.

    The header holds the count of values, their width, and four widths for a run's length. A run is
    a flag, which width it uses, its length less one, and one value or, without the flag, all.
    """
    position = 0

    def take(width: int) -> int:
        nonlocal position
        first, position = position, position + width
        last = (position + 7) // 8
        if last > len(data):
            raise IndexError
        return int.from_bytes(data[first // 8 : last]) >> (-position % 8) & ((1 << width) - 1)

    total, value_width = take(32), take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]
    end = 0
    while end < total:
        is_repeat, length = take(1), take(length_widths[take(2)]) + 1
        for _ in range(1 if is_repeat else length):
            end += length if is_repeat else 1
            yield end, take(value_width)
