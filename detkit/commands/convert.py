"""The `convert` command: writes the checked data set in another format, with any fixes."""

import logging
from pathlib import Path

from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_whole_set
from detkit.data.writers.data_set import DataSetWriter
from detkit.labelling.fixes import apply_fixes, read_fixes
from detkit.utils.files import user_path

log = logging.getLogger(__name__)


def convert(config: Config) -> Path:
    """Write each split that the data has in `convert.format`, and return the folder."""
    settings, problems = config.settings(), Problems()
    head = settings.model.keypoint_head
    source = user_path(settings.convert.fixes) if settings.convert.fixes else None
    fixes = read_fixes(source) if source else []
    with open_output(config, "convert") as output:
        splits = read_whole_set(settings.data, problems, head)
        problems.announce()
        if source:
            splits = apply_fixes(splits, fixes, source)
            log.info("Applied %s fixes from %s.", f"{len(fixes):,}", source)
        DataSetWriter(splits, output, settings.convert).write(prefers_poses=head.enabled)
    counts = (
        f"{role} ({len(split):,} images, {len(split.objects):,} objects)"
        for role, split in splits.items()
    )
    log.info("Wrote %s as %s into %s.", ", ".join(counts), settings.convert.format, output.path)
    return output.path
