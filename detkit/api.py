"""The functions that take a config: the commands from Python, and the start of one's own loop."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detkit.autoconfig.rules import resolve
from detkit.commands import add_masks as add_masks_command
from detkit.commands import audit as audit_command
from detkit.commands import convert as convert_command
from detkit.commands import evaluate as evaluate_command
from detkit.commands import train as train_command
from detkit.commands.sections import SECTIONS
from detkit.config.compose import Config
from detkit.models.rcnn import RCNN
from detkit.structures import Category
from detkit.training.hooks import Hook
from detkit.training.own_loop import Data
from detkit.training.run_folder import Run
from detkit.training.setup import resolve_with_data
from detkit.training.starting_weights import build_initial_model, find_starting_weights
from detkit.utils.console import default_logging
from detkit.utils.host import library_call

PathLike = str | os.PathLike[str]


@library_call()
def train(
    config: PathLike, overrides: Mapping[str, Any] | None = None, *, hooks: Sequence[Hook] = ()
) -> Run:
    """Train a model, as the `train` command does.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Config keys to change, dotted or nested.
        hooks: Objects that follow the run.

    Returns:
        The run's files and its best metrics.

    Raises:
        InputError: The config or the data has a mistake, which the message names.
    """
    composed = Config(config, overrides)
    composed.restrict("train", SECTIONS["train"])
    return train_command.train(composed, hooks)


@library_call()
def evaluate(
    checkpoint: PathLike | None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Score a model and write its report, as the `eval` command does.

    Args:
        checkpoint: A checkpoint or ONNX file, or a run's folder. None scores the results file that
            the key `predictions` names.
        overrides: Config keys, dotted or nested, with `data.root` among them.

    Returns:
        The content of `metrics.json`.

    Raises:
        InputError: The config, the data or the checkpoint has a mistake, which the message names.
    """
    composed = Config(None, {**(overrides or {}), "checkpoint": checkpoint})
    composed.restrict("eval", SECTIONS["eval"])
    return evaluate_command.evaluate(composed)


@default_logging()
def convert(
    root: PathLike | Sequence[PathLike] | None, overrides: Mapping[str, Any] | None = None
) -> Path:
    """Check a data set and write it in another format, as the `convert` command does.

    Args:
        root: The value of `data.root`. None reads the labels that `data.train.annotations` names.
        overrides: Config keys, dotted or nested, such as `output_dir` and `convert.format`.

    Returns:
        The folder that was written, which is a `data.root` itself.

    Raises:
        InputError: The config or the data has a mistake, which the message names.
    """
    composed = Config(None, {**(overrides or {}), **({"data.root": root} if root else {})})
    composed.restrict("convert", SECTIONS["convert"])
    return convert_command.convert(composed)


@library_call()
def audit(checkpoint: PathLike, overrides: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """Rank a data set's suspect labels and write their page, as the `audit` command does.

    Args:
        checkpoint: A checkpoint, or a run's folder.
        overrides: Config keys, dotted or nested, with `data.root` among them.

    Returns:
        The content of `suspects.json`.

    Raises:
        InputError: The config, the data or the checkpoint has a mistake, which the message names.
    """
    composed = Config(None, {**(overrides or {}), "checkpoint": checkpoint})
    composed.restrict("audit", SECTIONS["audit"])
    return audit_command.audit(composed)


@library_call()
def add_masks(
    root: PathLike | Sequence[PathLike] | None, overrides: Mapping[str, Any] | None = None
) -> Path:
    """Give each box a mask with SAM 2, in a copy of the set, as the `add_masks` command does.

    Args:
        root: The value of `data.root`. None reads the labels that `data.train.annotations` names.
        overrides: Config keys, dotted or nested, such as `output_dir` and `add_masks.model`.

    Returns:
        The folder that was written, which is a `data.root` itself.

    Raises:
        InputError: The config or the data has a mistake, which the message names.
    """
    composed = Config(None, {**(overrides or {}), **({"data.root": root} if root else {})})
    composed.restrict("add_masks", SECTIONS["add_masks"])
    return add_masks_command.add_masks(composed)


@default_logging()
def build_model(
    config: PathLike, overrides: Mapping[str, Any] | None = None, *, num_classes: int
) -> RCNN:
    """Build a new model for a loop of your own. `save` makes a checkpoint of it.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Config keys to change, dotted or nested.
        num_classes: The classes, without the background. If `weights` has as many, they are kept.

    Returns:
        The model on the CPU, with its starting weights.

    Raises:
        InputError: The config has a mistake, which the message names.
    """
    composed = Config(config, overrides)
    start = find_starting_weights(composed)
    inherited = dict(start.settings) if start else {}
    if start and composed.settings().model.extra_heads:  # there is no data to take them from
        inherited["model.attributes"] = start.checkpoint.settings["model.attributes"]
    settings, _ = resolve(composed, None, inherited)
    classes = [Category(id, f"new class {id}") for id in range(1, num_classes + 1)]
    if start and len(start.checkpoint.classes) == num_classes:
        classes = start.checkpoint.classes
    return build_initial_model(settings, classes, start)


@default_logging()
def load_data(config: PathLike, overrides: Mapping[str, Any] | None = None) -> Data:
    """Read and check a data set for a loop of your own, and choose the `auto` values for it.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Config keys to change, dotted or nested, with `data.root` among them.

    Returns:
        The data, which builds its loaders and a model to match.

    Raises:
        InputError: The config or the data has a mistake, which the message names.
    """
    composed = Config(config, overrides)
    composed.restrict("load_data", SECTIONS["train"])
    start = find_starting_weights(composed)
    return Data(*resolve_with_data(composed, start), start)
