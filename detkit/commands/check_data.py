"""Runs training's checks on a data set, decodes every image too, and reports."""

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
    """Writes its report first, and then raises whatever would stop training."""
    asked, problems = config.settings(), Problems()
    folder = choose_output(asked, "check_data")
    guard_files(config, folder / "summary.json", folder / "report.html")
    train, val = read_splits(
        asked.data, "decode", problems, asked.model.keypoint_head, bool(asked.model.extra_heads)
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
            [role, *(f"{own[name]:,}" for name in counted), str(len(own["classes"]))]
            for role, own in summaries.items()
        ],
    )

    settings, reasons = resolve(config, train if len(train.non_crowd) else None)
    strides = pyramid_strides(settings.model)
    write_data_report(folder / "report.html", splits, problems, settings, reasons, strides)
    log.info("Wrote summary.json and report.html into %s.", folder)
    problems.announce()
