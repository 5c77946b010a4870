"""Makes a validation split for a set that has none."""

import numpy as np

from detkit.data.split import Split

_MOST_IMAGES = 5000


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """[N]: the validation images. A class that is in two images or more ends up in both parts."""
    wanted = min(max(round(fraction * len(split)), 1), _MOST_IMAGES, len(split) - 1)
    # By name, so that the order of the file does not matter.
    rank = np.random.default_rng(seed).permutation(len(split))[split.names.argsort().argsort()]
    labels, images = split.classes_in_images()
    by_class = np.split(images, np.flatnonzero(np.diff(labels)) + 1) if len(labels) else []

    side = np.zeros(len(split), np.int8)  # 1 for training, -1 for validation, 0 if still free
    # The rarest class chooses first, and training comes before validation.
    for members in sorted(by_class, key=len):
        members = members[rank[members].argsort()]
        for part in (1, -1):
            free = members[side[members] == 0]
            if len(free) and not (side[members] == part).any():
                side[free[0]] = part
    free = np.flatnonzero(side == 0)
    side[free[rank[free].argsort()][: max(0, wanted - (side == -1).sum())]] = -1
    if wanted and not (side == -1).any():
        side[rank.argmin()] = -1
    return side == -1
