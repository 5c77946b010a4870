"""The `add_masks` command: gives each box a mask with SAM 2, in a copy of the data set."""

import logging
from pathlib import Path

from detkit.autoconfig.levels import with_levels_for_pictures
from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_whole_set, require_images
from detkit.data.writers.data_set import DataSetWriter
from detkit.labelling.masking import MaskingJob, with_masks
from detkit.reports.new_masks import write_mask_report
from detkit.utils.devices import choose_device
from detkit.utils.files import user_path

log = logging.getLogger(__name__)

_REPORT = "report.html"


def add_masks(config: Config) -> Path:
    """Write the set as `convert` does, with a mask for each box that had none."""
    settings, problems = config.settings(), Problems()
    head, device = settings.model.keypoint_head, choose_device(settings.device)
    with open_output(config, "add_masks", [_REPORT]) as output:
        splits = read_whole_set(settings.data, problems, head)
        problems.announce(without="mask_missing")
        require_images(splits, "add_masks")
        DataSetWriter(splits, output, settings.convert)  # refuses the folder before any work
        settings = with_levels_for_pictures(settings, splits["train"])
        masks = MaskingJob(splits, settings, output).run(device)
        model, lowest = settings.add_masks.model, settings.add_masks.min_confidence
        model = path.resolve().name if (path := user_path(model)).exists() else model
        kept = [mask for mask in masks if mask.confidence > lowest]
        DataSetWriter(with_masks(splits, kept, model), output, settings.convert).write(head.enabled)
        with output.replacing(_REPORT) as path:
            write_mask_report(path, splits, masks, model, settings)
    log.info("Added %s model-labelled masks. Wrote the set into %s.", f"{len(kept):,}", output.path)
    if doubtful := len(masks) - len(kept):
        log.warning(
            "Boxes that stay without a mask, as its confidence is %g or less: %s. To keep more, "
            "lower add_masks.min_confidence and add resume=true.",
            *(lowest, f"{doubtful:,}"),
        )
    log.info("%s shows the least certain masks.", output.path / _REPORT)
    return output.path
