"""Runs a model over a split. With several processes, each image is seen by exactly one."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from detkit.console import Progress
from detkit.data.collate import collate
from detkit.data.dataset import load_example
from detkit.data.loader import count_workers, leave_signals_to_parent, unchanged
from detkit.data.split import Split
from detkit.data.transforms import resize_and_crop
from detkit.detector import Detector
from detkit.engine.distributed import Team
from detkit.engine.stepper import seed_device, to_device
from detkit.models.rcnn import RCNN
from detkit.prediction import Prediction, make_prediction, to_results
from detkit.preprocess import DamagedImage, read_image, resized_size
from detkit.settings import Settings

log = logging.getLogger(__name__)


class _Images(Dataset[Image.Image | str]):
    """Gives the message in place of a damaged image."""

    def __init__(self, split: Split, white_level: float | None) -> None:
        self._split, self._white_level = split, white_level

    def __getitem__(self, index: int) -> Image.Image | str:
        try:
            return read_labelled_image(self._split, index, self._white_level)
        except DamagedImage as error:
            return str(error)


def read_labelled_image(split: Split, index: int, white_level: float | None) -> Image.Image:
    """At the size that its labels refer to."""
    frame = split.size_of(index)
    image = read_image(Path(split.paths[index]), white_level, frame)
    return (
        image if image.size == frame[::-1] else image.resize(frame[::-1], Image.Resampling.BILINEAR)
    )


def predict_split(
    detector: Detector,
    split: Split,
    settings: Settings,
    device: torch.device,
    team: Team,
    watch: Callable[[int, Image.Image, Prediction], None] | None = None,
) -> tuple[list[dict[str, Any]], list[str]]:
    """Results, numbered as `Split.to_coco` is, and a message for each damaged image.

    `watch` is shown each of this process's images with its prediction.
    """
    share = range(team.rank, len(split), team.size)
    loader = DataLoader(
        _Images(split, settings.preprocess.white_level),
        batch_size=None,
        sampler=share,
        num_workers=min(count_workers(settings.data.workers, device), len(share) // 8),
        collate_fn=unchanged,
        worker_init_fn=leave_signals_to_parent,
    )
    results, damaged = [], []
    with Progress("Predicting") as progress:
        for index, image in zip(share, loader, strict=True):
            progress.update(index / len(split))
            if isinstance(image, str):
                damaged.append(image)
                continue
            found = make_prediction(detector(image), split.classes, split.size_of(index))
            results += to_results(found, index + 1, range(1, len(split.classes) + 1))
            if watch:
                watch(index, image, found)
    shares = team.gather((results, damaged))
    results = sorted((entry for part, _ in shares for entry in part), key=lambda e: e["image_id"])
    return results, [message for _, part in shares for message in part]


@torch.no_grad()
def validation_losses(
    model: RCNN, split: Split, settings: Settings, device: torch.device, team: Team
) -> dict[str, float]:
    """The mean losses on an even sample of the images, with the same draws every time."""
    count = min(settings.train.validation_loss_images, len(split))
    chosen = np.linspace(0, len(split) - 1, count).astype(int)[team.rank :: team.size]
    own = list(_losses(model, split, chosen.tolist(), settings, device))
    rows = [row for part in team.gather(own) for row in part]
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}
    return {"loss": sum(means.values()), **means} if means else {}


def _losses(
    model: RCNN, split: Split, indices: list[int], settings: Settings, device: torch.device
) -> Iterator[dict[str, float]]:
    preprocess, with_masks = settings.preprocess, settings.model.mask_head.enabled
    for index in indices:
        size = resized_size(split.size_of(index), preprocess)
        try:
            example = load_example(split, index, preprocess.white_level, with_masks, size)
        except DamagedImage:
            continue  # `predict_split` names it
        height, width = (min(side, settings.data.crop_size or side) for side in size)
        corner = ((size[0] - height) // 2, (size[1] - width) // 2)
        images, targets = collate([resize_and_crop(example, size, corner, (height, width))])
        seed_device(index, device)
        losses = model.losses(to_device(images, device), to_device(targets, device))
        yield {name: loss.item() for name, loss in losses.items()}
