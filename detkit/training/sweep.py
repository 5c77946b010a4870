"""Runs the jobs of a sweep one after another, and reports them in one table."""

import gc
import logging
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from detkit.autoconfig.rules import resolve
from detkit.checkpoint.reading import locate
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.sweep import Sweep, naming_job
from detkit.errors import InputError, first_line
from detkit.training.hooks import Hook
from detkit.training.run_folder import RunFolder
from detkit.training.setup import check_settings
from detkit.training.sweep_folder import SweepFolder, read_record, write_record
from detkit.training.sweep_table import Outcome, print_outcomes, write_outcomes
from detkit.utils.devices import choose_device
from detkit.utils.distributed import ProcessGroup
from detkit.utils.files import user_path
from detkit.utils.outputs import OutputFolder
from detkit.utils.signals import Interrupted

log = logging.getLogger(__name__)

# Takes a job's config, its hooks and its `time.monotonic()` start, and returns its metrics.
RunJob = Callable[[Config, Sequence[Hook], float], Mapping[str, Any]]


def run_sweep(sweep: Sweep, run_job: RunJob) -> None:
    """Run each job that has not finished, then print the table, however the sweep ends.

    Raises:
        InputError: A job cannot start, in which case none has; or, at the end, some failed.
    """
    _check_jobs(sweep)
    folder = SweepFolder(sweep)
    folder.assign()  # so that a refused sweep makes no folder
    # Sweeps whose jobs have folders of their own can share the folder above, but no file in it.
    output = OutputFolder(folder.path, folder.manifest.stem, keep_earlier=True)
    output.check([folder.manifest.name, folder.table.name])

    def write_table() -> None:
        with output.replacing(folder.table.name) as path:
            write_outcomes(outcomes, path)

    with folder.lock(), output:
        paths = folder.assign()
        outcomes = [Outcome(job, path) for job, path in zip(sweep.jobs, paths, strict=True)]
        if sweep.settings.resume:
            _restore_finished(outcomes)
        with output.replacing(folder.manifest.name) as path:
            sweep.write_manifest(path)
        try:
            for number, outcome in enumerate(outcomes, 1):
                if outcome.status != "done":
                    write_table()  # in case the process is killed
                    log.info("Job %d of %d: %s", number, len(outcomes), outcome.job.label)
                    _run(sweep, folder, outcome, run_job)
        except KeyboardInterrupt as stop:
            again = "Repeat the command with" if not folder.has_all_jobs else "Continue with -m"
            where = f" output_dir={folder.path}" if folder.has_all_jobs else ""
            hint = f"{again} resume=true{where}" if "resume" in sweep.sections else ""
            raise Interrupted(getattr(stop, "number", signal.SIGINT), hint) from None
        finally:
            print_outcomes(outcomes, folder.path)
            write_table()
            log.info("Wrote the table to %s.", folder.table)
    if failed := sum(outcome.status == "failed" for outcome in outcomes):
        raise InputError(f"{failed} of {len(outcomes)} jobs failed. {folder.table} says why.")


def _check_jobs(sweep: Sweep) -> None:
    """Check what needs torch or the disk, short of reading the data."""
    backbones = set()
    for job in sweep.jobs:
        config = job.config
        with naming_job(job.swept):
            settings = config.settings()
            choose_device(settings.device)
            for root in settings.data.roots if config.user.get("data.root") else ():
                if not user_path(root).exists():
                    raise InputError(f"data.root={root}: there is no such file or folder.")
            for key in ("weights", "checkpoint"):
                if config.user.get(key):
                    locate(config.user[key])
            if "train" not in sweep.sections:
                continue
            if schema.is_auto("train.epochs", config.values()["train.epochs"]):
                settings = schema.update(settings, {"train.epochs": 1})
            check_settings(settings, ProcessGroup())
            if (name := config.user.get("model.backbone.name")) and name not in backbones:
                backbones.add(name)
                resolve(config, None)


def _restore_finished(outcomes: Sequence[Outcome]) -> None:
    records = [read_record(outcome.folder) for outcome in outcomes]
    for outcome, record in zip(outcomes, records, strict=True):
        if record and record.ap is not None and (outcome.folder / "metrics.json").exists():
            outcome.status, outcome.ap = "done", record.ap
    done, new = sum(outcome.status == "done" for outcome in outcomes), records.count(None)
    counts = (done, len(outcomes) - done - new, new)
    log.info("Resuming the sweep: %d of its jobs finished, %d unfinished, %d new.", *counts)


def _run(sweep: Sweep, folder: SweepFolder, outcome: Outcome, run_job: RunJob) -> None:
    """Run one job, and record in `outcome` how it ended."""
    started, job, path = time.monotonic(), outcome.job, outcome.folder
    outcome.status = "stopped"

    def claim() -> None:
        # Only once a job has passed its own checks is an old sweep deleted.
        folder.clear_replaced(keep=path)
        write_record(path, job)

    hook, was_empty = _JobHook(claim), not RunFolder(path).files()
    try:
        is_new = sweep.settings.resume and read_record(path) is None
        config = sweep.config_in(job, path, **({"resume": False} if is_new else {}))
        if config.settings().train.compile:
            torch.compiler.reset()  # earlier jobs' graphs would count against its limit
        metrics = run_job(config, [hook], started)
        outcome.ap = {task: figures["AP"] for task, figures in metrics.items()}
        folder.clear_replaced(keep=path)
        write_record(path, job, outcome.ap)
        outcome.status = "done"
    except Exception as error:  # the other jobs go on, whatever this one raised
        is_explained = isinstance(error, InputError)
        log.error("%s", error if is_explained else traceback.format_exc().rstrip())
        outcome.status = "failed"
        outcome.error = (
            str(error) if is_explained else f"{type(error).__name__}: {first_line(error)}"
        )
    finally:
        if was_empty and RunFolder(path).files() and not read_record(path):
            write_record(path, job)  # it ended between writing its config and its first step
    gc.collect()
    torch.cuda.empty_cache()


class _JobHook(Hook):
    """Claims a job's folder when training starts."""

    def __init__(self, claim: Callable[[], None]) -> None:
        self._claim = claim

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        self._claim()
