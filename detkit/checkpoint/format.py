"""The checkpoint format: tensors and plain types only, so that loading never runs code.

A released version is read by every later release. To change the format, increment `VERSION` and
add a step to `_MIGRATIONS`; the tests hold a file of each version.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import detkit
from detkit.config import schema
from detkit.config.schema import Settings, Trait
from detkit.errors import InputError, abridge
from detkit.structures import Category
from detkit.utils.files import write_atomically

FORMAT, VERSION = "detkit", 1
_LEARNT = ("weight", "bias", "running_mean", "running_var")  # a mask or a bound may be infinite

# Maps a version to the function that upgrades its content to the next version.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}


class Checkpoint(NamedTuple):
    """A model's weights, with the settings and the class table needed to rebuild it."""

    settings: dict[str, Any]  # by dotted key, those that are `Trait.IN_CHECKPOINT`
    classes: list[Category]
    weights: dict[str, Tensor]
    licence: str | None = None  # of the weights that training started from
    held_out: list[str] | None = None  # the validation images, if detkit chose them
    training: dict[str, Any] | None = None  # what `resume=true` needs
    is_imported: bool = False  # from another framework, so that some settings are assumed
    started_from: str | None = None  # the weights that training began with, in words


class NotFinite(InputError):
    """A model's weights hold NaN or infinity."""


def describe_model(settings: Settings) -> dict[str, Any]:
    """Return the settings that a checkpoint stores, by dotted key."""
    return schema.with_trait(schema.flatten(settings), Trait.IN_CHECKPOINT)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, in the current format version.

    Raises:
        NotFinite: Its weights are not finite, so nothing was written.
    """
    weights = {name: value.detach().cpu() for name, value in checkpoint.weights.items()}
    raw = (checkpoint.training or {}).get("raw_weights") or {}
    if broken := non_finite_weights(weights) or non_finite_weights(raw):
        raise NotFinite(f"{path} was not written, as {abridge(broken, 2)} are not finite")
    content = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": detkit.__version__,
        "settings": checkpoint.settings,
        "classes": [category._asdict() for category in checkpoint.classes],
        "weights": weights,
        "licence": checkpoint.licence,
        "held_out": checkpoint.held_out,
        "started_from": checkpoint.started_from,
    }
    if checkpoint.training is not None:
        content["training"] = checkpoint.training
    with write_atomically(path) as file:
        torch.save(content, file)


def non_finite_weights(weights: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that hold NaN, or infinity where it cannot be meant."""
    return [
        name
        for name, value in weights.items()
        if (~value.isfinite() if name.endswith(_LEARNT) else value.isnan()).any()
    ]


def is_own(content: Any) -> bool:
    """Return whether a loaded file's `content` is a detkit checkpoint."""
    return isinstance(content, dict) and str(content.get("format")) == FORMAT


def from_content(content: dict[str, Any], path: Path) -> Checkpoint:
    """Validate a detkit checkpoint's loaded `content`, and migrate it to the current version."""
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, from detkit {content.get('written_by')}. "
            f"This is detkit {detkit.__version__}, which reads up to {VERSION}; upgrade it."
        )
    try:
        for step in range(content["version"], VERSION):
            content = _MIGRATIONS[step](content)
        checkpoint = Checkpoint(
            settings=dict(content["settings"]),
            classes=[Category(int(row["id"]), str(row["name"])) for row in content["classes"]],
            weights=dict(content["weights"]),
            licence=content["licence"],
            held_out=content["held_out"],
            training=content.get("training"),
            started_from=content.get("started_from"),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is not a complete detkit checkpoint ({error!r}).") from None
    known = schema.keys()
    if unknown := [key for key in checkpoint.settings if key not in known]:
        raise InputError(
            f"{path} is from detkit {content.get('written_by')} and uses {unknown[0]}, which "
            f"detkit {detkit.__version__} does not know; upgrade it."
        )
    # A key that is newer than the file takes its default, which is what detkit did before it.
    stored = schema.with_trait(checkpoint.settings, Trait.IN_CHECKPOINT)
    settings = schema.to_settings(stored, dict.fromkeys(stored, str(path)))
    return checkpoint._replace(settings=describe_model(settings))
