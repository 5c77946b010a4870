"""The stream of training batches. Its content does not depend on the number of workers."""

import itertools
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from detkit.config.schema import Settings
from detkit.data.checks.images import skip_budget
from detkit.data.pipeline.collate import collate
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.data.pipeline.mask_points import sample_mask_points
from detkit.data.pipeline.padding import Padding, plan_padding
from detkit.data.pipeline.sampler import BatchSampler, repeat_factors
from detkit.data.pipeline.transforms import Transform
from detkit.data.pipeline.workers import (
    count_workers,
    identity_collate,
    ignore_stop_signals,
    iterate,
)
from detkit.data.split import Split
from detkit.images.decoding import DamagedImage
from detkit.structures import Images, MaskPoints, Targets


class View(NamedTuple):
    """Which image an example shows, and how it was zoomed, cropped, flipped and turned."""

    image: int  # its index in the split
    corners: np.ndarray | None  # as in `Example`


class MicroBatch(NamedTuple):
    """The input of one forward pass."""

    images: Images
    targets: Targets
    seed: int  # for the model's own sampling
    views: Sequence[View] = ()
    mask_points: MaskPoints | None = None


class Batch(NamedTuple):
    """One rank's share of a training step."""

    micro_batches: list[MicroBatch]  # empty if no image could be read
    names: list[str]
    damaged: list[str]  # a message for each image that had to be replaced


class BatchDataset(Dataset[Batch]):
    """Maps a step number to this rank's `Batch`. A damaged image is replaced by the next one."""

    def __init__(
        self, dataset: TrainingSet, settings: Settings, rank: int, world_size: int, is_gpu: bool
    ) -> None:
        self._dataset, self._seed, self._augment = dataset, settings.seed, settings.augment
        self._mask_head = settings.model.mask_head
        weights = repeat_factors(dataset.split, settings.data.repeat_threshold)
        self._sampler = BatchSampler(
            dataset.split.sizes, settings.train.batch_size, self._seed, weights
        )
        all_slots = np.arange(settings.train.batch_size).reshape(
            world_size, settings.train.accumulate, -1
        )
        self._slots = all_slots[rank].tolist()
        self._padding = Padding()
        if is_gpu or settings.train.compile:
            self._padding = plan_padding(dataset.split, settings, self._sampler, all_slots.shape[2])

    def __getitem__(self, step: int) -> Batch:
        shared = np.random.default_rng([self._seed, step, 0, 1])
        style = BatchStyle(
            float(shared.choice(self._augment.scales)), shared.random() < self._augment.quarter_turn
        )
        split, chosen = self._dataset.split, self._sampler[step]
        batch = Batch([], [], [])
        for slots in self._slots:
            examples, views = [], []
            for slot in slots:
                rng = np.random.default_rng([self._seed, step, slot, 2])
                for offset in range(skip_budget(len(split)) + 1):
                    index = (chosen[slot] + offset) % len(split)
                    try:
                        examples.append(self._dataset.example(index, style, rng))
                    except DamagedImage as error:
                        batch.damaged.append(str(error))
                    else:
                        batch.names.append(split.names[index])
                        views.append(View(index, examples[-1].corners))
                        break
                else:
                    return batch._replace(micro_batches=[])
            seed = int(rng.integers(2**62))
            points = sample_mask_points(examples, self._mask_head, rng)
            batch.micro_batches.append(
                MicroBatch(*collate(examples, *self._padding), seed, views, points)
            )
        return batch


def training_batches(
    split: Split,
    settings: Settings,
    device: torch.device,
    first_step: int = 0,
    rank: int = 0,
    world_size: int = 1,
    extra: Sequence[Transform] = (),
) -> Generator[Batch, None, None]:
    """Yield this rank's training batches forever, starting at `first_step`."""
    workers = count_workers(settings.data.workers, device)
    dataset = TrainingSet(split, settings, extra, copies=max(workers, 1) * world_size)
    loader = DataLoader(
        BatchDataset(dataset, settings, rank, world_size, device.type == "cuda"),
        batch_size=None,
        sampler=itertools.count(first_step),
        num_workers=workers,
        collate_fn=identity_collate,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator().manual_seed(settings.seed),
    )
    yield from iterate(loader)
