"""Holds out a validation split from a data set that has none."""

import logging

import numpy as np

from detkit.data.split import Split

log = logging.getLogger(__name__)

_MAX_IMAGES = 5000


def hold_out(
    split: Split, fraction: float, seed: int, originals: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask [N] of the validation images: about `fraction` of `split`, drawn by `seed`.

    A class that occurs in two or more images ends up in both splits. Copies of one photo stay
    together; `originals` [N] gives for each image the first with the same content.
    """
    group_of = _photo_groups(split, originals)
    count = int(group_of.max()) + 1
    if (target := max(round(fraction * count), 1)) > _MAX_IMAGES:
        text = "data.val_fraction asks for %d validation images; the limit is %d."
        log.info(text, target, _MAX_IMAGES)
    target = min(target, _MAX_IMAGES, count - 1)
    rank = np.random.default_rng(seed).permutation(count)
    labels, images = split.classes_in_images()
    labels, images = np.divmod(np.unique(labels * count + group_of[images]), count)
    by_class = np.split(images, np.flatnonzero(np.diff(labels)) + 1) if len(labels) else []

    assignment = np.zeros(count, np.int8)  # 1 for training, -1 for validation, 0 if unassigned
    # The rarest class is assigned first, and training comes before validation.
    for members in sorted(by_class, key=len):
        members = members[rank[members].argsort()]
        for part in (1, -1):
            free = members[assignment[members] == 0]
            if len(free) and not (assignment[members] == part).any():
                assignment[free[0]] = part
    free = np.flatnonzero(assignment == 0)
    assignment[free[rank[free].argsort()][: max(0, target - (assignment == -1).sum())]] = -1
    if target and not (assignment == -1).any():
        assignment[rank.argmin()] = -1
    return assignment[group_of] == -1


def _photo_groups(split: Split, originals: np.ndarray | None) -> np.ndarray:
    """Number the distinct photos from 0, and return each image's number, as [N].

    They are in the order of their names, so the order of the file does not matter.
    """
    # Roboflow names the augmented copies of a photo `photo.rf.<hash>`.
    photos = [name.partition(".rf.")[0] for name in split.names.tolist()]
    photos = photos if len(set(photos)) > 1 else [str(image) for image in range(len(split))]
    by_name = np.unique(photos, return_inverse=True)[1]
    if originals is None:
        return by_name
    parents = list(range(len(split)))  # a union-find forest over the names

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for pair in zip(by_name.tolist(), by_name[originals].tolist(), strict=True):
        low, high = sorted(map(root, pair))
        parents[high] = low
    groups = np.unique([root(group) for group in by_name.tolist()], return_inverse=True)[1]
    return groups if groups.any() else by_name
