"""The `check_data` command: training's data checks, a decode of every image, and a report."""

import dataclasses
import logging

from detkit.autoconfig.rules import resolve
from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from detkit.data.statistics import MIN_GRID_IOU, grid_ious, summarise_split
from detkit.errors import abridge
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
    side = 2 * requested.model.mask_head.pool_size
    kept = {train.classes[label].name: iou for label, iou in grid_ious(train, side).items()}
    summary = {"val": None, **summaries, "format": train.format, "problems": listed}
    with output.replacing("summary.json") as path:
        write_json(path, summary | {"grid_iou": kept}, 2)
    counted = ("images", "objects", "crowds")
    print_table(
        ["split", *counted, "classes"],
        [
            [role, *(f"{summary[name]:,}" for name in counted), str(len(summary["classes"]))]
            for role, summary in summaries.items()
        ],
    )
    if coarse := sorted((iou, name) for name, iou in kept.items() if iou < MIN_GRID_IOU):
        log.info(
            "A %d x %d mask grid keeps only this IoU with the true masks: %s. Fine masks "
            "(model.mask_head.detail=true) have no such limit.",
            *(side, side, abridge(f"{name} {iou:.2f}" for iou, name in coarse)),
        )

    settings, reasons = resolve(config, train if len(train.non_crowd) else None)
    strides = pyramid_strides(settings.model)
    with output.replacing("report.html") as path:
        write_data_report(path, splits, problems, settings, reasons, strides, kept)
    log.info("Wrote summary.json and report.html into %s.", output.path)
    problems.announce()
