"""Validation during training: the metrics, the losses, and pictures for TensorBoard."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from detkit.data.split import Split
from detkit.detector import ModelDetector, with_tiles
from detkit.devices import choose_dtype
from detkit.engine.distributed import Team
from detkit.engine.evaluator import predict_split, read_labelled_image, validation_losses
from detkit.evaluation.metrics import find_tasks, score
from detkit.models.rcnn import RCNN
from detkit.prediction import make_prediction
from detkit.settings import Settings
from detkit.structures import Objects
from detkit.visualize import draw_prediction

log = logging.getLogger(__name__)

_PICTURES, _PICTURE_SIDE = 4, 640
_TRIAL_IMAGES = (0, 1, 0)  # an image's first pass also sets up kernels for its size


class Validation(NamedTuple):
    metrics: dict[str, Any]
    losses: dict[str, float]
    pictures: list[Image.Image]


class Validator:
    def __init__(self, split: Split, settings: Settings, device: torch.device, team: Team) -> None:
        self._split, self._settings, self._device, self._team = split, settings, device, team

    def __call__(self, model: RCNN) -> Validation:
        pictures: list[Image.Image] = []

        def draw(index: int, objects: Objects) -> None:
            if self._team.is_first and len(pictures) < _PICTURES:
                split, settings = self._split, self._settings
                image = read_labelled_image(split, index, settings.preprocess.white_level)
                found = make_prediction(objects, split.classes, split.size_of(index))
                shown = found.above(settings.predict.score_threshold)
                edges = settings.model.keypoint_head.edge_rows
                pictures.append(draw_prediction(image, shown, _PICTURE_SIDE, edges))

        results, damaged = self._predict(model, self._split, self._team, draw)
        for message in damaged:
            log.warning("%s Its objects count as missed in validation.", message)
        losses = validation_losses(model, self._split, self._settings, self._device, self._team)
        return Validation(self._team.on_first(lambda: self._score(results)), losses, pictures)

    def _predict(
        self, model: RCNN, split: Split, team: Team, watch: Callable[..., None] | None = None
    ) -> tuple[list[dict[str, Any]], list[str]]:
        dtype = choose_dtype(self._settings.train.precision, self._device)
        detector = ModelDetector(model.eval(), self._settings, self._device, dtype)
        detector = with_tiles(detector, self._settings)  # type: ignore[assignment]
        return predict_split(detector, split, self._settings, self._device, team, watch)

    def _score(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        truth = self._split.to_coco()
        tasks = find_tasks(truth, results, self._settings.model.mask_head.enabled)
        return {task: score(truth, results, task).metrics for task in tasks}

    def estimate_seconds(self, model: RCNN) -> float:
        """From a few images. An untrained model finds too much, so this errs on the long side."""
        count = len(self._split)
        per_image = math.inf
        for index in _TRIAL_IMAGES:
            start = time.monotonic()
            self._predict(model, self._split.subset(np.arange(count) == index % count), Team())
            per_image = min(per_image, time.monotonic() - start)
        passes = count + min(count, self._settings.train.validation_loss_images)
        return 1 + per_image * passes / self._team.size
