"""Which images each step trains on: a pure function of the seed and the step.

So a resumed run needs no stored sampler state, and every process knows every other's share.
"""

import numpy as np


class BatchSampler:
    """Each epoch shows every image once, in batches of one orientation as far as possible."""

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int) -> None:
        self._upright = sizes[:, 0] > sizes[:, 1]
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
        order = rng.permutation(len(self._upright))
        order = np.resize(order, self.steps_per_epoch * self._batch_size)  # fills the last batch
        order = order[self._upright[order].argsort(kind="stable")]
        return rng.permutation(order.reshape(-1, self._batch_size))


def steps_per_epoch(images: int, batch_size: int) -> int:
    return -(-images // batch_size)
