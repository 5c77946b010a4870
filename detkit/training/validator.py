"""Validation during training: the metrics, the losses, and pictures for TensorBoard."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from detkit.config.schema import Settings
from detkit.data.pipeline.collate import collate
from detkit.data.pipeline.dataset import load_validation_example
from detkit.data.pipeline.mask_points import sample_mask_points
from detkit.data.split import Split
from detkit.evaluation.evaluator import predict_split, read_labelled_image
from detkit.evaluation.metrics import find_tasks, score
from detkit.images.bands import BandImage
from detkit.images.decoding import DamagedImage
from detkit.images.windowed import AnyImage, crop
from detkit.inference.drawing import close_up, draw_prediction
from detkit.inference.results import make_prediction, to_results
from detkit.inference.runners import ModelRunner, Runner, full_runner
from detkit.inference.tiling import translate
from detkit.models.rcnn import RCNN
from detkit.structures import Instances, Size
from detkit.training.validation_sample import (
    Box,
    Costs,
    Sample,
    choose_sample,
    count_tiles,
    crop_ground_truth,
)
from detkit.utils.devices import autocast, choose_dtype, seed_device
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)

_MAX_PICTURES, _PICTURE_SIDE = 4, 640
_TIMING_IMAGES = (0, 1, 0)  # an image's first pass also sets up kernels for its size
_SCORING_SECONDS = 1.0
_MAX_SHARE, _SAMPLE_SHARE = 0.5, 0.15  # of a time budget: for a whole validation, and for a sample


class Validation(NamedTuple):
    """The result of one validation."""

    metrics: dict[str, Any]
    losses: dict[str, float]
    pictures: list[Image.Image]


class Validator:
    """Evaluates a model on the validation split, sharded over the ranks."""

    def __init__(
        self, split: Split, settings: Settings, device: torch.device, group: ProcessGroup
    ) -> None:
        self._split, self._settings, self._device, self._group = split, settings, device, group
        self._sample, self._has_reported = Sample(split), False

    def __call__(self, model: RCNN) -> Validation:
        (split, windows), settings = self._sample, self._settings
        pictures: list[Image.Image] = []

        def draw(index: int, objects: Instances, image: AnyImage | None = None) -> None:
            if self._group.is_main and len(pictures) < _MAX_PICTURES:
                image = image or read_labelled_image(split, index, settings.preprocess)
                image, objects = _closer(image, objects, settings)
                found = make_prediction(objects, split.classes, (image.height, image.width))
                shown = found.above(settings.predict.score_threshold)
                edges = settings.model.keypoint_head.edge_indices
                pictures.append(draw_prediction(image, shown, _PICTURE_SIDE, edges))

        runner = full_runner(untiled := self._runner(model), settings, split.classes)
        if windows:
            results, damaged = self._predict_windows(runner, windows, draw)
        else:
            results, damaged = predict_split(
                runner, split, settings, self._device, self._group, draw
            )
        if not self._has_reported:
            self._has_reported = untiled.notices.report()
        for message in damaged:
            log.warning("%s Its objects count as missed in validation.", message)
        if split is not self._split:
            log.warning("These metrics are of %s only; `eval` scores all.", self._describe_sample())
        losses = validation_losses(model, split, settings, self._device, self._group)
        return Validation(self._group.on_main(lambda: self._score(results)), losses, pictures)

    def _runner(self, model: RCNN) -> ModelRunner:
        dtype = choose_dtype(self._settings.train.precision, self._device)
        return ModelRunner(model.eval(), self._settings, self._device, dtype)

    def _predict_windows(
        self, runner: Runner, windows: list[Box], on_window: Callable[..., None]
    ) -> tuple[list[dict[str, Any]], list[str]]:
        """Do as `predict_split` does, in a window of each image."""
        split, results, damaged = self._sample.split, [], []
        for index in range(self._group.rank, len(split), self._group.world_size):
            try:
                image = read_labelled_image(split, index, self._settings.preprocess)
                image = crop(image, windows[index])
            except DamagedImage as error:
                damaged.append(str(error))
                continue
            objects = runner(image)
            on_window(index, objects, image)
            objects = translate(objects, *windows[index][:2])
            found = make_prediction(objects, split.classes, split.size_of(index))
            results += to_results(found, index + 1, range(1, len(split.classes) + 1))
        shards = self._group.all_gather((results, damaged))
        return [e for own, _ in shards for e in own], [m for _, own in shards for m in own]

    def _score(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        ground_truth = self._sample.split.to_coco()
        if self._sample.windows:
            ground_truth = crop_ground_truth(ground_truth, self._sample.windows)
        tasks = find_tasks(ground_truth, results, self._settings.model.mask_head.enabled)
        note = {} if self._sample.split is self._split else {"sample": self._describe_sample()}
        return {task: score(ground_truth, results, task).metrics | note for task in tasks}

    def _describe_sample(self) -> str:
        split, windows = self._sample
        images = f"{len(split):,} of the {len(self._split):,} validation images"
        if not windows:
            return images
        side = max(max(x2 - x1, y2 - y1) for x1, y1, x2, y2 in windows)
        return f"one window of {side:,} pixels a side in {images}"

    def estimate_seconds(self, model: RCNN) -> float:
        """Estimate a validation's duration from a few images, or from one tile.

        An untrained model makes many detections, so this is an overestimate. If it is over half
        of the time budget, validation is from now on of a sample, whose duration is returned.
        """
        train, predict, ranks = self._settings.train, self._settings.predict, self._group.world_size
        costs = Costs(*self._group.all_reduce_max(*self._measure(model)))

        def seconds(sample: Sample) -> float:
            tiles, images = count_tiles(sample, predict), len(sample.split)
            total = costs.seconds(tiles, images, train.validation_loss_images)
            return _SCORING_SECONDS + total / min(ranks, images)

        whole, budget = seconds(Sample(self._split)), 60 * (train.max_minutes or math.inf)
        if whole > _MAX_SHARE * budget:
            allowed = _SAMPLE_SHARE * budget * ranks
            sample = choose_sample(
                self._split, predict, costs, train.validation_loss_images, allowed
            )
            if seconds(sample) < whole - _SCORING_SECONDS:
                self._sample = sample
                log.warning(
                    "A whole validation would take about %.0f s of the budget's %.0f s, so it is "
                    "limited to %s. Raise train.max_minutes to validate on all.",
                    *(whole, budget, self._describe_sample()),
                )
        return seconds(self._sample)

    def _measure(self, model: RCNN) -> Costs:
        """Return the shortest times to read an image, and to detect and encode its objects."""
        split, side, runner = self._split, self._settings.predict.tile_size, self._runner(model)
        images, read, detect = {}, [], []
        largest = int(split.sizes.prod(1).argmax())  # all tiles have one size, so one will do
        for index in [largest] * 2 if side else [n % len(split) for n in _TIMING_IMAGES]:
            if index not in images:
                start = time.monotonic()
                try:
                    image = read_labelled_image(split, index, self._settings.preprocess)
                except DamagedImage:
                    image = _blank(split.size_of(index), self._settings)  # validation reports it
                read.append(time.monotonic() - start)
                width, height = (min(own, side or own) for own in image.size)
                images[index] = crop(image, (0, 0, width, height))
            start = time.monotonic()
            found = make_prediction(runner(images[index]), split.classes, images[index].size[::-1])
            to_results(found, 0, range(len(split.classes)))
            detect.append(time.monotonic() - start)
        return Costs(min(read), min(detect))


def _closer(image: AnyImage, objects: Instances, settings: Settings) -> tuple[AnyImage, Instances]:
    """Return a large image's close-up of its best detection, with the detections inside that."""
    focus = objects.boxes[0].float().numpy() if len(objects.boxes) else np.zeros(4)
    if (window := close_up((image.height, image.width), focus, settings.preprocess)) is None:
        return image, objects
    low, high = torch.tensor(window).reshape(2, 2)
    is_inside = ((objects.boxes[:, :2] >= low) & (objects.boxes[:, 2:] <= high)).all(1)
    return crop(image, window), translate(objects.select(is_inside), -window[0], -window[1])


def _blank(size: Size, settings: Settings) -> AnyImage:
    """Return a black image of `size`, or of one tile, as the model takes it."""
    preprocess, side = settings.preprocess, settings.predict.tile_size
    height, width = (min(own, side or own) for own in size)
    if preprocess.levels:
        return BandImage(np.zeros((height, width, len(preprocess.band_indices)), np.float32))
    return Image.new("RGB", (width, height))


@torch.no_grad()
def validation_losses(
    model: RCNN, split: Split, settings: Settings, device: torch.device, group: ProcessGroup
) -> dict[str, float]:
    """Return the mean losses on evenly spaced images, with the same random sampling every time."""
    count = min(settings.train.validation_loss_images, len(split))
    chosen = np.linspace(0, len(split) - 1, count).astype(int)[group.rank :: group.world_size]
    local = list(_losses(model, split, chosen.tolist(), settings, device))
    rows = [row for shard in group.all_gather(local) for row in shard]
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}
    return {"loss": sum(means.values()), **means} if means else {}


def _losses(
    model: RCNN, split: Split, indices: list[int], settings: Settings, device: torch.device
) -> Iterator[dict[str, float]]:
    for index in indices:
        try:
            examples = [load_validation_example(split, index, settings)]
        except DamagedImage:
            continue  # `predict_split` reports it
        images, targets = collate(examples)
        points = sample_mask_points(
            examples, settings.model.mask_head, np.random.default_rng(index)
        )
        further: dict[str, Any] = {} if points is None else {"mask_points": points.to(device)}
        seed_device(index, device)
        with autocast(device, choose_dtype(settings.train.precision, device)):
            losses = model.losses(images.to(device), targets.to(device), **further)
        yield {name: loss.item() for name, loss in losses.items()}
