"""`model.json`, which is also the metadata inside each exported file."""

import contextlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

import detkit
from detkit import schema
from detkit.checkpoint import format as checkpoint_format
from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.errors import InputError
from detkit.export.graph import INPUT
from detkit.settings import Settings

VERSION = 1

# Written as they are, so that a C++ program needs no JSON parser to read them.
_PLAIN_KEYS = ("format", "paste")
_OUTSIDE_THE_GRAPH = (
    "predict",
    "preprocess.white_level",
    "model.mask_head.paste",
    "model.keypoint_head.edges",
    "model.keypoint_head.sigmas",
)


def describe(
    checkpoint: Checkpoint,
    settings: Settings,
    outputs: Mapping[str, Tensor],
    packages: Sequence[str],
) -> dict[str, Any]:
    """`outputs` are the graph's for any image, and `packages` are those that write the file."""
    size: Sequence[int | str] = settings.export.input_size or ["height", "width"]
    versions = {name: importlib.metadata.version(name) for name in ("torch", *packages)}
    masks, points = settings.model.mask_head, settings.model.keypoint_head
    skeleton = {"keypoint_names": points.points, "keypoint_edges": points.edge_rows}
    return {
        "format": settings.format,
        "description_version": VERSION,
        "input": {"name": INPUT, "dtype": "uint8", "shape": [*size, 3], "colours": "RGB"},
        "outputs": [
            {"name": name, "dtype": str(value.dtype).partition(".")[2], "shape": [*value.shape]}
            for name, value in outputs.items()
        ],
        "classes": [category._asdict() for category in checkpoint.classes],
        **(skeleton if points.enabled else {}),
        "score_threshold": settings.model.detections.score_threshold,
        "paste": masks.paste if masks.enabled else "none",
        "licence": checkpoint.licence,
        "versions": {"detkit": detkit.__version__, **versions},
        "settings": describe_model(settings),
        "held_out": checkpoint.held_out,
    }


def to_metadata(description: Mapping[str, Any]) -> dict[str, str]:
    return {k: v if k in _PLAIN_KEYS else json.dumps(v) for k, v in description.items()}


def from_metadata(metadata: Mapping[str, str], path: Path) -> Checkpoint:
    """What the file says of its model, as a checkpoint without weights."""
    if "description_version" not in metadata:
        raise InputError(f"{path} was not written by `detkit export`, or has lost its metadata.")
    found = {}
    for key, text in metadata.items():
        with contextlib.suppress(ValueError):  # other tools add entries of their own
            found[key] = json.loads(text)
    try:
        written_by, is_newer = found["versions"]["detkit"], found["description_version"] > VERSION
        content = {key: found[key] for key in ("settings", "classes", "licence", "held_out")}
    except (KeyError, TypeError) as error:
        raise InputError(f"The metadata of {path} is damaged ({error!r}). Export again.") from None
    if is_newer:
        raise InputError(
            f"{path} is from detkit {written_by}, and this is {detkit.__version__}; upgrade it."
        )
    content |= {"version": checkpoint_format.VERSION, "written_by": written_by, "weights": {}}
    return checkpoint_format.from_content(content, path)


def exported_settings(
    described: Checkpoint, name: str, wanted: Mapping[str, Any], sources: Mapping[str, str] | None
) -> Settings:
    """The file's settings under the user's, who cannot change what its graph holds."""
    wanted = {key: value for key, value in wanted.items() if not schema.is_auto(key, value)}
    settings = schema.to_settings({**described.settings, **wanted}, sources)
    for key, value in describe_model(settings).items():
        if value != described.settings[key] and not schema.is_under(key, _OUTSIDE_THE_GRAPH):
            raise InputError(
                f"{key}={schema.show(value)} cannot be set: {name} was exported with "
                f"{schema.show(described.settings[key])}. Export the checkpoint with that key."
            )
    if settings.class_names is not None:
        raise InputError(f"{name} names its own classes. Give class_names when you export it.")
    if settings.device not in ("auto", "cpu"):
        raise InputError(f"device={settings.device}: detkit runs {name} on the CPU. Leave it out.")
    return schema.update(settings, {"device": "cpu"})
