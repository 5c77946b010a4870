"""Converts the images that Python callers pass (files, PIL images, arrays, tensors) for a model."""

import inspect
import io
import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image
from torch import Tensor

from detkit.config.schema import PreprocessSettings
from detkit.errors import InputError
from detkit.images.bands import LoadedImage
from detkit.images.decoding import open_image, open_values
from detkit.images.levels import to_rgb, to_uint8
from detkit.images.orientation import read_orientation, turn_upright
from detkit.images.parts import Window
from detkit.images.rasters import Raster, WrongBands, convert, from_pillow
from detkit.images.windowed import AnyImage
from detkit.utils.files import user_path

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | Tensor


def as_image(image: ImageLike, settings: PreprocessSettings) -> AnyImage:
    """Return `image` as the model of `settings` takes it, with its EXIF rotation applied."""
    white_level, takes_bands = settings.white_level, settings.bands or settings.levels
    if isinstance(image, str | os.PathLike):
        return open_image(user_path(image), settings)
    if isinstance(image, bytes) or hasattr(image, "read"):
        return open_image(_copy_of(image), settings)
    if isinstance(image, Image.Image):
        image = _upright(image)
        return _convert(from_pillow(image), settings) if takes_bands else to_rgb(image, white_level)
    if not isinstance(image, np.ndarray | Tensor):
        kind = type(image).__name__
        raise InputError(f"An image must be a file, a PIL image, an array or a tensor, not {kind}.")
    if takes_bands:
        return _convert(Raster(_bands_last(image, settings)), settings)
    return to_rgb(_from_array(image, white_level), white_level)


def as_values(image: ImageLike, settings: PreprocessSettings) -> Callable[[Window], Raster]:
    """Return a function that gives the raw values in a window of what `as_image` returns."""
    if isinstance(image, str | os.PathLike):
        return open_values(user_path(image), settings)
    if isinstance(image, Image.Image):
        return from_pillow(_upright(image)).crop
    if isinstance(image, np.ndarray | Tensor):
        return Raster(_bands_last(image, settings)).crop
    return open_values(_copy_of(image), settings)


def snapshot(image: ImageLike) -> ImageLike:
    """Return a copy of `image` that its owner can neither change nor close. A path stays one."""
    if isinstance(image, Tensor):
        return image.detach().to("cpu", copy=True)
    if isinstance(image, Image.Image):
        return _upright(image)
    if isinstance(image, np.ndarray):
        return image.copy()
    return _copy_of(image) if hasattr(image, "read") else image


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a TIFF turns itself upright here
    return turn_upright(image.copy(), read_orientation(image))


def _convert(raster: Raster, settings: PreprocessSettings) -> LoadedImage:
    try:
        return convert(raster, settings)
    except WrongBands as error:
        raise InputError(f"The image {error}") from None


class _Upload(io.BytesIO):
    """The content of an open file, which reads as that file's name in messages."""

    name = "The file object"

    def open(self, mode: str) -> "_Upload":
        return self

    def __str__(self) -> str:
        return self.name


def _copy_of(file: Any) -> Any:
    """Read a whole file object, even one that has been read before, and put its position back."""
    if isinstance(file, bytes):
        return _Upload(file)
    if inspect.iscoroutinefunction(file.read) or isinstance(file, io.TextIOBase):
        raise InputError("An image file must be open in binary mode. Give its bytes instead.")
    if getattr(file, "closed", False):
        raise InputError("The image's file object is closed.")
    position = file.tell() if getattr(file, "seekable", bool)() else None
    if position is not None:
        file.seek(0)
    copy = _Upload(file.read())
    if position is not None:
        file.seek(position)
    copy.name = str(getattr(file, "filename", None) or getattr(file, "name", None) or copy.name)
    return copy


def _layout(image: np.ndarray | Tensor) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the values, and the two axes that may be the bands, the likelier first."""
    if isinstance(image, Tensor):
        pixels = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    else:
        pixels = image
    # If the layout is ambiguous, a tensor is taken as channels-first and an array as channels-last.
    axes = (0, 2) if isinstance(image, Tensor) and image.ndim == 3 else (2, 0)
    return pixels[:, :, None] if pixels.ndim == 2 else pixels, axes


def _bands_last(image: np.ndarray | Tensor, settings: PreprocessSettings) -> np.ndarray:
    pixels, axes = _layout(image)
    if pixels.ndim != 3 or pixels.size == 0 or pixels.dtype.kind not in "biuf":
        raise InputError(
            f"An image must be a numeric [H, W], [H, W, C] or [C, H, W], not {image.dtype} "
            f"{list(image.shape)}."
        )
    axis = min(axes, key=lambda a: (pixels.shape[a] != settings.band_count, pixels.shape[a]))
    return np.moveaxis(pixels, axis, 2)


def _from_array(image: np.ndarray | Tensor, white_level: float | None) -> Image.Image:
    pixels, axes = _layout(image)
    axis = next(
        (axis for axis in axes if pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4)), None
    )
    if axis is None or pixels.size == 0 or pixels.dtype.kind not in "biuf":
        raise InputError(
            f"An image must be a numeric [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, "
            f"not {image.dtype} {list(image.shape)}."
        )
    if pixels.dtype.kind == "f" and white_level is None and _is_standardised(pixels):
        raise InputError(
            f"The image's values go down to {np.nanmin(pixels):.2f}, so it seems to be normalised "
            "already. Give floats from 0 to 1; the model normalises them itself."
        )
    pixels = np.moveaxis(pixels, axis, 2)
    pixels = pixels if pixels.dtype == np.uint8 else to_uint8(pixels, white_level)
    return Image.fromarray(
        np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    )


def _is_standardised(pixels: np.ndarray) -> bool:
    """Whether floats look as if a mean had been subtracted, and a deviation divided out."""
    return bool((pixels < -0.25).mean() > 0.05 and not (np.abs(pixels) > 10).any())
