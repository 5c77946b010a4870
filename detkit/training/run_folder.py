"""A run's output folder: its files, and the lock that keeps other runs out."""

import contextlib
import dataclasses
import datetime
import itertools
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from detkit.checkpoint.format import is_own
from detkit.checkpoint.unpickling import load_content
from detkit.config import schema
from detkit.config.interpolation import escape
from detkit.config.schema import Settings, Trait
from detkit.errors import InputError
from detkit.utils.files import (
    PARTIAL,
    check_writable,
    explain_write_errors,
    make_folder,
    user_path,
    write_text,
)
from detkit.utils.outputs import refuse_foreign

log = logging.getLogger(__name__)

EVENTS = "events.out.tfevents.*"
_HEADER = "# Every setting of this run, as detkit wrote it.\n"
_CHECKSUM = "# Checksum: "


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
        self.healthy = path / "healthy.pt"
        self.log, self.validations = path / "log.jsonl", path / "validation.jsonl"
        self.held_out, self.trace = path / "held_out.json", path / "trace.json"

    @classmethod
    def choose(cls, output_dir: str | None) -> "RunFolder":
        """Return `output_dir`, or else an unused timestamped folder in `runs/`."""
        if output_dir:
            return cls(user_path(output_dir))
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
        return cls(next(path for name in names if not (path := Path("runs", name)).exists()))

    def files(self) -> list[Path]:
        """Return the run's own files that exist."""
        fixed = [self.config, self.metrics, self.last, self.best, self.log]
        fixed += [self.validations, self.held_out, self.trace, self.healthy]
        return [path for path in fixed if path.is_file()] + sorted(self.path.glob(EVENTS))

    def check_free(self, resume: bool, overwrite: bool) -> None:
        """Raise unless a run with these flags can write here, and replace only a run's files."""
        if resume and overwrite:
            raise InputError("resume=true and overwrite=true contradict each other. Choose one.")
        check_writable(self.path)
        self._check_own()
        if self.files() and not (resume or overwrite):
            raise InputError(
                f"output_dir={self.path} already holds a run. Continue it with resume=true, "
                "replace it with overwrite=true, or choose another output_dir."
            )

    def _check_own(self) -> None:
        """Refuse files that have a run's names, as other tools' do, unless this is detkit's run."""
        if not (
            _starts_with(self.config, _HEADER)
            or _starts_with(self.log, '{"step": 1, "loss": ')
            or (self.last.is_file() and is_own(load_content(self.last)))
        ):
            refuse_foreign(path for path in self.files() if path != self.config)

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
            for leftover in filter(Path.is_file, self.path.glob(PARTIAL)):  # of a killed run
                leftover.unlink()
            yield
        finally:
            lock.release()

    def clear(self) -> None:
        """Delete the old run's files, and nothing else."""
        self._check_own()
        self._keep_users_config()
        for path in self.files():
            path.unlink()

    def _keep_users_config(self) -> None:
        if self.config.is_file() and not _is_unedited(self.config):
            names = (f"config.original{number or ''}.yaml" for number in itertools.count())
            kept = next(path for name in names if not (path := self.path / name).exists())
            self.config.replace(kept)
            text = "Your %s is now %s. A run reads such a file only if config= names it."
            log.warning(text, self.config, kept.name)

    def write_config(self, settings: Settings, started_from: str | None = None) -> None:
        """Write `config.yaml`, with `${` escaped so that text is read back unchanged."""
        self._keep_users_config()
        origin = f"# It started from {' '.join(started_from.split())}.\n" if started_from else ""
        text = yaml.safe_dump(
            escape(schema.nest(stored_settings(settings))),
            sort_keys=False,
            default_flow_style=None,
            allow_unicode=True,
        )
        text = (origin + text).encode(errors="replace").decode()
        write_text(self.config, _HEADER + _checksum_line(text.encode()) + text)


def _checksum_line(text: bytes) -> str:
    return f"{_CHECKSUM}{zlib.crc32(text):08x}\n"


def _is_unedited(config: Path) -> bool:
    """Return whether detkit wrote `config` as it is. Older runs have a header but no checksum."""
    if not _starts_with(config, _HEADER + _CHECKSUM):
        return _starts_with(config, _HEADER)
    text = config.read_bytes()[len(_HEADER) :].partition(b"\n")[2]
    return _starts_with(config, _HEADER + _checksum_line(text))


def _starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()


def stored_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that a run stores, by dotted key: all but the `Invocation` keys."""
    values = schema.flatten(settings)
    return {
        key: value for key, value in values.items() if not schema.has_trait(key, Trait.INVOCATION)
    }
