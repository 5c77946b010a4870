"""An image's raw values, and their conversion to what a model takes: colour, or scaled bands."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from detkit.config import schema
from detkit.config.schema import PreprocessSettings
from detkit.errors import InputError
from detkit.images.bands import NO_DATA, BandImage, LoadedImage, add_note
from detkit.images.levels import to_rgb, to_uint8
from detkit.images.parts import Window

_DARK = 1 / 15  # above what 8 bits come to under the levels of 12
_MIN_JUDGED_PIXELS = 32 * 32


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
    masked: np.ndarray | None = None  # bool [H, W]: where the file's own mask says no-data

    @property
    def is_transparent(self) -> bool:
        """Whether the last band really is alpha. Many writers tag infrared as that."""
        if not self.has_alpha or self.values.shape[2] not in (2, 4):
            return False
        alpha = self.values[:, :, -1]
        opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
        is_opaque = (alpha == opaque) | (alpha == 255) if opaque > 255 else alpha == opaque
        return bool(2 * np.count_nonzero(is_opaque) >= np.count_nonzero(alpha))

    @property
    def can_lack_data(self) -> bool:
        """Whether `without_data` may find anything."""
        is_marked = self.no_data is not None or self.masked is not None
        return (
            is_marked or self.values.dtype.kind == "f" or (self.is_georeferenced and self.has_alpha)
        )

    def crop(self, box: Window) -> "Raster":
        """Return the window `box`, which must lie inside the image."""
        window = np.s_[box[1] : box[3], box[0] : box[2]]
        masked = None if self.masked is None else self.masked[window]
        return self._replace(values=self.values[window], masked=masked)

    def without_data(self) -> np.ndarray:
        """Return bool [H, W, C]: the values that are no-data, masked, or not finite.

        In a georeferenced raster, so are those that are wholly transparent.
        """
        missing = ~np.isfinite(self.values)
        if self.no_data is not None:
            with np.errstate(over="ignore"):
                missing |= self.values == self.no_data
        if self.masked is not None:
            missing |= self.masked[:, :, None]
        if self.is_georeferenced and self.is_transparent:
            missing |= self.values[:, :, -1:] == 0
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
    if settings and settings.decoding == "pillow" and not (settings.levels or settings.bands):
        return _as_pillow_does(raster, settings)
    if settings and raster.values.shape[2] in (settings.band_count, *(settings.bands or ())):
        raster = raster._replace(has_alpha=False)  # even where one window looks like it
    missing = raster.without_data() if raster.can_lack_data else None
    image: LoadedImage
    if settings and settings.levels:
        bands = _chosen_bands(raster, settings)
        image = BandImage(apply_levels(raster.values[:, :, bands], settings.levels))
        if missing is not None:
            image.pixels[missing[:, :, bands]] = 0
    else:
        if missing is not None and raster.values.dtype != np.uint8:  # or it would set the scale
            raster = raster._replace(values=np.where(missing, 0, raster.values))
        if settings and settings.bands:
            raster = Raster(raster.values[:, :, _chosen_bands(raster, settings)])
        image = _to_colour(raster, settings)
    if missing is not None and missing.any() and (no_data := missing.all(2)).any():
        image.info[NO_DATA] = no_data
    elif isinstance(image, BandImage) and _is_out_of_range(image.pixels):
        add_note(
            image,
            "Images that are all black or all white under preprocess.levels",
            "Unless they are blank, they are not on the scale of the training images' raw values.",
        )
    return image


def _is_out_of_range(pixels: np.ndarray) -> bool:
    is_large = pixels.shape[0] * pixels.shape[1] >= _MIN_JUDGED_PIXELS
    return is_large and bool(pixels.max() < _DARK or pixels.min() == 1)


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


def _chosen_bands(raster: Raster, settings: PreprocessSettings) -> list[int] | slice:
    """Return the index of the bands that the model takes."""
    count, indices = raster.values.shape[2], settings.band_indices
    if count == 1 and len(indices) == 3 and not (settings.bands or settings.band_count):
        return [0, 0, 0]  # grey, for a model of colour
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
    return slice(None) if indices == list(range(count)) else indices  # a slice copies nothing


def _bands(count: int) -> str:
    return f"{count} band{'s' * (count != 1)}"


def _to_colour(raster: Raster, settings: PreprocessSettings | None) -> Image.Image:
    """Return 8-bit RGB, by `preprocess.white_level` or else by the image's own bit depth."""
    values, count = raster.values, raster.values.shape[2]
    white_level, is_transparent = settings.white_level if settings else None, raster.is_transparent
    if settings and count > 4 and not raster.is_stack:
        raise WrongBands(
            f"has {count} bands, but the model takes colour or grey. Choose one band or three, as "
            "in preprocess.bands=[3,2,1]."
        )
    shades = values[:, :, :-1] if is_transparent else values[:, :, :3]
    if is_deep := values.dtype != np.uint8:
        shades = to_uint8(shades, white_level)
    if is_transparent:
        alpha = to_uint8(values[:, :, -1], None) if is_deep else values[:, :, -1]
        shades = np.dstack([shades, alpha])
    elif count == 2:
        shades = shades[:, :, [0, 1, 0]]
    image = _to_pillow(shades, is_transparent and raster.is_premultiplied)
    fix = "preprocess.bands chooses one band or three, as in preprocess.bands=[2]."
    if count == 2 and not is_transparent:
        add_note(image, "Images whose 2 bands the model saw as magenta and green", fix)
    elif count > 3 and not is_transparent:
        add_note(image, f"Images of which the model takes only 3 bands of {count}", fix)
    if is_deep and not white_level and values.dtype.kind != "f":
        add_note(
            image,
            "Images of over 8 bits that were each scaled by their own bit depth",
            "preprocess.levels=[BLACK,WHITE] gives them all one scale.",
        )
    return image


def _as_pillow_does(raster: Raster, settings: PreprocessSettings) -> Image.Image:
    """Return 8-bit RGB by `preprocess.decoding=pillow`, and note where that loses the picture."""
    values, count = raster.values, raster.values.shape[2]
    values = values.view(np.uint8) if values.dtype == np.int8 else values
    if raster.is_stack or (count == 2 and not raster.has_alpha):
        image = _to_pillow(_as_bytes(values[:, :, :1], settings.white_level))
        lost = f"Images of which the model takes only 1 band of {count}"
    elif count > 4:
        return _to_colour(raster, settings)  # Pillow opens no such file
    else:
        kept = values if raster.has_alpha else values[:, :, :3]
        is_shifted = values.dtype.kind == "u" and values.itemsize == 2 and count > 1
        pixels = (
            (kept >> 8).astype(np.uint8) if is_shifted else _as_bytes(kept, settings.white_level)
        )
        image, lost = _to_pillow(pixels, raster.is_premultiplied), ""
        if is_shifted and 0 < values[:, :, :3].max() < 2**14:
            lost = "Images of 16-bit colour that are dark, as only their upper 8 bits were read"
        elif raster.has_alpha and not raster.is_transparent:
            lost = "Images whose last band was taken for transparency, though it looks like data"
        elif kept.shape[2] < count:
            lost = f"Images of which the model takes only 3 bands of {count}"
    if lost:
        add_note(image, lost, "See preprocess.decoding=raw and preprocess.bands.")
    return image


def _as_bytes(values: np.ndarray, white_level: float | None) -> np.ndarray:
    return values if values.dtype == np.uint8 else to_uint8(values, white_level)


def _to_pillow(pixels: np.ndarray, is_premultiplied: bool = False) -> Image.Image:
    """Return uint8 `pixels` [H, W, C] as RGB. The last of 2 or 4 channels is alpha."""
    image = Image.fromarray(
        np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    )
    if is_premultiplied and image.mode == "RGBA":
        image = Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA")
    return to_rgb(image, None)
