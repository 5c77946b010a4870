"""The `check_data` command: training's data checks, a decode of every image, and a report."""

import dataclasses
import logging

from detkit.autoconfig.rules import resolve
from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from detkit.data.statistics import summarise_split
from detkit.models.builder import pyramid_strides
from detkit.reports.data import write_data_report
from detkit.utils.console import print_table
from detkit.utils.files import write_json
from detkit.utils.outputs import OutputFolder

log = logging.getLogger(__name__)


def check_data(config: Config) -> None:
    """Write `summary.json` and `report.html`, then raise any error that would stop training."""
    with open_output(config, "check_data", ["summary.json", "report.html"]) as output:
        _check(config, output)


def _check(config: Config, output: OutputFolder) -> None:
    requested, problems = config.settings(), Problems()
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
    output.protect(file for split in splits.values() for file in split.files)
    with output.replacing("summary.json") as path:
        write_json(path, {"val": None, **summaries, "format": train.format, "problems": listed}, 2)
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
    with output.replacing("report.html") as path:
        write_data_report(path, splits, problems, settings, reasons, strides)
    log.info("Wrote summary.json and report.html into %s.", output.path)
    problems.announce()
