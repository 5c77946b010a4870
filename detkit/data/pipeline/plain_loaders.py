"""DataLoaders of `(Images, Targets)`, for a training loop of the user's own."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed as dist
from torch.utils.data import DataLoader, Dataset

from detkit.config import schema
from detkit.config.schema import Settings
from detkit.data.pipeline.collate import collate
from detkit.data.pipeline.dataset import TrainingSet, load_validation_example
from detkit.data.pipeline.loader import Batch, BatchDataset
from detkit.data.pipeline.sampler import steps_per_epoch
from detkit.data.pipeline.transforms import Example, Transform
from detkit.data.pipeline.workers import check_main_guard, count_workers, exit_if_in_worker
from detkit.data.split import Split
from detkit.errors import InputError
from detkit.structures import Images, Targets

log = logging.getLogger(__name__)


def train_loader(
    split: Split,
    settings: Settings,
    device: torch.device,
    first_epoch: int,
    transforms: Sequence[Transform],
) -> DataLoader[Any]:
    """Return the trainer's batches for this process. Each pass over it is the next epoch."""
    exit_if_in_worker()
    rank, world_size = _rank_and_world_size()
    settings = schema.update(settings, {"train.accumulate": 1})
    workers = count_workers(settings.data.workers, device)
    check_main_guard(workers)
    dataset = TrainingSet(split, settings, transforms, copies=max(workers, 1) * world_size)
    _share_of_batch(settings, world_size)
    return DataLoader(
        BatchDataset(dataset, settings, rank, world_size, device.type == "cuda"),
        batch_size=None,
        sampler=_Epochs(steps_per_epoch(len(split), settings.train.batch_size), first_epoch),
        num_workers=workers,
        persistent_workers=workers > 0,  # which keeps their caches
        collate_fn=_unpack,  # type: ignore[arg-type]
        pin_memory=device.type == "cuda",
        generator=torch.Generator().manual_seed(settings.seed),
    )


def val_loader(split: Split, settings: Settings, device: torch.device) -> DataLoader[Any]:
    """Return this process's share of `split`, in order and without augmentation."""
    exit_if_in_worker()
    rank, world_size = _rank_and_world_size()
    check_main_guard(workers := count_workers(settings.data.workers, device))
    return DataLoader(
        _ValidationSet(split, settings),
        batch_size=_share_of_batch(settings, world_size),
        sampler=range(rank, len(split), world_size),
        num_workers=workers,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        generator=torch.Generator().manual_seed(settings.seed),
    )


class _Epochs:
    """A sampler of step numbers, which goes on from one pass to the next."""

    def __init__(self, steps: int, epoch: int) -> None:
        self._steps, self._epoch = steps, epoch

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[int]:
        # A generator, because a DataLoader with workers makes one iterator that it never reads.
        first, self._epoch = self._epoch * self._steps, self._epoch + 1
        yield from range(first, first + self._steps)


class _ValidationSet(Dataset[Example]):
    def __init__(self, split: Split, settings: Settings) -> None:
        self._split, self._settings = split, settings

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> Example:
        return load_validation_example(self._split, index, self._settings)._replace(outlines=None)


def _unpack(batch: Batch) -> tuple[Images, Targets]:
    if not batch.micro_batches:
        raise InputError("\n".join(["Too many training images are damaged.", *batch.damaged[:10]]))
    for message in batch.damaged:
        log.warning("%s Training skips it.", message)
    return batch.micro_batches[0].images, batch.micro_batches[0].targets


def _rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _share_of_batch(settings: Settings, world_size: int) -> int:
    if (total := settings.train.batch_size) % world_size:
        raise InputError(
            f"train.batch_size={total} counts the images of all processes, so it must be a "
            f"multiple of {world_size}."
        )
    return total // world_size
