"""The shapes that a run's batches are padded to.

On a GPU each new shape costs a search for kernels, and under `train.compile` a compilation. So a
run plans a few canvases (padded image sizes) from its data, chosen to waste the fewest pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detkit.config.schema import Settings
from detkit.data.pipeline.sampler import BatchSampler
from detkit.data.split import Split
from detkit.images.resizing import resize_factor
from detkit.structures import Size

MAX_CANVASES = 6
_SIDE_STEP = 32  # the coarsest stride of most models, which pad to it themselves
_ROW_STEP = 32
_SAMPLED_BATCHES = 400


class Padding(NamedTuple):
    """The arguments of `collate`. The default pads no more than it must."""

    canvas_step: int = 1
    row_step: int = 1
    canvases: Sequence[Size] = ()
    always_crowds: bool = False


def round_up(count: int, step: int) -> int:
    """Round `count` up to a positive multiple of `step`."""
    return max(1, -(-count // step)) * step


def plan_padding(split: Split, settings: Settings, sampler: BatchSampler, images: int) -> Padding:
    """Plan the padding of micro-batches of `images` images, the same for every step and rank."""
    canvases = _choose_canvases(
        _sample_batch_sizes(split, settings, sampler, images), split, settings
    )
    if not settings.train.compile:
        return Padding(2 * _SIDE_STEP, _ROW_STEP, canvases)
    counts = np.bincount(split.objects["image"], minlength=len(split))
    if (crop := settings.data.crop_size) and settings.preprocess.short_side is None:
        counts = counts * split.fractions_in_crop(crop)
    max_objects = int(counts.max()) * (2 if settings.augment.copy_paste else 1)
    with_crowds = settings.data.crowds == "ignore"
    return Padding(2 * _SIDE_STEP, round_up(max_objects, _ROW_STEP), canvases, with_crowds)


def _augmented_sizes(
    sizes: np.ndarray, settings: Settings, scale: float, zoom: np.ndarray | float
) -> np.ndarray:
    """Return the sizes [N, 2] that `TrainingSet` resizes, zooms and crops `sizes` [N, 2] to."""
    base = np.floor(sizes * resize_factor(sizes, settings.preprocess, scale)[:, None] + 0.5)
    return np.minimum(np.floor(base * zoom + 0.5), settings.data.crop_size or base)


def _sample_batch_sizes(
    split: Split, settings: Settings, sampler: BatchSampler, images: int
) -> np.ndarray:
    """Return the heights and widths [P, 2] that a sample of micro-batches need."""
    rng, augment, needs = np.random.default_rng(0), settings.augment, []
    for step in range(_SAMPLED_BATCHES):
        sizes = split.sizes[sampler[step][:images]]
        zoom = rng.uniform(min(augment.zoom), max(augment.zoom), (len(sizes), 1))
        need = _augmented_sizes(sizes, settings, rng.choice(augment.scales), zoom).max(0)
        needs.append(need[::-1] if rng.random() < augment.quarter_turn else need)
    return np.array(needs)


def _choose_canvases(sizes: np.ndarray, split: Split, settings: Settings) -> list[Size]:
    """Choose up to `MAX_CANVASES` canvases for batches of `sizes` [P, 2], smallest first.

    The largest fits any batch. The others move in turn to where they save the most pixels.
    """
    augment = settings.augment
    largest = _augmented_sizes(split.sizes, settings, max(augment.scales), max(augment.zoom)).max(0)
    largest = np.maximum(largest, largest[::-1]) if augment.quarter_turn else largest
    sizes = np.ceil(np.vstack([sizes, largest]) / _SIDE_STEP).astype(np.int64) * _SIDE_STEP
    grid = np.meshgrid(np.unique(sizes[:, 0]), np.unique(sizes[:, 1]), indexing="ij")
    options = np.stack(grid, axis=2).reshape(-1, 2)  # [O, 2]; the last is the largest
    areas = options.prod(1)
    costs = np.where((options[:, None] >= sizes).all(2), areas[:, None], areas[-1])  # [O, P]

    chosen = [len(options) - 1] * MAX_CANVASES
    for slot in [*range(1, MAX_CANVASES)] * 3:
        others = costs[chosen[:slot] + chosen[slot + 1 :]].min(0)
        totals = np.minimum(costs, others).sum(1)
        # A canvas that saves under 1% is not worth its compilation.
        chosen[slot] = int(totals.argmin()) if totals.min() < 0.99 * others.sum() else chosen[0]
    by_area = sorted(set(chosen), key=lambda option: (areas[option], option))
    return [(int(options[option, 0]), int(options[option, 1])) for option in by_area]
