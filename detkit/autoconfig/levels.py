"""Chooses the bands that a model takes, and their black and white levels, from sampled images."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.config import schema
from detkit.config.schema import PreprocessSettings, Settings
from detkit.data.split import Split
from detkit.errors import InputError, abridge
from detkit.images.decoding import (
    DamagedImage,
    Header,
    read_header,
    read_raster,
    require_page_meaning,
    window_of,
)
from detkit.images.parts import ImagePart

log = logging.getLogger(__name__)

PERCENTILES = (0.1, 99.9)
_HEADERS, _IMAGES = 128, 32
_WINDOW_SIDE, _WINDOWS = 512, 64  # of large rasters, in all
_VALUES = 1 << 18  # from each image or window, over all bands


class Choice(NamedTuple):
    """The values of `preprocess.band_count`, `.bands` and `.levels`, and the reasons for two."""

    band_count: int | None = None
    bands: list[int] | None = None
    levels: list[list[float]] | None = None
    bands_reason: str = ""
    levels_reason: str = ""


class _Sample(NamedTuple):
    path: Path
    values: np.ndarray  # float32 [N, C], NaN where there is no data
    is_8_bit: bool
    is_stack: bool
    is_transparent: bool


def choose_levels(split: Split, settings: PreprocessSettings) -> Choice:
    """Return the bands and levels for `split`, given any that `settings` fix; none for colour."""
    headers = _read_headers(split, settings.pages)
    is_given = bool(settings.levels) or settings.channels != 3
    if all(header.is_colour for header in headers.values()) and not is_given:
        return Choice()
    if not (samples := list(_sample(split, headers, settings.pages))):
        return Choice()
    count = max(sample.values.shape[1] for sample in samples)
    has_alpha = count not in (settings.bands or ()) and all(
        sample.is_transparent or sample.values.shape[1] in (1, 3) for sample in samples
    )
    counts = [s.values.shape[1] - (has_alpha and s.is_transparent) for s in samples]
    kinds = {(own, s.is_8_bit): s.path for own, s in zip(counts, samples, strict=True)}
    fits_colour = set(counts) <= {1, 3} and not is_given and not any(s.is_stack for s in samples)
    if fits_colour and (settings.white_level or all(s.is_8_bit for s in samples)):
        return Choice()
    if len(kinds) > 1:
        found = " and ".join(
            f"{path} has {own} of {'8 bits' if is_8_bit else 'over 8 bits'}"
            for (own, is_8_bit), path in list(kinds.items())[:2]
        )
        if not fits_colour:
            raise InputError(f"The images differ in their bands: {found}. Save them all alike.")
        log.warning(
            "The images differ in their bands (%s), so each is scaled to 8-bit colour by its own "
            "bit depth. Save them all alike to train at full depth.",
            found,
        )
        return Choice()

    count = counts[0]
    bands = settings.bands or list(range(1, count + 1))
    if max(bands) > count:
        raise InputError(
            f"preprocess.bands={schema.show(bands)}, but {samples[0].path} has only {count}."
        )
    columns = np.concatenate([sample.values[:, np.array(bands) - 1] for sample in samples]).T
    low, high = PERCENTILES
    reason = f"each band's percentiles {low:g} and {high:g} in {len(samples)} images or windows"
    if share := np.isnan(columns).all(0).mean():
        reason += f", without the {100 * share:.2g}% that is no-data, which training ignores"
    levels = [_levels(column[~np.isnan(column)]) for column in columns]
    return Choice(
        count,
        bands,
        levels,
        f"all that the images have{', but alpha' * any(has_alpha and s.is_transparent for s in samples)}",
        reason,
    )


def with_levels_for_pictures(settings: Settings, split: Split) -> Settings:
    """Return `settings` with levels that show `split`, where there is no model to bring its own."""
    with contextlib.suppress(InputError):  # scoring needs no pictures
        choice = choose_levels(split, settings.preprocess)
        if choice.levels and not settings.preprocess.levels:
            values = {"preprocess.bands": choice.bands, "preprocess.levels": choice.levels}
            return schema.update(settings, values)
    return settings


def _levels(values: np.ndarray) -> list[float]:
    """Return a band's black and white. A nearly constant band takes its extremes."""
    for percentiles in (PERCENTILES, (0, 100)) if len(values) else ():
        found = np.percentile(values, percentiles, method="nearest")
        black, white = (float(str(level)) for level in found)  # float32's shortest digits
        if black < white:
            return [black, white]
    black = float(values[0]) if len(values) else 0.0
    return [black, black + max(1, abs(black))]


def _spread(count: int, limit: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, limit)).astype(int).tolist()


def _read_headers(split: Split, pages: str | None) -> dict[int, Header]:
    """Return the headers of evenly spaced images by index, and report stacks among them."""
    headers, stacks = {}, []
    for index in _spread(len(split), _HEADERS):
        path = Path(split.paths[index])
        with contextlib.suppress(DamagedImage):  # the data's checks report it
            headers[index] = header = read_header(path, pages)
            require_page_meaning(path, header)
            if header.frames > 1 and ImagePart.parse(path).frame is None:
                stacks.append(path.name)
    if stacks:
        log.warning(
            "%d of %d sampled images are stacks of frames (%s). Their labels name no frame, so "
            "only the first is read.",
            *(len(stacks), len(headers), abridge(stacks, 3)),
        )
    return headers


def _sample(split: Split, headers: dict[int, Header], pages: str | None) -> Iterator[_Sample]:
    rng, indices = np.random.default_rng(0), list(headers)
    indices = [indices[position] for position in _spread(len(indices), _IMAGES)]
    for index in indices:
        path = Path(split.paths[index])
        parts = [path]
        if headers[index].is_windowed:
            windows = _windows(split, index, headers[index], _WINDOWS // len(indices), rng)
            parts = [window_of(path, window) for window in windows]
        for part in parts:
            try:
                raster = read_raster(part, pages)
            except DamagedImage:
                continue
            height, width, bands = raster.values.shape
            count = min(height * width, _VALUES // bands)
            rows, columns = np.divmod(rng.choice(height * width, count, replace=False), width)
            chosen = raster._replace(values=raster.values[rows, columns][None])
            with np.errstate(over="ignore"):
                values = np.where(chosen.without_data(), np.nan, chosen.values.astype(np.float32))
            is_8_bit = raster.values.dtype == np.uint8
            yield _Sample(path, values[0], is_8_bit, raster.is_stack, chosen.is_transparent)


def _windows(
    split: Split, index: int, header: Header, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, int, int, int]]:
    """Yield random windows of a large raster. As with training's crops, half lie on an object."""
    size, boxes = np.array(header.size[::-1]), split.corners(split.objects_of(index))
    side = np.minimum(size, _WINDOW_SIDE)
    for number in range(count):
        corner = rng.integers(size - side + 1)
        if number % 2 == 0 and len(boxes):
            centre = rng.choice(boxes).reshape(2, 2).mean(0)
            corner = (centre - side / 2).clip(0, size - side).astype(int)
        x1, y1, x2, y2 = np.concatenate([corner, corner + side]).tolist()
        yield x1, y1, x2, y2
