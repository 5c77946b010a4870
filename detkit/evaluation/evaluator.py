"""Runs a model over a split. With several processes, each image is seen by exactly one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from detkit.config.schema import PreprocessSettings, Settings
from detkit.data.pipeline.workers import (
    count_workers,
    identity_collate,
    ignore_stop_signals,
    iterate,
)
from detkit.data.split import Split
from detkit.evaluation.encoding import ResultEncoder
from detkit.images.decoding import DamagedImage, open_image
from detkit.images.windowed import AnyImage
from detkit.inference.batching import GPU_BATCH_PIXELS, batches_of_equal_canvas, detect_in_halves
from detkit.inference.runners import ModelRunner, Resized, Runner, resize_images
from detkit.ops import fast_paths
from detkit.structures import Instances
from detkit.utils.console import Progress
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)


# Starting a process takes about as long as reading, or encoding, this many images.
_IMAGES_PER_READER, _IMAGES_PER_ENCODER = 8, 32


class _Loaded(NamedTuple):
    indices: list[int]  # of the images that could be read
    images: Resized | list[AnyImage]
    damaged: list[str]  # a message for each of the others


class _Batches(Dataset[_Loaded]):
    """Reads the images at a list of indices and, if `resizes`, resizes and pads them to a batch."""

    def __init__(self, split: Split, settings: PreprocessSettings, resizes: bool) -> None:
        self._split, self._settings, self._resizes = split, settings, resizes

    def __getitem__(self, indices: list[int]) -> _Loaded:
        images, damaged = {}, []
        for index in indices:
            try:
                images[index] = read_labelled_image(self._split, index, self._settings)
            except DamagedImage as error:
                damaged.append(str(error))
        pictures = list(images.values())
        ready = resize_images(pictures, self._settings) if pictures and self._resizes else pictures
        return _Loaded(list(images), ready, damaged)


def read_labelled_image(split: Split, index: int, settings: PreprocessSettings | None) -> AnyImage:
    """Read the split's image `index`, resized if needed to the size that its labels refer to."""
    frame = split.size_of(index)
    image = open_image(Path(split.paths[index]), settings, frame)
    return (
        image if image.size == frame[::-1] else image.resize(frame[::-1], Image.Resampling.BILINEAR)
    )


def predict_split(
    runner: Runner,
    split: Split,
    settings: Settings,
    device: torch.device,
    group: ProcessGroup,
    on_image: Callable[[int, Instances], None] | None = None,
    on_stop: Callable[[list[dict[str, Any]]], None] | None = None,
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the COCO results of all ranks, and a message for each damaged image.

    The results use the ids of `Split.to_coco`. `on_image` is called with the index and the
    detections of each of this rank's images, in any order. If an exception ends the work,
    `on_stop` first gets the results that this rank has finished.
    """
    shard = range(group.rank, len(split), group.world_size)
    workers = count_workers(settings.data.workers, device)
    batches = [[index] for index in shard]
    if isinstance(runner, ModelRunner):
        batches = batches_of_equal_canvas(
            {index: runner.canvas(split.frame_of(index)) for index in shard},
            batch_pixels(device),
            settings.predict.batch_size,
        )
    loader = DataLoader(
        _Batches(split, settings.preprocess, isinstance(runner, ModelRunner)),
        batch_size=None,
        sampler=batches,
        num_workers=min(workers, len(shard) // _IMAGES_PER_READER, len(batches)),
        collate_fn=identity_collate,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
    )
    encoders = min(workers, len(shard) // _IMAGES_PER_ENCODER)
    damaged = []
    with (
        Progress("Predicting") as progress,
        ResultEncoder(split.classes, encoders, settings.model.attributes) as encoder,
    ):
        try:
            for done, batch in enumerate(iterate(loader)):
                progress.update(done / len(batches))
                damaged += batch.damaged
                try:
                    detections = _detect(runner, batch.images)
                except DamagedImage as error:  # in a window of a large raster
                    damaged.append(str(error))
                    continue
                for index, objects in zip(batch.indices, detections, strict=True):
                    encoder.add(objects, index + 1, split.size_of(index))
                    if on_image:
                        on_image(index, objects)
        except BaseException:
            if on_stop:
                on_stop(encoder.finished())
            raise
        shards = group.all_gather((encoder.finish(), damaged))
    results = sorted((entry for part, _ in shards for entry in part), key=lambda e: e["image_id"])
    return results, [message for _, part in shards for message in part]


def batch_pixels(device: torch.device) -> int:
    """Return the maximum number of pixels in a batch: 0 on a CPU, where batching gains nothing."""
    return GPU_BATCH_PIXELS if fast_paths.is_enabled(device) else 0


def _detect(runner: Runner, batch: Resized | list[AnyImage]) -> list[Instances]:
    if not isinstance(batch, Resized):
        return [runner(image) for image in batch]
    assert isinstance(runner, ModelRunner)
    return detect_in_halves(runner, batch)
