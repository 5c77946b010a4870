"""Turns timm's `hf-hub:` and `local-dir:` names into plain keys.

A checkpoint then stores an architecture that timm knows, and opens without the network or folder.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from detkit.config import schema
from detkit.errors import InputError, first_line
from detkit.utils.files import read_bytes
from detkit.utils.timm_sources import fetch

log = logging.getLogger(__name__)

NAME, PRETRAINED = "model.backbone.name", "model.backbone.pretrained"

_MAX_BYTES = 1 << 26  # it may list the classifier's labels
# timm's arguments that leave the feature maps as they are, or else make the weights not fit.
_HARMLESS = {"num_classes", "global_pool", "drop_rate", "drop_path_rate", "in_chans", "img_size"}


def expand_source(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read the `config.json` of the model that `model.backbone.name` points to in `values`.

    Return the keys that stand for that name, with its pixel statistics if those are `auto`.
    """
    source = values[NAME]
    path = fetch(source, ["config.json"])
    try:
        described = json.loads(read_bytes(path, _MAX_BYTES))
        architecture, pixels = str(described["architecture"]), described.get("pretrained_cfg")
        pixels = dict(pixels or described)  # older files have one level
        arguments = sorted(set(described.get("model_args") or ()) - _HARMLESS)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{NAME}={source} is not a timm model: its config.json gives no architecture "
            f"({first_line(error)}). Name a timm model, and give the weights as {PRETRAINED}=FILE."
        ) from None
    if arguments:
        raise InputError(
            f"{NAME}={source} changes {', '.join(arguments)} of {architecture}, which a checkpoint "
            "cannot store. Build it with model.backbone.custom={_target_:timm.create_model,"
            f"model_name:{architecture},features_only:true,...}} and {PRETRAINED}={source}."
        )
    keys: dict[str, Any] = {NAME: architecture}
    if values.get(PRETRAINED, True) is True:
        keys[PRETRAINED] = source
    for name in pixels.keys() & {"mean", "std"}:
        if schema.is_auto(key := f"preprocess.pixel_{name}", values[key]):
            keys[key] = pixels[name]
    log.info("%s is timm's %s.", source, architecture)
    return keys
