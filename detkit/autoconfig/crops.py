"""Chooses crops at full resolution for rasters that resizing would shrink to nothing."""

import math

import numpy as np

from detkit.config.schema import PreprocessSettings, Settings
from detkit.data.area_split import holds_rasters, is_cut, is_too_few_rasters
from detkit.data.split import Split
from detkit.data.statistics import resized_boxes, sqrt_areas

_MAX_SHRINK = 2  # resizing by less than this does little harm
_MAX_GROWTH = 2  # times the usual side, for a crop to hold large objects


def choose_crop(train: Split, settings: Settings) -> tuple[int, str] | None:
    """Return `data.crop_size` with the reason, or None if the images are to be resized."""
    if not (len(train.non_crowd) and train.sizes.all() and holds_rasters(train)):
        return None
    side, native = max(settings.auto.short_sides), np.median(train.sizes.min(1))
    boxes = resized_boxes(train, PreprocessSettings(short_side=None))
    shrunk = np.percentile(sqrt_areas(boxes), 25) * side / native
    if native > _MAX_SHRINK * side and shrunk < settings.auto.object_side:
        reason = f"resized to {side} px, a quarter of the objects would be under {shrunk:.2g} px"
    elif is_cut(train) or is_too_few_rasters(train, settings.data.val_fraction):
        reason = "a raster and its areas must be seen at one scale"
    else:
        return None
    large = np.percentile((boxes[:, 2:] - boxes[:, :2]).max(1), 90)
    crop = min(max(side, 2 * large), _MAX_GROWTH * side)
    return 32 * math.ceil(crop / 32), f"{reason}; validation and prediction run in tiles"


def count_crops(train: Split, settings: Settings) -> int:
    """Return how many crops show the images once. Large empty parts do not count."""
    covering = np.ceil(train.sizes / (settings.data.crop_size or train.sizes)).prod(1)
    return int(np.minimum(covering, train.objects_per_image().clip(1)).sum())
