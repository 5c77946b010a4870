"""A run's output folder: its files, and the lock that keeps other runs out."""

import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from detkit.config import schema
from detkit.config.interpolation import escape
from detkit.config.schema import Settings, Trait
from detkit.errors import InputError
from detkit.utils.files import PARTIAL_SUFFIX, explain_write_errors, make_folder, write_text

EVENTS = "events.out.tfevents.*"
_HEADER = "# Every setting of this run, as detkit wrote it.\n"


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished training run.

    Attributes:
        output_dir: The run's folder.
        best_checkpoint: `best.pt`, the model with the best validation AP.
        last_checkpoint: `last.pt`, from which the run can be resumed.
        metrics: The validation metrics of the best model, as in `metrics.json`.
    """

    output_dir: Path
    best_checkpoint: Path
    last_checkpoint: Path
    metrics: dict[str, Any]


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.json"
        self.last, self.best = path / "last.pt", path / "best.pt"
        self.log, self.validations = path / "log.jsonl", path / "validation.jsonl"
        self.held_out, self.trace = path / "held_out.json", path / "trace.json"

    @classmethod
    def choose(cls, output_dir: str | None) -> "RunFolder":
        """Return `output_dir`, or else an unused timestamped folder in `runs/`."""
        if output_dir:
            return cls(Path(output_dir).expanduser())
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
        return cls(next(path for name in names if not (path := Path("runs", name)).exists()))

    def files(self) -> list[Path]:
        """Return the run's own files that exist."""
        fixed = [self.config, self.metrics, self.last, self.best, self.log]
        fixed += [self.validations, self.held_out, self.trace]
        fixed += [Path(f"{path}{PARTIAL_SUFFIX}") for path in fixed]
        return [path for path in fixed if path.is_file()] + sorted(self.path.glob(EVENTS))

    def check_free(self, resume: bool, overwrite: bool) -> None:
        """Raise if both flags are set, or if the folder holds a run and neither is."""
        if resume and overwrite:
            raise InputError("resume=true and overwrite=true contradict each other. Choose one.")
        if self.files() and not (resume or overwrite):
            raise InputError(
                f"output_dir={self.path} already holds a run. Continue it with resume=true, "
                "replace it with overwrite=true, or choose another output_dir."
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder against other runs. The OS releases the lock if the process dies."""
        lock = filelock.FileLock(make_folder(self.path) / ".lock", blocking=False)
        with explain_write_errors(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"output_dir={self.path} is in use by a run that is still active. "
                    "Stop that run, or choose another output_dir."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def clear(self) -> None:
        """Delete the old run's files, and nothing else. A user's `config.yaml` is renamed."""
        if self.config.is_file() and not self.config.read_bytes().startswith(_HEADER.encode()):
            self.config.replace(self.path / "config.original.yaml")
        for path in self.files():
            path.unlink()

    def write_config(self, settings: Settings) -> None:
        """Write `config.yaml`, with `${` escaped so that text is read back unchanged."""
        text = yaml.safe_dump(
            escape(schema.nest(stored_settings(settings))),
            sort_keys=False,
            default_flow_style=None,
            allow_unicode=True,
        )
        write_text(self.config, _HEADER + text)


def stored_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that a run stores, by dotted key: all but the `Invocation` keys."""
    values = schema.flatten(settings)
    return {
        key: value for key, value in values.items() if not schema.has_trait(key, Trait.INVOCATION)
    }
