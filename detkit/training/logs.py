"""A run's logs: JSON lines, TensorBoard events and the progress bar.

On resuming, each is truncated to the checkpoint's step, so that it reads as one unbroken run.
"""

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from detkit.evaluation.table import summary_line
from detkit.training.hooks import Hook
from detkit.training.run_folder import RunFolder
from detkit.utils.console import Progress
from detkit.utils.files import explain_write_errors, write_text

log = logging.getLogger(__name__)


class JsonLog(Hook):
    """Appends a JSON line to `log.jsonl` per step, and to `validation.jsonl` per validation."""

    def __init__(self, folder: RunFolder, validated_step: int) -> None:
        self._folder, self._validated_step = folder, validated_step

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        _truncate(self._folder.log, step)
        _truncate(self._folder.validations, self._validated_step)

    def on_step(self, record: Mapping[str, Any]) -> None:
        _append(self._folder.log, record)

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        _append(self._folder.validations, {"step": step, **losses, **metrics})


def _append(path: Path, record: Mapping[str, Any]) -> None:
    # JSON has no NaN.
    plain = {
        k: None if isinstance(v, float) and not np.isfinite(v) else v for k, v in record.items()
    }
    with explain_write_errors(path), path.open("a", encoding="ascii") as file:
        file.write(json.dumps(plain) + "\n")


def _truncate(path: Path, step: int) -> None:
    """Drop the records after `step` from a JSON lines file."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line.decode() + "\n")
        except (ValueError, KeyError, TypeError):
            continue  # a kill may leave half a line
    write_text(path, "".join(kept))


class TensorBoardLog(Hook):
    """Writes the losses, the learning rate, the metrics and pictures for TensorBoard."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writer: SummaryWriter | None = None

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        # TensorBoard hides what an earlier process logged from `purge_step` on.
        self._writer = SummaryWriter(
            self._folder.path, purge_step=step + 1, flush_secs=20, max_queue=1000
        )

    def _scalars(self, prefix: str, values: Mapping[str, Any], step: int) -> None:
        assert self._writer is not None
        with explain_write_errors(self._folder.path):
            for name, value in values.items():
                if isinstance(value, float):
                    self._writer.add_scalar(f"{prefix}/{name}", value, step)

    def on_step(self, record: Mapping[str, Any]) -> None:
        shown = {
            name: value for name, value in record.items() if name.startswith("loss") or name == "lr"
        }
        self._scalars("train", shown, record["step"])

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        self._scalars("val", losses, step)
        for task, figures in metrics.items():
            self._scalars(f"val_{task}", figures, step)

    def add_pictures(self, step: int, pictures: list[Image.Image]) -> None:
        assert self._writer is not None
        for number, picture in enumerate(pictures):
            self._writer.add_image(
                f"predictions/{number}", np.asarray(picture), step, dataformats="HWC"
            )

    def flush(self) -> None:
        with explain_write_errors(self._folder.path):
            if self._writer is not None:
                self._writer.flush()

    def on_end(self) -> None:
        with explain_write_errors(self._folder.path):
            if self._writer is not None:
                self._writer.close()


class ProgressLog(Hook):
    """Shows the progress bar and validation results, and warns once if the loader is too slow."""

    def __init__(self) -> None:
        self._progress = Progress("Training")
        self._loss: float | None = None
        self._steps, self._waited, self._since = 0, 0.0, 0.0

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        self._progress.__enter__()

    def on_step(self, record: Mapping[str, Any]) -> None:
        if np.isfinite(loss := record["loss"]):
            self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        note = (
            f"step {record['step']:,}, epoch {record['epoch']:.1f}, loss {self._loss or loss:.3f}"
        )
        self._progress.update(record["progress"], note)
        self._steps += 1
        self._waited += record["data_seconds"]
        if self._steps == 50:  # by now the workers have started
            self._waited, self._since = 0.0, time.monotonic()
        if self._steps == 250 and (share := self._waited / (time.monotonic() - self._since)) > 0.25:
            log.warning(
                "Training waits for data %.0f%% of the time. More data.workers or "
                "data.cache_megabytes would help, as would smaller image files or a faster disk.",
                100 * share,
            )

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        loss = f", validation loss {losses['loss']:.3f}" if losses else ""
        log.info("Step %s: %s%s", f"{step:,}", summary_line(dict(metrics)), loss)

    def on_end(self) -> None:
        self._progress.__exit__()
