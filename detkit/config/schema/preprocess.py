"""The `preprocess` keys, which a checkpoint stores: from an image's pixels to the model's input."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveFloat

from detkit.config.schema.fields import Count, NonEmpty, Pair, Side, Triple, default_list, section
from detkit.config.schema.traits import Adjustable, Auto, Inherited, OutsideGraph

MAX_BANDS = 1024

_Band = Annotated[int, Field(ge=1, le=MAX_BANDS)]
_Value = Annotated[float, Field(ge=-1e30, le=1e30)]


@section
class PreprocessSettings:
    """`preprocess`: how images are read, resized and normalised."""

    short_side: Adjustable[Auto[Side | None]] = 800
    """Images are resized to this shorter side; `null` keeps their size."""
    max_long_side: Adjustable[Auto[Count | None]] = 1333
    """The maximum longer side after resizing. Unused if `short_side` is `null`."""
    resize: Adjustable[Literal["antialiased", "plain"]] = "antialiased"
    """Pillow's bilinear filter; or, in prediction only, bilinear sampling with sides floored."""
    bands: Adjustable[Auto[NonEmpty[_Band] | None]] = None
    """The bands that the model takes, counted from 1. `auto`: all, or `null` for 8-bit colour."""
    levels: Adjustable[Auto[NonEmpty[Pair[_Value]] | None]] = None
    """Each band's black and white, or one pair for all; `null` reads 8-bit colour."""
    band_count: Adjustable[Auto[_Band | None]] = None
    """The number of bands that an image must have. `auto`: that of the training images."""
    pages: OutsideGraph[Literal["channels", "frames"] | None] = None
    """What the pages of a TIFF are, if its metadata does not say."""
    white_level: OutsideGraph[PositiveFloat | None] = None
    """Without `levels`: white in 16-bit and float images; `null` takes each image's bit depth."""
    decoding: OutsideGraph[Auto[Literal["raw", "pillow"]]] = "pillow"
    """Without `levels`: `pillow` reads 16-bit colour by its upper byte, and trusts an alpha tag."""
    pixel_mean: Inherited[Auto[Triple[_Value]]] = default_list(0.485, 0.456, 0.406)
    """Subtracted from red, green and blue, on a scale of 0 to 1. `auto`: the backbone's own."""
    pixel_std: Inherited[Auto[Triple[PositiveFloat]]] = default_list(0.229, 0.224, 0.225)
    """The standard deviations that then divide each channel. `auto`: the backbone's own."""
    channel_order: Inherited[Literal["rgb", "bgr"]] = "rgb"
    """The channel order that the backbone expects. Your images are RGB either way."""

    @pydantic.field_validator("levels", mode="before")
    @classmethod
    def _nest_one_pair(cls, levels: Any) -> Any:
        is_flat = isinstance(levels, list | tuple) and levels and isinstance(levels[0], int | float)
        return [levels] if is_flat else levels

    def __post_init__(self) -> None:
        if any(black >= white for black, white in self.levels or ()):
            raise ValueError("levels are pairs of black and a higher white, such as [[0,4095]]")
        if self.bands and self.levels and len(self.levels) not in (1, len(self.bands)):
            raise ValueError(f"levels needs one pair, or one for each of {len(self.bands)} bands")
        if self.bands and self.band_count and max(self.bands) > self.band_count:
            raise ValueError(f"bands names band {max(self.bands)}, of only {self.band_count}")

    @property
    def band_indices(self) -> list[int]:
        """The bands that the model takes, counted from 0."""
        if self.bands:
            return [band - 1 for band in self.bands]
        if self.levels and len(self.levels) > 1:
            return list(range(len(self.levels)))
        return list(range((self.levels and self.band_count) or 3))

    @property
    def input_bands(self) -> int:
        """The number of bands in an exported model's input."""
        return (self.band_count or max(self.band_indices) + 1) if self.levels else 3

    @property
    def channels(self) -> int:
        """The backbone's input channels. One band is repeated three times, as grey is."""
        return 3 if (count := len(self.band_indices)) == 1 else count
