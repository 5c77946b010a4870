"""The `audit` command: ranks a data set's suspect labels, and proposes a fix for each."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.config.schema import KeypointHeadSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_whole_set, require_images
from detkit.errors import InputError
from detkit.inference.loading import load_runner
from detkit.labelling.auditing import find_suspects
from detkit.reports.audit import write_audit_report
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import choose_device
from detkit.utils.files import write_json

log = logging.getLogger(__name__)

_SUSPECTS, _PROPOSALS, _REPORT = "suspects.json", "proposals.json", "report.html"


def audit(config: Config) -> list[dict[str, Any]]:
    """Audit every split of the data with `checkpoint`, and return what `suspects.json` lists."""
    if not (checkpoint := config.settings().checkpoint):
        raise InputError("Give a model and the data to audit: checkpoint=FILE data.root=FOLDER.")
    if Path(checkpoint).suffix.lower() == ".onnx":
        raise InputError(f"{checkpoint} is an exported model. audit needs its checkpoint.")
    with open_output(config, "audit", [_SUSPECTS, _PROPOSALS, _REPORT]) as output:
        model, problems = load_runner(checkpoint, config.user, config.sources), Problems()
        # A set may have a file with keypoints and one without: audit the one that was trained on.
        head = KeypointHeadSettings(enabled=model.settings.model.keypoint_head.enabled)
        splits = read_whole_set(model.settings.data, problems, head)
        problems.announce()
        for role in [role for role, split in splits.items() if not len(split.objects)]:
            log.warning("%s has no labels, so it is not audited.", splits.pop(role).file)
        require_images(splits, "audit")
        output.protect(file for split in splits.values() for file in split.files)
        enable_fast_paths(choose_device(model.settings.device))
        suspects = find_suspects(model, splits)
        records = [own.record(splits[own.role]) for own in suspects]
        fixes = [own.fix(splits[own.role], Path(checkpoint).name) for own in suspects]
        for name, content in ((_SUSPECTS, records), (_PROPOSALS, msgspec.to_builtins(fixes))):
            with output.replacing(name) as path:
                write_json(path, content)
        with output.replacing(_REPORT) as path:
            write_audit_report(path, config, model.settings, splits, suspects, fixes)
    log.info("Found %s suspects. Review them in %s.", f"{len(records):,}", output.path / _REPORT)
    return records
