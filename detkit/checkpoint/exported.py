"""Reads an exported file's metadata as a checkpoint without weights."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import detkit
from detkit.checkpoint import format as checkpoint_format
from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.config import schema
from detkit.config.schema import Settings, Trait
from detkit.errors import InputError

DESCRIPTION_VERSION = 1
INPUT = "image"


def from_metadata(metadata: Mapping[str, str], path: Path) -> Checkpoint:
    """Return the settings and classes in an export's `metadata`, as a weightless checkpoint."""
    if "description_version" not in metadata:
        raise InputError(f"{path} was not written by `detkit export`, or has lost its metadata.")
    entries = {}
    for key, text in metadata.items():
        with contextlib.suppress(ValueError):  # other tools add entries of their own
            entries[key] = json.loads(text)
    try:
        written_by, is_newer = (
            entries["versions"]["detkit"],
            entries["description_version"] > DESCRIPTION_VERSION,
        )
        content = {key: entries[key] for key in ("settings", "classes", "licence", "held_out")}
    except (KeyError, TypeError) as error:
        raise InputError(f"The metadata of {path} is damaged ({error!r}). Export again.") from None
    if is_newer:
        raise InputError(
            f"{path} is from detkit {written_by}, and this is {detkit.__version__}; upgrade it."
        )
    content |= {"version": checkpoint_format.VERSION, "written_by": written_by, "weights": {}}
    return checkpoint_format.from_content(content, path)


def exported_settings(
    exported: Checkpoint,
    name: str,
    overrides: Mapping[str, Any],
    sources: Mapping[str, str] | None,
) -> Settings:
    """Apply `overrides` to an exported file's settings, and refuse any that its graph fixes."""
    overrides = schema.without_auto(overrides)
    settings = schema.to_settings({**exported.settings, **overrides}, sources)
    for key, value in describe_model(settings).items():
        if value != exported.settings[key] and not schema.has_trait(key, Trait.OUTSIDE_GRAPH):
            raise InputError(
                f"{key}={schema.show(value)} cannot be set: {name} was exported with "
                f"{schema.show(exported.settings[key])}. Export the checkpoint with that key."
            )
    if settings.class_names is not None:
        raise InputError(f"{name} names its own classes. Give class_names when you export it.")
    if settings.predict.precision not in ("auto", "fp32"):
        raise InputError(f"{name} has its precision inside it. Set export.precision instead.")
    if settings.device not in ("auto", "cpu"):
        raise InputError(f"device={settings.device}: detkit runs {name} on the CPU. Leave it out.")
    return schema.update(settings, {"device": "cpu"})
