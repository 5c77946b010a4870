"""A sweep's table: for each job, the values that differ, the status and the APs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from detkit.config.sweep import Job, show_exactly
from detkit.evaluation.table import TASK_NAMES
from detkit.utils.console import print_table
from detkit.utils.files import write_csv


@dataclasses.dataclass
class Outcome:
    """What has become of one job: `done`, `failed`, `stopped` or `not run`."""

    job: Job
    folder: Path
    status: str = "not run"
    ap: dict[str, float | None] = dataclasses.field(default_factory=dict)  # by task
    error: str = ""


def print_outcomes(outcomes: Sequence[Outcome], root: Path) -> None:
    """Print the table, with the folders relative to `root`."""
    header, rows = _tabulate(outcomes, root, digits=3)
    print_table(header, rows)


def write_outcomes(outcomes: Sequence[Outcome], path: Path) -> None:
    """Write the table as CSV, with a last column for the errors of failed jobs."""
    header, rows = _tabulate(outcomes, path.parent, digits=6)
    errors = (outcome.error for outcome in outcomes)
    write_csv(path, [[*header, "error"], *([*r, e] for r, e in zip(rows, errors, strict=True))])


def _tabulate(
    outcomes: Sequence[Outcome], root: Path, digits: int
) -> tuple[list[str], list[list[str]]]:
    tasks = list(dict.fromkeys(task for outcome in outcomes for task in outcome.ap)) or ["bbox"]
    ap_names = [f"{TASK_NAMES.get(task, task)} AP" for task in tasks]
    rows = []
    for outcome in outcomes:
        folder, aps = outcome.folder, (outcome.ap.get(task) for task in tasks)
        rows.append(
            [
                str(folder.relative_to(root) if folder.is_relative_to(root) else folder),
                *map(show_exactly, outcome.job.swept.values()),
                *("" if ap is None else f"{ap:.{digits}f}" for ap in aps),
                outcome.status,
            ]
        )
    return ["folder", *outcomes[0].job.swept, *ap_names, "status"], rows
