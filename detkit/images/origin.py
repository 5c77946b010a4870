"""The way back from a result to its image, which never keeps many images in memory."""

import collections
import io
import threading
import weakref
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from detkit.errors import InputError
from detkit.images.arrays import ImageLike
from detkit.images.parts import ImagePart
from detkit.utils.files import stamp, user_path

MAX_KEPT_BYTES = 256 << 20

_kept: collections.OrderedDict[weakref.ref["Origin"], int] = collections.OrderedDict()  # bytes
_lock = threading.Lock()


class Origin:
    """An image's file, or else the image itself for as long as it is among the latest."""

    def __init__(self, image: ImageLike | None) -> None:
        self._image: Any = (
            user_path(image).absolute() if isinstance(image, str | PathLike) else image
        )
        self.path: Path | None = self._image if isinstance(self._image, Path) else None
        self._stamp = self.path and stamp(ImagePart.parse(self.path).path)
        if self.path is None:
            self._make_room()

    def _make_room(self) -> None:
        with _lock:
            for reference in [own for own in _kept if own() is None]:
                del _kept[reference]
            _kept[weakref.ref(self)] = max(_size(self._image), 1 << 18)  # so there are few
            while sum(_kept.values()) > MAX_KEPT_BYTES and len(_kept) > 1:
                if oldest := _kept.popitem(last=False)[0]():
                    oldest._image = None

    def get(self) -> ImageLike:
        """Return the image. Raises an `InputError` if it can no longer be had."""
        if self.path and stamp(ImagePart.parse(self.path).path) != self._stamp:
            raise InputError(f"{self.path} has changed or gone since it was predicted.")
        if (image := self._image) is None:
            raise InputError("The prediction no longer holds its image.")
        return image

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_image": self.path}


def _size(image: Any) -> int:
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    if isinstance(image, io.BytesIO):
        return len(image.getvalue())
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
