"""Runs a model over a split. With several processes, each image is seen by exactly one."""

import collections
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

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
from detkit.detector import Detector, ModelDetector, Resized, resize_images
from detkit.devices import autocast, choose_dtype, to_device
from detkit.engine.distributed import Team
from detkit.engine.encoding import ResultEncoder
from detkit.engine.stepper import seed_device
from detkit.models.rcnn import RCNN
from detkit.ops import fast_paths
from detkit.preprocess import DamagedImage, Size, read_image, resized_size
from detkit.settings import PreprocessSettings, Settings
from detkit.structures import Images, Objects

log = logging.getLogger(__name__)


_GPU_BATCH_PIXELS, _MOST_IN_BATCH = 9_000_000, 16
# Starting a process takes about as long as reading, or encoding, this many images.
_IMAGES_PER_READER, _IMAGES_PER_ENCODER = 8, 32


class _Loaded(NamedTuple):
    indices: list[int]  # of the images that could be read
    images: Resized | list[Image.Image]
    damaged: list[str]  # a message for each of the others


class _Batches(Dataset[_Loaded]):
    """Reads the images of a list of indices, and with `resizes` makes a batch of them."""

    def __init__(self, split: Split, settings: PreprocessSettings, resizes: bool) -> None:
        self._split, self._settings, self._resizes = split, settings, resizes

    def __getitem__(self, indices: list[int]) -> _Loaded:
        images, damaged = {}, []
        for index in indices:
            try:
                images[index] = read_labelled_image(self._split, index, self._settings.white_level)
            except DamagedImage as error:
                damaged.append(str(error))
        pictures = list(images.values())
        ready = resize_images(pictures, self._settings) if pictures and self._resizes else pictures
        return _Loaded(list(images), ready, damaged)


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
    watch: Callable[[int, Objects], None] | None = None,
) -> tuple[list[dict[str, Any]], list[str]]:
    """Results, numbered as `Split.to_coco` is, and a message for each damaged image.

    `watch` is shown the index of each of this process's images with its detections, in any order.
    """
    share = range(team.rank, len(split), team.size)
    workers = count_workers(settings.data.workers, device)
    batches = [[index] for index in share]
    if isinstance(detector, ModelDetector):
        batches = batches_of_equal_canvas(
            {index: detector.canvas(split.frame_of(index)) for index in share},
            batch_pixels(device),
        )
    loader = DataLoader(
        _Batches(split, settings.preprocess, isinstance(detector, ModelDetector)),
        batch_size=None,
        sampler=batches,
        num_workers=min(workers, len(share) // _IMAGES_PER_READER, len(batches)),
        collate_fn=unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=leave_signals_to_parent,
    )
    encoders = min(workers, len(share) // _IMAGES_PER_ENCODER)
    damaged = []
    with Progress("Predicting") as progress, ResultEncoder(split.classes, encoders) as encoder:
        for done, batch in enumerate(loader):
            progress.update(done / len(batches))
            damaged += batch.damaged
            for index, objects in zip(batch.indices, _detect(detector, batch.images), strict=True):
                encoder.add(objects, index + 1, split.size_of(index))
                if watch:
                    watch(index, objects)
        shares = team.gather((encoder.finish(), damaged))
    results = sorted((entry for part, _ in shares for entry in part), key=lambda e: e["image_id"])
    return results, [message for _, part in shares for message in part]


def batch_pixels(device: torch.device) -> int:
    """How many pixels a batch may hold. A CPU gains nothing from batches."""
    return _GPU_BATCH_PIXELS if fast_paths.are_on(device) else 0


def batches_of_equal_canvas(canvases: Mapping[int, Size], pixels: int) -> list[list[int]]:
    """Group images by their canvas, as other padding would make a result depend on its batch."""
    groups = collections.defaultdict(list)
    for index, canvas in canvases.items():
        groups[canvas].append(index)
    batches = []
    for (height, width), indices in groups.items():
        size = min(max(1, pixels // (height * width)), _MOST_IN_BATCH)
        batches += [indices[first : first + size] for first in range(0, len(indices), size)]
    return sorted(batches)


def _detect(detector: Detector, batch: Resized | list[Image.Image]) -> list[Objects]:
    if not isinstance(batch, Resized):
        return [detector(image) for image in batch]
    assert isinstance(detector, ModelDetector)
    try:
        return detector.detect_batch(batch)
    except torch.OutOfMemoryError:
        if len(batch.originals) == 1:
            raise
    # Outside the handler, whose traceback holds on to the failed pass's tensors.
    halves = zip(*(field.chunk(2) for field in (*batch.images, batch.originals)), strict=True)
    return [
        objects
        for pixels, sizes, originals in halves
        for objects in _detect(detector, Resized(Images(pixels, sizes), originals))
    ]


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
        with autocast(device, choose_dtype(settings.train.precision, device)):
            losses = model.losses(to_device(images, device), to_device(targets, device))
        yield {name: loss.item() for name, loss in losses.items()}
