"""The settings of a resumed run: the stored ones, with those changes that leave it the same run."""

import logging
from collections.abc import Mapping
from typing import Any

from detkit import schema
from detkit.engine.run_folder import stored_settings
from detkit.errors import InputError
from detkit.settings import Settings

log = logging.getLogger(__name__)

# The weights and the optimiser's state depend on these, or the place in the order of the data.
_FIXED = (
    "model",
    "preprocess",
    "seed",
    "train.batch_size",
    "optim.name",
    "optim.momentum",
    "optim.layer_decay",
    "optim.backbone_lr_scale",
)


def check_changes(stored: Mapping[str, Any], settings: Settings, where: str) -> None:
    """Lists what differs from the stored run, and refuses what cannot."""
    before, refused = schema.flatten(schema.to_settings(stored)), []
    for key, value in stored_settings(settings).items():
        if value != before[key]:
            change = f"{key} from {schema.show(before[key])} to {schema.show(value)}"
            if schema.is_under(key, _FIXED) and not schema.is_under(key, schema.ADJUSTABLE):
                refused.append(change)
            else:
                log.info("Resuming changes %s.", change)
    if refused:
        raise InputError(
            f"resume=true cannot change {'; '.join(refused)}. Leave that out, or start a new run "
            f"in another output_dir with weights={where}."
        )
