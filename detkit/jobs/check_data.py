"""Runs training's checks on a data set, decodes every image too, and reports."""

import dataclasses
import logging
from typing import Any

from detkit.config.auto import resolve
from detkit.config.compose import Config
from detkit.console import print_table
from detkit.data.problems import Problems
from detkit.data.sets import read_splits
from detkit.data.split import Split
from detkit.files import make_folder, write_json
from detkit.jobs.output import choose_output, guard_files
from detkit.models.builder import pyramid_strides
from detkit.reports.data import write_data_report

log = logging.getLogger(__name__)


def check_data(config: Config) -> None:
    """Writes its report first, and then raises whatever would stop training."""
    asked, problems = config.settings(), Problems()
    folder = choose_output(asked, "check_data")
    guard_files(config, folder / "summary.json", folder / "report.html")
    train, val = read_splits(asked.data, "decode", problems, asked.model.keypoint_head)
    splits = {"train": train} if val is None else {"train": train, "val": val}
    summaries = {role: _summarise(split) for role, split in splits.items()}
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

    settings, reasons = resolve(config, train if len(train.ordinary) else None)
    strides = pyramid_strides(settings.model)
    write_data_report(folder / "report.html", splits, problems, settings, reasons, strides)
    log.info("Wrote summary.json and report.html into %s.", folder)
    problems.announce()


def _summarise(split: Split) -> dict[str, Any]:
    return {
        "images": len(split),
        "objects": len(split.ordinary),
        "crowds": len(split.objects) - len(split.ordinary),
        "classes": [category.name for category in split.classes if category.id is not None],
        "masks": int(split.ordinary["has_mask"].sum()),
        "empty_images": int((split.objects_per_image() == 0).sum()),
        **({"keypoints": split.keypoints.names} if split.keypoints else {}),
    }
