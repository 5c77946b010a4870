"""Loads a checkpoint or an ONNX file for prediction."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from detkit.checkpoint.exported import exported_settings, from_metadata
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.checkpoint.restore import prediction_settings, restore_model
from detkit.config import schema
from detkit.config.schema import Settings
from detkit.errors import InputError
from detkit.inference.onnx_runtime import open_onnx
from detkit.inference.runners import ExportedRunner, ModelRunner
from detkit.structures import Category
from detkit.utils.devices import choose_device, choose_dtype
from detkit.utils.files import user_path

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    """A model that is ready to predict, with the settings and classes stored in its file."""

    runner: ModelRunner | ExportedRunner
    settings: Settings
    classes: list[Category]
    held_out: list[str] | None  # the validation images, if detkit chose them


def load_runner(
    name: str,
    overrides: Mapping[str, Any],
    sources: Mapping[str, str] | None = None,
    is_for_users: bool = False,
) -> LoadedModel:
    """Load the checkpoint or ONNX file `name`, with the config keys in `overrides` changed.

    `is_for_users` means that the detections are not to be scored. Then a GPU runs in half precision
    by default, and a `predict.score_threshold` below the model's own threshold lowers that too. An
    ONNX file's threshold is fixed, so there it only causes a warning.
    """
    if Path(name).suffix.lower() == ".onnx":
        return _load_onnx(name, overrides, sources, is_for_users)
    checkpoint, settings = read_for_prediction(name, overrides, sources)
    if is_for_users:
        lowest = min(settings.predict.score_threshold, settings.model.detections.score_threshold)
        settings = schema.update(settings, {"model.detections.score_threshold": lowest})
    device = choose_device(settings.device)
    model = restore_model(checkpoint, settings, name).to(device)
    precision = settings.predict.precision
    dtype = choose_dtype("fp32" if precision == "auto" and not is_for_users else precision, device)
    runner = ModelRunner(model, settings, device, dtype)
    return LoadedModel(runner, settings, checkpoint.classes, checkpoint.held_out)


def read_for_prediction(
    name: str, overrides: Mapping[str, Any], sources: Mapping[str, str] | None
) -> tuple[Checkpoint, Settings]:
    """Return the checkpoint `name`, and its settings with `overrides` applied."""
    if Path(name).suffix.lower() in (".onnx", ".pt2"):
        raise InputError(
            f"{name} is an exported model. Give the checkpoint that it was made from. "
            "Of the exported formats, eval, predict and Predictor take ONNX."
        )
    class_names = schema.to_settings(schema.select(overrides, ["class_names"]), sources).class_names
    checkpoint = read_checkpoint(name, class_names)
    return checkpoint, prediction_settings(checkpoint, name, overrides, sources)


def _load_onnx(
    name: str,
    overrides: Mapping[str, Any],
    sources: Mapping[str, str] | None,
    is_for_users: bool,
) -> LoadedModel:
    path = user_path(name)
    model = open_onnx(path)
    exported = from_metadata(model.metadata, path)
    settings = exported_settings(exported, name, overrides, sources)
    lowest = settings.model.detections.score_threshold
    if is_for_users and settings.predict.score_threshold < lowest:
        log.warning("%s holds no detections that score %g or less.", name, lowest)
    runner = ExportedRunner(model.run, settings, model.fixed_size, name)
    return LoadedModel(runner, settings, exported.classes, exported.held_out)
