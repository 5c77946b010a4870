"""Opens images past Pillow's size guard, which is too low for whole slides.

The guard is one setting for the whole process, and a host may rely on it in other threads. So
these functions go around it, and their caller checks the size itself.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from PIL import Image, ImageFile, TiffImagePlugin

from detkit.utils.shared import shared


def open_unguarded(file: BinaryIO, formats: Sequence[str]) -> ImageFile.ImageFile:
    """Read an image's header as `Image.open` does, if it has one of Pillow's `formats`."""
    Image.init()
    prefix = file.read(16)
    for factory, accepts in (Image.OPEN[name] for name in formats if name in Image.OPEN):
        # A text says that this Pillow was built without the format.
        if accepts and (verdict := accepts(prefix)) and not isinstance(verdict, str):
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
                file.seek(0)
                try:
                    return factory(file, "")
                except Image.DecompressionBombError:  # WebP's header reader asks the guard itself
                    file.seek(0)
                    with _guard_lifted():
                        return factory(file, "")
    raise ValueError("its format is unknown, or its header is damaged")


def load_unguarded(image: Image.Image) -> None:
    """Decode the pixels of an image from `open_unguarded`."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # it would ask the guard, then allocate
        stored = image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        image.im = Image.new(image.mode, stored, None).im
    image.load()


@shared
@contextlib.contextmanager
def _guard_lifted() -> Iterator[None]:
    guard, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = guard
