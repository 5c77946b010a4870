"""The folders of a sweep: which job has which, and the record that each holds."""

import collections
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

from detkit.config.sweep import Job, Sweep
from detkit.errors import InputError
from detkit.training.run_folder import RunFolder
from detkit.utils.files import read_bytes, user_path, write_json
from detkit.utils.outputs import OutputFolder, refuse_foreign

_RECORD = "job.json"


class JobRecord(NamedTuple):
    """The content of `job.json`: whose folder this is, and the job's APs once it has finished."""

    fingerprint: str
    ap: dict[str, float | None] | None  # by task


def read_record(folder: Path) -> JobRecord | None:
    """Return the record in `folder`, or None if there is none or it is damaged."""
    try:
        content = json.loads(read_bytes(folder / _RECORD, 1 << 20))
        ap = content["ap"] and {task: v and float(v) for task, v in content["ap"].items()}
        return JobRecord(str(content["fingerprint"]), ap)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def write_record(folder: Path, job: Job, ap: dict[str, float | None] | None = None) -> None:
    """Mark `folder` as the job's; with `ap`, as finished."""
    if (folder / _RECORD).exists() and read_record(folder) is None:
        refuse_foreign([folder / _RECORD])
    content = {"values": job.label, "fingerprint": job.fingerprint, "ap": ap}
    write_json(folder / _RECORD, content, indent=2)


class SweepFolder:
    """Where a sweep writes.

    Jobs get numbered folders under `output_dir`. A job whose `output_dir` is its alone, through
    interpolation, runs in that folder itself.
    """

    def __init__(self, sweep: Sweep) -> None:
        self.manifest = sweep.manifest or RunFolder.choose(None).path / "sweep.json"
        self.path, self.table = self.manifest.parent, self.manifest.with_suffix(".csv")
        self._sweep = sweep
        self._output_dirs = sweep.output_dirs or [self.path] * len(sweep.jobs)
        self._sharers = collections.Counter(folder.resolve() for folder in self._output_dirs)
        self._replaced: list[Path] = []

    @property
    def has_all_jobs(self) -> bool:
        """Whether the jobs share one `output_dir`, which is then `path`."""
        return len(self._sharers) == 1

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Keep other sweeps out of the folder. Each job also locks its own."""
        is_job = self._is_job_folder(self.path)
        if self.has_all_jobs and not is_job:
            return RunFolder(self.path).lock()
        return contextlib.nullcontext()

    def assign(self) -> list[Path]:
        """Return each job's folder: on resume, the one with its fingerprint. Writes nothing."""
        asked = self._sweep.settings
        if asked.resume and asked.overwrite:
            raise InputError("resume=true and overwrite=true contradict each other. Choose one.")
        indices = collections.defaultdict(list)
        for index, folder in enumerate(self._output_dirs):
            indices[folder.resolve()].append(index)
        folders: dict[int, Path] = {}
        for own in indices.values():
            parent, jobs = self._output_dirs[own[0]], [self._sweep.jobs[index] for index in own]
            if self._is_job_folder(parent):
                self._check_job_folder(parent, jobs[0], asked.resume, asked.overwrite)
                folders[own[0]] = parent
            else:
                numbered = self._number(parent, jobs, asked.resume, asked.overwrite)
                folders.update(zip(own, numbered, strict=True))
        self._protect_inputs()
        return [folders[index] for index in sorted(folders)]

    def clear_replaced(self, keep: Path) -> None:
        """Delete the files of the jobs that `overwrite=true` replaces, except those in `keep`."""
        replaced, self._replaced = self._replaced, []
        for folder in replaced:
            if folder.is_dir() and folder.resolve() != keep.resolve():
                with RunFolder(folder).lock():
                    OutputFolder(folder, "eval").clear()
                    RunFolder(folder).clear()
                for name in (_RECORD, ".lock"):
                    (folder / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # it may hold the user's own files
                    folder.rmdir()

    def _is_job_folder(self, folder: Path) -> bool:
        is_alone = self._sharers[folder.resolve()] == 1
        return is_alone and (not self.has_all_jobs or (folder / _RECORD).exists())

    def _check_job_folder(self, folder: Path, job: Job, resume: bool, overwrite: bool) -> None:
        record = read_record(folder)
        if not (record or RunFolder(folder).files()):
            return
        if overwrite:
            self._replaced.append(folder)
        elif not resume:
            raise self._taken(folder, "a run")
        elif not record or record.fingerprint != job.fingerprint:
            raise InputError(
                f"{folder} holds a run whose values differ from those of the job that would "
                "resume it. Restore the values, or choose another output_dir."
            )

    def _number(self, parent: Path, jobs: list[Job], resume: bool, overwrite: bool) -> list[Path]:
        if parent.exists() and not parent.is_dir():
            raise InputError(f"output_dir={parent} is a file. Choose a folder.")
        if RunFolder(parent).last.exists() or RunFolder(parent).log.exists():
            raise InputError(f"output_dir={parent} holds a single run. Choose another for a sweep.")
        numbered = [path for path in parent.glob("*") if path.name.isdecimal()]
        numbered.sort(key=lambda path: int(path.name))
        records = {path: record for path in numbered if (record := read_record(path))}
        taken = [path for path in numbered if path in records or RunFolder(path).files()]
        if taken and not (resume or overwrite):
            raise self._taken(parent, "a sweep")
        fresh = (parent / str(number) for number in itertools.count())
        if not resume:
            self._replaced += taken
            return [next(fresh) for _ in jobs]
        owned = collections.defaultdict(list)
        for path, record in records.items():
            owned[record.fingerprint].append(path)
        free = (path for path in fresh if path not in taken)
        matches = [owned[job.fingerprint] for job in jobs]
        return [match.pop(0) if match else next(free) for match in matches]

    def _taken(self, folder: Path, content: str) -> InputError:
        resume = "Continue it with resume=true, r" if "resume" in self._sweep.sections else "R"
        return InputError(
            f"{folder} already holds {content}. {resume}eplace it with overwrite=true, or choose "
            "another output_dir."
        )

    def _protect_inputs(self) -> None:
        replaced = {folder.resolve() for folder in self._replaced}
        for job, key in itertools.product(
            self._sweep.jobs, ("weights", "checkpoint", "predictions")
        ):
            if name := job.config.user.get(key):
                path = user_path(name).resolve()
                if {path, path.parent} & replaced:
                    raise InputError(
                        f"{key}={name} would be deleted with the sweep that overwrite=true "
                        "replaces. Choose another output_dir."
                    )
