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
from detkit.data.split import Split
from detkit.evaluation.evaluator import predict_split, read_labelled_image
from detkit.evaluation.metrics import find_tasks, score
from detkit.images.decoding import DamagedImage
from detkit.inference.drawing import draw_prediction
from detkit.inference.results import make_prediction
from detkit.inference.runners import ModelRunner, with_tiles
from detkit.models.rcnn import RCNN
from detkit.structures import Instances
from detkit.utils.devices import autocast, choose_dtype, seed_device
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)

_MAX_PICTURES, _PICTURE_SIDE = 4, 640
_TIMING_IMAGES = (0, 1, 0)  # an image's first pass also sets up kernels for its size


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

    def __call__(self, model: RCNN) -> Validation:
        pictures: list[Image.Image] = []

        def draw(index: int, objects: Instances) -> None:
            if self._group.is_main and len(pictures) < _MAX_PICTURES:
                split, settings = self._split, self._settings
                image = read_labelled_image(split, index, settings.preprocess.white_level)
                found = make_prediction(objects, split.classes, split.size_of(index))
                shown = found.above(settings.predict.score_threshold)
                edges = settings.model.keypoint_head.edge_indices
                pictures.append(draw_prediction(image, shown, _PICTURE_SIDE, edges))

        results, damaged = self._predict(model, self._split, self._group, draw)
        for message in damaged:
            log.warning("%s Its objects count as missed in validation.", message)
        losses = validation_losses(model, self._split, self._settings, self._device, self._group)
        return Validation(self._group.on_main(lambda: self._score(results)), losses, pictures)

    def _predict(
        self,
        model: RCNN,
        split: Split,
        group: ProcessGroup,
        on_prediction: Callable[..., None] | None = None,
    ) -> tuple[list[dict[str, Any]], list[str]]:
        dtype = choose_dtype(self._settings.train.precision, self._device)
        runner = ModelRunner(model.eval(), self._settings, self._device, dtype)
        runner = with_tiles(runner, self._settings)  # type: ignore[assignment]
        return predict_split(runner, split, self._settings, self._device, group, on_prediction)

    def _score(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        ground_truth = self._split.to_coco()
        tasks = find_tasks(ground_truth, results, self._settings.model.mask_head.enabled)
        return {task: score(ground_truth, results, task).metrics for task in tasks}

    def estimate_seconds(self, model: RCNN) -> float:
        """Estimate a validation's duration from a few images.

        An untrained model makes many detections, so this is an overestimate.
        """
        count = len(self._split)
        per_image = math.inf
        for index in _TIMING_IMAGES:
            start = time.monotonic()
            self._predict(
                model, self._split.subset(np.arange(count) == index % count), ProcessGroup()
            )
            per_image = min(per_image, time.monotonic() - start)
        passes = count + min(count, self._settings.train.validation_loss_images)
        return 1 + per_image * passes / self._group.world_size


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
            images, targets = collate([load_validation_example(split, index, settings)])
        except DamagedImage:
            continue  # `predict_split` reports it
        seed_device(index, device)
        with autocast(device, choose_dtype(settings.train.precision, device)):
            losses = model.losses(images.to(device), targets.to(device))
        yield {name: loss.item() for name, loss in losses.items()}
