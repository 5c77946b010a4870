"""Chooses anchor sizes and aspect ratios that fit a data set's objects."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.config.schema import AnchorSettings
from detkit.data.statistics import best_anchor_ious

COVERED_IOU = 0.5

_KEEP_COVERAGE = 0.9  # the current anchors are kept from this coverage up
_MIN_COVERAGE, _TARGET_COVERAGE = 0.955, 0.97
_MAX_BOXES = 4000
_SMALLEST_SIZES = (64, 48, 32, 24, 16, 12, 10, 8, 6)
_RATIOS = (
    [0.5, 1, 2],
    [0.33, 1, 3],
    [0.25, 0.5, 1, 2, 4],
    [0.1, 0.3, 1, 3, 10],
    [0.06, 0.15, 0.4, 1, 2.5, 6, 16],
)


def coverage(
    boxes: np.ndarray, sizes: list[list[float]], ratios: list[Any], strides: Sequence[int]
) -> float:
    """Return the fraction of `boxes` [M, 4] whose best anchor reaches `COVERED_IOU`."""
    return float((best_anchor_ious(boxes, sizes, ratios, strides) >= COVERED_IOU).mean())


def choose_anchors(
    boxes: np.ndarray,
    current: AnchorSettings,
    strides: Sequence[int],
    free_sizes: bool,
    free_ratios: bool,
) -> tuple[list[list[float]], list[Any], str]:
    """Return anchor sizes and aspect ratios for `boxes` [M, 4], and the reason as text.

    The current anchors are kept if they cover enough boxes. `free_sizes` and `free_ratios` say
    which of the two may change.
    """
    before = coverage(boxes, current.sizes, current.aspect_ratios, strides)
    if before >= _KEEP_COVERAGE:
        return (
            current.sizes,
            current.aspect_ratios,
            f"kept, as they cover {before:.0%} of the objects",
        )

    # Sizes double over five octaves as usual. Ratios can be skewed, as for text and poles.
    size_options = [
        [
            [
                round(first * 2 ** (octave + part / parts), 1)
                for part in range(parts)
                for octave in level
            ]
            for level in _octaves(len(strides))
        ]
        for parts in (1, 2)
        for first in _SMALLEST_SIZES
    ]
    median_ratio = float(np.median((boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])))
    skewed = [[float(f"{median_ratio * ratio:.2g}") for ratio in ratios] for ratios in _RATIOS[:3]]
    options = list(
        itertools.product(
            [current.sizes, *size_options] if free_sizes else [current.sizes],
            [current.aspect_ratios, *_RATIOS, *skewed] if free_ratios else [current.aspect_ratios],
        )
    )
    sample = boxes[:: max(1, len(boxes) // _MAX_BOXES)]
    covered = np.array([coverage(sample, *option, strides) for option in options])
    # Among the options near the target or the best, prefer fewer anchors, then a higher mean IoU.
    threshold = min(_TARGET_COVERAGE, covered.max(), max(covered.max() - 0.01, _MIN_COVERAGE))
    good = [options[index] for index in np.flatnonzero(covered >= threshold)]
    sizes, ratios = min(
        good,
        key=lambda option: (
            len(option[0][0])
            * np.size(option[1][0] if isinstance(option[1][0], list) else option[1]),
            -best_anchor_ious(sample, option[0], option[1], strides).mean(),
        ),
    )
    after = coverage(boxes, sizes, ratios, strides)
    return sizes, ratios, f"these cover {after:.0%} of the objects, against {before:.0%} before"


def _octaves(levels: int) -> list[list[int]]:
    """Return each level's octaves: one each, or five split among fewer levels."""
    return [part.tolist() for part in np.array_split(np.arange(max(levels, 5)), levels)]


def spread_sizes(sizes: list[list[float]], levels: int) -> list[list[float]]:
    """Distribute `sizes` over `levels`, smallest first. Each extra level doubles the last size."""
    ascending = sorted(size for level in sizes for size in level)
    while len(ascending) < levels:
        ascending.append(2 * ascending[-1])
    return [part.tolist() for part in np.array_split(ascending, levels)]


def shared_ratios(ratios: list[Any]) -> list[float]:
    """Merge per-level aspect ratios into one sorted list for all levels."""
    return sorted({ratio for level in ratios for ratio in level})
