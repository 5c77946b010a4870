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
from detkit.images.parts import ImagePart, Window
from detkit.images.rasters import Raster

log = logging.getLogger(__name__)

# Of all pixels, and of those on objects, which are fewer and so more easily swayed by one glint.
PERCENTILES, OBJECT_PERCENTILES = (0.5, 99.5), (2, 98)
_HEADERS, _IMAGES = 128, 48
_WINDOW_SIDE, _WINDOWS = 512, 64  # of large rasters, in all
_VALUES = 1 << 17  # from each image or window, over all bands; and as many from its objects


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
    on_objects: np.ndarray  # the same, inside the labels' boxes
    is_8_bit: bool
    is_stack: bool
    is_transparent: bool


def choose_levels(split: Split, settings: PreprocessSettings) -> Choice:
    """Return the bands and levels for `split`, given any that `settings` fix; none for colour."""
    headers = _read_headers(split, settings.pages)
    is_given = bool(settings.levels) or settings.channels != 3 or max(settings.band_indices) > 2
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
    indices = np.array(bands) - 1
    everywhere = np.concatenate([sample.values[:, indices] for sample in samples]).T
    on_objects = np.concatenate([sample.on_objects[:, indices] for sample in samples]).T
    levels = [_levels(*values) for values in zip(everywhere, on_objects, strict=True)]
    reason = "each band's percentiles {:g} and {:g}".format(*PERCENTILES)
    reason += f" in {len(samples)} images or windows, widened to cover the objects"
    if share := np.isnan(everywhere).all(0).mean():
        reason += f"; {100 * share:.2g}% is no-data, which training ignores"
    leaves_alpha = has_alpha and any(sample.is_transparent for sample in samples)
    return Choice(
        count, bands, levels, "all that the images have" + ", but alpha" * leaves_alpha, reason
    )


def with_levels_for_pictures(settings: Settings, split: Split) -> Settings:
    """Return `settings` with levels that show `split`, where there is no model to bring its own."""
    with contextlib.suppress(InputError):  # scoring needs no pictures
        choice = choose_levels(split, settings.preprocess)
        if choice.levels and not settings.preprocess.levels:
            values = {"preprocess.bands": choice.bands, "preprocess.levels": choice.levels}
            return schema.update(settings, values)
    return settings


def _levels(everywhere: np.ndarray, on_objects: np.ndarray) -> list[float]:
    """Return a band's black and white. A nearly constant band takes its extremes.

    Rare objects lie beyond any percentile of the whole image, so their values count separately.
    """
    groups = [values[~np.isnan(values)] for values in (everywhere, on_objects)]
    if not any(map(len, groups)):
        return [0, 1]
    for percentiles in ((PERCENTILES, OBJECT_PERCENTILES), ((0, 100), (0, 100))):
        pairs = zip(groups, percentiles, strict=True)
        found = np.array([np.percentile(*own, method="nearest") for own in pairs if len(own[0])])
        black, white = float(str(found.min())), float(str(found.max()))  # float32's shortest digits
        if black < white:
            return [black, white]
    return [black, black + max(1, abs(black))]


def _spread(count: int, limit: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, limit)).astype(int).tolist()


def _read_headers(split: Split, pages: str | None) -> dict[int, Header]:
    """Return the headers of evenly spaced images by index, and warn of awkward ones."""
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
    if fixes := [header.windows_fix for header in headers.values() if header.windows_fix]:
        text = "%d of %d sampled images are large TIFFs that must be read whole each time. %s"
        log.warning(text, len(fixes), len(headers), fixes[0])
    return headers


def _sample(split: Split, headers: dict[int, Header], pages: str | None) -> Iterator[_Sample]:
    """Yield random pixels of evenly spaced images, or of windows of those that are large."""
    rng, indices = np.random.default_rng(0), list(headers)
    indices = [indices[position] for position in _spread(len(indices), _IMAGES)]
    for index in indices:
        path, size = Path(split.paths[index]), np.array(headers[index].size[::-1])
        boxes = split.corners(split.objects_of(index)).reshape(-1, 2, 2)
        boxes = boxes * size / split.frame_of(index)[::-1]
        parts = [(path, boxes)]
        if headers[index].is_windowed:
            windows = _windows(size, boxes, _WINDOWS // len(indices), rng)
            parts = [(window_of(path, window), boxes - window[:2]) for window in windows]
        for part, own in parts:
            try:
                raster = read_raster(part, pages)
            except DamagedImage:
                continue
            whole = np.array([[(0, 0), raster.values.shape[1::-1]]])
            pixels, on_objects = (_random_pixels(raster, where, rng) for where in (whole, own))
            yield _Sample(
                path,
                _as_floats(pixels),
                _as_floats(on_objects._replace(has_alpha=False)),
                raster.values.dtype == np.uint8,
                raster.is_stack,
                pixels.is_transparent,
            )


def _random_pixels(raster: Raster, boxes: np.ndarray, rng: np.random.Generator) -> Raster:
    """Return a raster of one row: random pixels inside `boxes` [G, 2, 2], as many from each."""
    height, width, bands = raster.values.shape
    boxes = boxes.clip(0, (width, height))
    boxes = boxes[(boxes[:, 1] > boxes[:, 0]).all(1)]
    boxes = rng.choice(boxes, _VALUES // bands) if len(boxes) else boxes
    x, y = rng.uniform(boxes[:, 0], boxes[:, 1]).astype(int).clip(0, (width - 1, height - 1)).T
    masked = None if raster.masked is None else raster.masked[y, x][None]
    return raster._replace(values=raster.values[y, x][None], masked=masked)


def _as_floats(row: Raster) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.where(row.without_data(), np.nan, row.values.astype(np.float32))[0]


def _windows(
    size: np.ndarray, boxes: np.ndarray, count: int, rng: np.random.Generator
) -> Iterator[Window]:
    """Yield random windows of a large raster. As with training's crops, half lie on an object."""
    side = np.minimum(size, _WINDOW_SIDE)
    for number in range(count):
        corner = rng.integers(size - side + 1)
        if number % 2 == 0 and len(boxes):
            corner = (rng.choice(boxes).mean(0) - side / 2).clip(0, size - side).astype(int)
        x1, y1, x2, y2 = np.concatenate([corner, corner + side]).tolist()
        yield x1, y1, x2, y2
