"""Makes a validation split for a set that has none."""

import numpy as np

from detkit.data.split import Split

_MOST_IMAGES = 5000


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """[N]: the validation images. A class that is in two images or more ends up in both parts."""
    # Copies of one photo stay together: Roboflow names its augmented ones `photo.rf.<hash>`. Groups
    # are in the order of their names, so the order of the file does not matter.
    photos = [name.partition(".rf.")[0] for name in split.names.tolist()]
    photos = photos if len(set(photos)) > 1 else [str(image) for image in range(len(split))]
    group_of = np.unique(photos, return_inverse=True)[1]
    count = int(group_of.max()) + 1
    wanted = min(max(round(fraction * count), 1), _MOST_IMAGES, count - 1)
    rank = np.random.default_rng(seed).permutation(count)
    labels, images = split.classes_in_images()
    labels, images = np.divmod(np.unique(labels * count + group_of[images]), count)
    by_class = np.split(images, np.flatnonzero(np.diff(labels)) + 1) if len(labels) else []

    side = np.zeros(count, np.int8)  # 1 for training, -1 for validation, 0 if still free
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
    return side[group_of] == -1
