"""Plans a sweep (`-m`): one checked config for each combination of the arguments' values."""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detkit.config import schema
from detkit.config.arguments import SOURCE, split_arguments
from detkit.config.compose import Config
from detkit.config.schema import Settings, Trait
from detkit.config.sweep_grammar import expand_arguments
from detkit.config.user_code import refuse_stored_code
from detkit.errors import InputError
from detkit.utils.files import read_bytes, user_path, write_json

_MANIFEST = "sweep.json"
_CONTROL_KEYS = ("output_dir", "resume", "overwrite")
# These may change on resume without making another job of it, unless they are swept.
_MACHINE_KEYS = ("device", "data.workers", "data.cache_megabytes")


@dataclasses.dataclass(frozen=True)
class Job:
    """One combination of a sweep's values.

    Attributes:
        swept: Its values of the keys that differ between jobs.
        overrides: All of its overrides.
        config: Its config, with the sweep's `output_dir`.
    """

    swept: dict[str, Any]
    overrides: dict[str, Any]
    config: Config

    @property
    def label(self) -> str:
        return _label(self.swept)

    @property
    def fingerprint(self) -> str:
        """A hash of the job's values, by which a resumed sweep recognises it."""
        ignored = {*_CONTROL_KEYS, *_MACHINE_KEYS} - self.swept.keys()
        values = schema.without_auto(self.config.values())
        for key, value in schema.with_trait(values, Trait.DATA_PATH).items():
            values[key] = schema.absolute_path(value)
        return _digest([(key, values[key]) for key in sorted(values.keys() - ignored)])


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The jobs of one `-m` command, whose configs are all valid."""

    command: str
    sections: tuple[str, ...]  # the keys that the command reads
    arguments: list[str]
    started: datetime.datetime  # what `${now:...}` formats, in every job
    jobs: list[Job]

    @property
    def settings(self) -> Settings:
        """The first job's settings, for `resume` and `overwrite`."""
        return self.jobs[0].config.settings()

    @property
    def output_dirs(self) -> list[Path]:
        """Each job's `output_dir`, which interpolation may make differ; empty if none is set."""
        names = [job.config.user.get("output_dir") or "" for job in self.jobs]
        return [user_path(name) for name in names] if all(names) else []

    @property
    def manifest(self) -> Path | None:
        """The file that stores the arguments, beside the table; None without `output_dir`."""
        folders = sorted({folder.resolve() for folder in self.output_dirs})
        if len(folders) <= 1:
            return self.output_dirs[0] / _MANIFEST if folders else None
        parent = self.output_dirs[0].parent
        while parent.parent != parent and not all(parent.resolve() in f.parents for f in folders):
            parent = parent.parent
        if parent.anchor == str(parent):
            parent = self.output_dirs[0].parent
        # Other sweeps may share this folder, so the name depends on the jobs' folders.
        return parent / f"sweep_{_digest(folders)[:6]}.json"

    def config_in(self, job: Job, folder: Path, **changes: Any) -> Config:
        """Return the config with which `job` runs in `folder`."""
        overrides = job.overrides | {"output_dir": folder} | changes
        return _compose(self.command, self.sections, overrides, self.started)

    def write_manifest(self, path: Path) -> None:
        """Store what `resume=true` needs to plan this sweep again."""
        pairs = split_arguments(self.arguments)
        arguments = [f"{key}={text}" for key, text in pairs if key not in _CONTROL_KEYS]
        content = {"command": self.command, "arguments": arguments}
        write_json(path, content | {"started": self.started.isoformat()}, indent=2)


def plan_sweep(command: str, sections: tuple[str, ...], arguments: Sequence[str]) -> Sweep:
    """Compose and check every job's config.

    With `resume=true` and no arguments that describe jobs, the stored sweep's are used.
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "-m runs its jobs one after another in a single process, so it cannot run under "
            "torchrun. Start it with python, or start each job with torchrun and without -m."
        )
    with _each_warning_once():
        sweep = _plan(command, sections, list(arguments), datetime.datetime.now())
        if not sweep.settings.resume:
            return sweep
        if (manifest := sweep.manifest) is None:
            raise InputError("resume=true needs the sweep's folder: add output_dir=FOLDER.")
        if not manifest.is_file():
            return sweep
        stored, started = _read_manifest(manifest, command)
        if not sweep.jobs[0].overrides.keys() <= {*_CONTROL_KEYS, *_MACHINE_KEYS}:
            return _plan(command, sections, list(arguments), started)
        sweep = _plan(command, sections, [*stored, *arguments], started)
    for job in sweep.jobs:
        try:
            refuse_stored_code(job.config.user, {}, str(manifest))
        except InputError:
            raise InputError(
                f"{manifest} uses code from outside detkit, which a stored file alone may not "
                "import. If you trust that code, repeat the arguments that the file lists."
            ) from None
    return sweep


def refuse_sweep_folder(settings: Settings) -> None:
    """Refuse to resume a sweep's folder as if it held a single run."""
    folder = user_path(settings.output_dir or "")
    is_sweep = settings.output_dir and (folder / _MANIFEST).is_file()
    if settings.resume and is_sweep and not (folder / "config.yaml").exists():
        raise InputError(f"output_dir={folder} holds a sweep. To continue it, add -m.")


def _plan(
    command: str, sections: tuple[str, ...], arguments: list[str], started: datetime.datetime
) -> Sweep:
    choices, jobs = expand_arguments(arguments), []
    for values in itertools.product(*choices.values()):
        overrides = dict(zip(choices, values, strict=True))
        swept = {key: value for key, value in overrides.items() if len(choices[key]) > 1}
        with naming_job(swept):
            config = _compose(command, sections, overrides, started)
            config.settings()
        jobs.append(Job(swept, overrides, config))
    if len({bool(job.config.user.get("output_dir")) for job in jobs}) > 1:
        raise InputError("Only some of the sweep's files set output_dir. Add output_dir=FOLDER.")
    return Sweep(command, sections, arguments, started, jobs)


@contextlib.contextmanager
def naming_job(swept: Mapping[str, Any]) -> Iterator[None]:
    """Add a job's values to the message of an error in checking it."""
    try:
        yield
    except InputError as error:
        where = f" This is in the job with {_label(swept)}." if swept else ""
        raise InputError(f"{error}\nNo job was started.{where}") from None


def _compose(
    command: str, sections: tuple[str, ...], overrides: Mapping[str, Any], now: datetime.datetime
) -> Config:
    config = Config(None, overrides, SOURCE, now)
    config.restrict(command, sections)
    return config


def _read_manifest(path: Path, command: str) -> tuple[list[str], datetime.datetime]:
    data = read_bytes(path, 1 << 20)
    try:
        content = json.loads(data)
        arguments = [str(argument) for argument in content["arguments"]]
        owner, started = content["command"], datetime.datetime.fromisoformat(content["started"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{path} is damaged. Delete it, and repeat the arguments.") from None
    if owner != command:
        raise InputError(f"{path} is not from a {command} sweep. Choose another output_dir.")
    return arguments, started


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Keep composition from repeating the same warning for every job."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    with contextlib.ExitStack() as stack:
        for name in ("compose", "interpolation"):
            logger = logging.getLogger(f"detkit.config.{name}")
            logger.addFilter(is_new)
            stack.callback(logger.removeFilter, is_new)
        yield


def show_exactly(value: Any) -> str:
    """Return a value as it is typed, with all the digits that tell it from its neighbours."""
    is_rounded = isinstance(value, float) and float(schema.show(value)) != value
    return f"{value:.12g}" if is_rounded else schema.show(value)


def _label(swept: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={show_exactly(value)}" for key, value in swept.items())


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()
