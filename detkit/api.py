"""The commands as Python functions. `overrides` are config keys, dotted or nested."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from detkit.autoconfig.rules import resolve
from detkit.commands import evaluate as evaluation
from detkit.commands import train as training
from detkit.commands.sections import SECTIONS
from detkit.config.compose import Config
from detkit.models.rcnn import RCNN
from detkit.structures import Category
from detkit.training.hooks import Hook
from detkit.training.run_folder import Run
from detkit.training.starting_weights import build_initial_model, find_starting_weights
from detkit.utils.console import start_logging

PathLike = str | os.PathLike[str]


def train(
    config: PathLike, overrides: Mapping[str, Any] | None = None, *, hooks: Sequence[Hook] = ()
) -> Run:
    """Trains with a preset's name or the path of a YAML file.

    Raises:
        InputError: The config or the data has a mistake, which the message names.
    """
    start_logging()
    composed = Config(config, overrides)
    composed.restrict("train", SECTIONS["train"])
    return training.train(composed, hooks)


def evaluate(
    checkpoint: PathLike | None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Scores a checkpoint, or with None the file in `predictions`. Returns `metrics.json`."""
    start_logging()
    composed = Config(None, {**(overrides or {}), "checkpoint": checkpoint})
    composed.restrict("eval", SECTIONS["eval"])
    return evaluation.evaluate(composed)


def build_model(
    config: PathLike, overrides: Mapping[str, Any] | None = None, *, num_classes: int
) -> RCNN:
    """A new model for your own loop, with `losses(images, targets)` and `predict(images)`.

    `num_classes` does not count the background. If `weights` has as many, its classes are kept.
    """
    start_logging()
    composed = Config(config, overrides)
    start = find_starting_weights(composed)
    settings, _ = resolve(composed, None, start.settings if start else None)
    classes = [Category(id, f"new class {id}") for id in range(1, num_classes + 1)]
    if start and len(start.checkpoint.classes) == num_classes:
        classes = start.checkpoint.classes
    return build_initial_model(settings, classes, start)
