"""The `check_data` command: training's data checks, a decode of every image, and a report."""

import dataclasses
import logging

from detkit.autoconfig.rules import resolve
from detkit.commands.output import choose_output, guard_files
from detkit.config.compose import Config
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from detkit.data.statistics import summarise_split
from detkit.models.builder import pyramid_strides
from detkit.reports.data import write_data_report
from detkit.utils.console import print_table
from detkit.utils.files import make_folder, write_json

log = logging.getLogger(__name__)


def check_data(config: Config) -> None:
    """Write `summary.json` and `report.html`, then raise any error that would stop training."""
    requested, problems = config.settings(), Problems()
    folder = choose_output(requested, "check_data")
    guard_files(config, folder / "summary.json", folder / "report.html")
    train, val = read_splits(
        requested.data,
        "decode",
        problems,
        requested.model.keypoint_head,
        bool(requested.model.extra_heads),
    )
    splits = {"train": train} if val is None else {"train": train, "val": val}
    summaries = {role: summarise_split(split) for role, split in splits.items()}
    listed = [dataclasses.asdict(problem) for problem in problems]
    write_json(
        make_folder(folder) / "summary.json", {"val": None, **summaries, "problems": listed}, 2
    )
    counted = ("images", "objects", "crowds")
    print_table(
        ["split", *counted, "classes"],
        [
            [role, *(f"{summary[name]:,}" for name in counted), str(len(summary["classes"]))]
            for role, summary in summaries.items()
        ],
    )

    settings, reasons = resolve(config, train if len(train.non_crowd) else None)
    strides = pyramid_strides(settings.model)
    write_data_report(folder / "report.html", splits, problems, settings, reasons, strides)
    log.info("Wrote summary.json and report.html into %s.", folder)
    problems.announce()
