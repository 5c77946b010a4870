"""An image's raw values, and their conversion to what a model takes: colour, or scaled bands."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from detkit.config import schema
from detkit.config.schema import PreprocessSettings
from detkit.errors import InputError
from detkit.images.bands import NO_DATA, NOTE, BandImage, LoadedImage
from detkit.images.levels import to_rgb, to_uint8


class WrongBands(InputError):
    """An image lacks the bands that the model takes. The message follows the image's name."""


class Raster(NamedTuple):
    """An image's values as they are stored."""

    values: np.ndarray  # [H, W, C]
    has_alpha: bool = False  # the last band is tagged as alpha, rightly or not
    no_data: float | None = None
    is_stack: bool = False  # its bands are pages
    is_premultiplied: bool = False
    is_georeferenced: bool = False

    @property
    def is_transparent(self) -> bool:
        """Whether the last band really is alpha. Many writers tag infrared as that."""
        if not self.has_alpha or self.values.shape[2] not in (2, 4):
            return False
        alpha = self.values[:, :, -1]
        opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
        is_opaque = (alpha == opaque) | (alpha == 255) if opaque > 255 else alpha == opaque
        return bool(2 * np.count_nonzero(is_opaque) >= np.count_nonzero(alpha))

    def without_data(self) -> np.ndarray:
        """Return bool [H, W, C]: the values that are no-data, not finite, or wholly transparent."""
        missing = ~np.isfinite(self.values)
        if self.no_data is not None:
            with np.errstate(over="ignore"):
                missing |= self.values == self.no_data
        if self.is_georeferenced and self.is_transparent:
            transparent = self.values[:, :, -1:] == 0
            missing |= transparent
            missing[:, :, -1] = missing[:, :, :-1].all(2)
        return missing


def from_pillow(image: Image.Image) -> Raster:
    """Return the values of a PIL image. Palettes and inks become colours."""
    if not image.mode.startswith(("I", "F")) and image.mode not in ("L", "RGB", "RGBA"):
        image = to_rgb(image, None)
    values = np.asarray(image)
    return Raster(values.reshape(*values.shape[:2], -1), image.mode == "RGBA")


def convert(raster: Raster, settings: PreprocessSettings | None) -> LoadedImage:
    """Return `raster` as the model of `settings` takes it; without any, as some RGB picture.

    Raises:
        WrongBands: It does not have the bands that `settings` ask for.
    """
    can_lack_data = raster.no_data is not None or raster.is_georeferenced
    missing = raster.without_data() if can_lack_data or raster.values.dtype.kind == "f" else None
    image: LoadedImage
    if settings and (settings.levels or settings.bands):
        values = _chosen_bands(raster, settings)
        if settings.levels:
            image = BandImage(apply_levels(values, settings.levels))
            if missing is not None:
                image.pixels[missing[:, :, settings.band_indices]] = 0
        else:
            image = _to_colour(Raster(values), settings)
    else:
        image = _to_colour(raster, settings)
    if missing is not None and (no_data := missing.all(2)).any():
        image.info[NO_DATA] = no_data
    return image


def apply_levels(values: np.ndarray, levels: list[list[float]]) -> np.ndarray:
    """Scale `values` [H, W, C] to float32 from 0 at each band's black to 1 at its white."""
    black, white = np.array(levels).T
    with np.errstate(over="ignore"):
        pixels = np.subtract(values, black.astype(np.float32), dtype=np.float32, order="C")
        pixels /= (white - black).astype(np.float32)
    return np.fmin(np.fmax(pixels, 0, out=pixels), 1, out=pixels)  # which makes NaN black


def undo_levels(pixels: np.ndarray, settings: PreprocessSettings) -> np.ndarray:
    """Return float32 values [H, W, `input_bands`] that `convert` turns into `pixels`."""
    black, white = np.array(settings.levels).T
    values = np.zeros((*pixels.shape[:2], settings.input_bands), np.float32)
    values[:, :, settings.band_indices] = black + pixels * (white - black)
    return values


def _chosen_bands(raster: Raster, settings: PreprocessSettings) -> np.ndarray:
    count, indices = raster.values.shape[2], settings.band_indices
    expected = settings.band_count or (None if settings.bands else len(indices))
    if expected not in (None, count, count - raster.has_alpha):
        raise WrongBands(
            f"has {_bands(count)}, but the model takes images of {_bands(expected or 0)}. To use "
            "it all the same, set preprocess.band_count and preprocess.bands."
        )
    if max(indices) >= count:
        raise WrongBands(
            f"has {_bands(count)}, too few for preprocess.bands={schema.show(settings.bands)}."
        )
    return raster.values if indices == list(range(count)) else raster.values[:, :, indices]


def _bands(count: int) -> str:
    return f"{count} band{'s' * (count != 1)}"


def _to_colour(raster: Raster, settings: PreprocessSettings | None) -> Image.Image:
    """Return 8-bit RGB, by `preprocess.white_level` or else by each image's own bit depth."""
    values, count = raster.values, raster.values.shape[2]
    white_level, is_transparent = settings and settings.white_level, raster.is_transparent
    if not is_transparent:
        if settings and not (raster.is_stack or count in (1, 3, 4)):
            raise WrongBands(
                f"has {count} bands, but the model takes colour or grey. Choose one band or "
                "three, as in preprocess.bands=[3,2,1]."
            )
        values = values[:, :, : 1 if raster.is_stack or count < 3 else 3]
    if values.dtype != np.uint8:
        shades = values[:, :, :-1] if is_transparent else values
        is_full_colour = values.dtype == np.uint16 and count > 2 and shades.max() >= 2**14
        is_shifted = is_full_colour and not white_level and not raster.is_stack
        shades = (shades >> 8).astype(np.uint8) if is_shifted else to_uint8(shades, white_level)
        values = np.dstack([shades, to_uint8(values[:, :, -1], None)]) if is_transparent else shades
    image = Image.fromarray(
        np.ascontiguousarray(values[:, :, 0] if values.shape[2] == 1 else values)
    )
    if is_transparent and raster.is_premultiplied and image.mode == "RGBA":
        image = Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA")
    image = to_rgb(image, None)
    if values.shape[2] < count:
        image.info[NOTE] = (
            f"Images of which the model takes only {_bands(values.shape[2])} of {count}",
            "preprocess.bands chooses others, as in preprocess.bands=[2].",
        )
    return image
