"""Fits anchors that were meant for one number of levels to another."""

from typing import Any

import numpy as np


def spread_sizes(sizes: list[list[float]], levels: int) -> list[list[float]]:
    """The same sizes, shared out from the smallest up. Each level left over doubles the last."""
    ladder = sorted(size for level in sizes for size in level)
    while len(ladder) < levels:
        ladder.append(2 * ladder[-1])
    return [part.tolist() for part in np.array_split(ladder, levels)]


def shared_ratios(ratios: list[Any]) -> list[float]:
    """One list for all levels, from one for each."""
    return sorted({ratio for level in ratios for ratio in level})
