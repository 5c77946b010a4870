"""The `finetune` suite: `finetune_lite` against a slim torchvision model, at equal time."""

import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from detkit.benchmark.finetune_baseline import score_baseline, train_baseline
from detkit.benchmark.timing import Case, time_call
from detkit.commands.train import train
from detkit.config.compose import Config, ResolvedValues
from detkit.data.loading import load_training_data
from detkit.data.split import Split
from detkit.inference.predictor import Predictor
from detkit.training.hooks import Hook

_MINUTES, _TIMED_IMAGES = 5, 8


class _LastValidation(Hook):
    """Keeps the step and the figures of the last weights."""

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        self.step, self.metrics = step, metrics


def run_finetune(config: Config, device: torch.device, folder: Path) -> Iterator[Case]:
    """Compare both models on each of `sets`, or on `data.root`. The user's keys go to training."""
    keys = {key: value for key, value in config.user.items() if key not in ("suite", "sets")}
    keys = {"train.max_minutes": _MINUTES} | keys | {"overwrite": True}
    roots = config.settings().sets
    if not roots:
        yield _compare("finetune", keys | {"output_dir": str(folder / "finetune")}, device)
    for root in roots:  # so that a wrong last one does not fail after an hour
        settings = Config("finetune_lite", ResolvedValues(keys | {"data.root": root})).settings()
        load_training_data(settings.data, settings.seed)
    for number, root in enumerate(roots, 1):
        own = {"data.root": root, "output_dir": str(folder / f"finetune_{number}")}
        yield _compare(root, keys | own, device)


def _compare(name: str, keys: dict[str, Any], device: torch.device) -> Case:
    config, last = Config("finetune_lite", ResolvedValues(keys)), _LastValidation()
    start = time.monotonic()
    run = train(config, [last])
    seconds, settings = time.monotonic() - start, config.settings()

    data = load_training_data(settings.data, settings.seed)
    budget = 60 * (settings.train.max_minutes or seconds / 60)
    torch.manual_seed(settings.seed)
    model, details = train_baseline(data, budget, device)
    theirs = score_baseline(model, data.val, data.train.has_masks, device)
    task, predictor = list(theirs)[-1], Predictor(run.last_checkpoint, device=device)
    return {
        "name": name,
        "seconds": seconds,
        "peer": "slim torchvision",
        "peer_seconds": budget,
        "speedup": budget / seconds,
        "AP": _by_task(run.metrics, "AP"),
        "last_AP": _by_task(last.metrics, "AP"),
        "last_AP50": _by_task(last.metrics, "AP50"),
        "peer_AP": _by_task(theirs, "AP"),
        "peer_AP50": _by_task(theirs, "AP50"),
        "margin": (run.metrics[task]["AP"] or 0) - (theirs[task]["AP"] or 0),
        "steps": last.step,
        "predict_seconds": _time_prediction(predictor, data.val, device),
        **details,
    }


def _by_task(metrics: Mapping[str, Any], figure: str) -> dict[str, float | None]:
    return {task: figures[figure] for task, figures in metrics.items()}


def _time_prediction(predictor: Predictor, split: Split, device: torch.device) -> float:
    """Return the seconds from an image's file to its detections: the median of three rounds."""
    paths = list(split.paths)[:_TIMED_IMAGES]
    rounds = [time_call(lambda: predictor(paths), device) for _ in range(3)]
    return statistics.median(rounds) / len(paths)
