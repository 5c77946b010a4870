"""Chooses anchors that fit a data set's objects."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.config.schema import AnchorSettings
from detkit.data.statistics import best_anchor_ious

COVERED_IOU = 0.5

_KEEP_FROM = 0.9
_LEAST_WANTED, _GOAL = 0.955, 0.97
_MOST_BOXES = 4000
_SMALLEST = (64, 48, 32, 24, 16, 12, 10, 8, 6)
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
    """The share of `boxes` that have an anchor at `COVERED_IOU`."""
    return float((best_anchor_ious(boxes, sizes, ratios, strides) >= COVERED_IOU).mean())


def choose_anchors(
    boxes: np.ndarray,
    current: AnchorSettings,
    strides: Sequence[int],
    free_sizes: bool,
    free_ratios: bool,
) -> tuple[list[list[float]], list[Any], str]:
    """Sizes, ratios and the reason. The current anchors stay if they are good enough."""
    before = coverage(boxes, current.sizes, current.aspect_ratios, strides)
    if before >= _KEEP_FROM:
        return (
            current.sizes,
            current.aspect_ratios,
            f"kept, as they cover {before:.0%} of the objects",
        )

    # Sizes double over five octaves as usual. Ratios can lean to one side, as text and poles do.
    ladders = [
        [
            [
                round(first * 2 ** (octave + part / parts), 1)
                for part in range(parts)
                for octave in level
            ]
            for level in _octaves(len(strides))
        ]
        for parts in (1, 2)
        for first in _SMALLEST
    ]
    typical = float(np.median((boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])))
    leaning = [[float(f"{typical * ratio:.2g}") for ratio in ratios] for ratios in _RATIOS[:3]]
    options = list(
        itertools.product(
            [current.sizes, *ladders] if free_sizes else [current.sizes],
            [current.aspect_ratios, *_RATIOS, *leaning] if free_ratios else [current.aspect_ratios],
        )
    )
    sample = boxes[:: max(1, len(boxes) // _MOST_BOXES)]
    covered = np.array([coverage(sample, *option, strides) for option in options])
    # Of those that reach the goal or come close to the best, the fewest anchors, then the best fit
    enough = min(_GOAL, covered.max(), max(covered.max() - 0.01, _LEAST_WANTED))
    good = [options[at] for at in np.flatnonzero(covered >= enough)]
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
    """Each level's octaves: one each, or five shared out among fewer levels."""
    return [part.tolist() for part in np.array_split(np.arange(max(levels, 5)), levels)]


def spread_sizes(sizes: list[list[float]], levels: int) -> list[list[float]]:
    """The same sizes, shared out from the smallest up. Each level left over doubles the last."""
    ladder = sorted(size for level in sizes for size in level)
    while len(ladder) < levels:
        ladder.append(2 * ladder[-1])
    return [part.tolist() for part in np.array_split(ladder, levels)]


def shared_ratios(ratios: list[Any]) -> list[float]:
    """One list for all levels, from one for each."""
    return sorted({ratio for level in ratios for ratio in level})
