"""Which images each step trains on: a pure function of the seed and the step.

So a resumed run needs no stored sampler state, and every process knows every other's share.
"""

import numpy as np

from detkit.data.split import Split


class BatchSampler:
    """Maps a step to its image indices, grouped by aspect ratio (portrait or landscape).

    Each epoch has every image once. With `weights` [N], an epoch keeps its length, and images are
    drawn in proportion to them.
    """

    def __init__(
        self, sizes: np.ndarray, batch_size: int, seed: int, weights: np.ndarray | None = None
    ) -> None:
        self._weights = weights
        self._is_portrait = sizes[:, 0] > sizes[:, 1]
        self._batch_size, self._seed = batch_size, seed
        self.steps_per_epoch = steps_per_epoch(len(sizes), batch_size)
        self._epoch, self._batches = -1, np.empty(0)

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffle(epoch)
        return self._batches[position]

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(len(self._is_portrait))
        if self._weights is not None:
            # Evenly spaced draws give each image its expected count, rounded up or down.
            ends = self._weights[order].cumsum()
            draws = (np.arange(len(order)) + rng.random()) * ends[-1] / len(order)
            order = rng.permutation(order[ends[:-1].searchsorted(draws, side="right")])
        order = np.resize(order, self.steps_per_epoch * self._batch_size)  # fills the last batch
        order = order[self._is_portrait[order].argsort(kind="stable")]
        return rng.permutation(order.reshape(-1, self._batch_size))


def steps_per_epoch(images: int, batch_size: int) -> int:
    """Return the number of batches in an epoch, counting a partial one."""
    return -(-images // batch_size)


def repeat_factors(split: Split, threshold: float) -> np.ndarray | None:
    """Return each image's repeat factor [N] (Gupta et al., 2019), or None if `threshold` is 0.

    An image's rarest class decides its factor.
    """
    if threshold == 0:
        return None
    labels, images = split.classes_in_images()
    frequencies = np.bincount(labels)[labels] / len(split)
    factors = np.ones(len(split))
    np.maximum.at(factors, images, np.sqrt(threshold / frequencies))
    return factors
