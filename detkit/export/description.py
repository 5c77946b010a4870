"""Builds an export's description: `model.json`, which is also the metadata inside the file."""

import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

import detkit
from detkit.checkpoint.exported import DESCRIPTION_VERSION, INPUT
from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.config.schema import Settings

# Written as plain strings, so that a C++ program needs no JSON parser to read them.
_PLAIN_KEYS = ("format", "paste")


def describe(
    checkpoint: Checkpoint,
    settings: Settings,
    outputs: Mapping[str, Tensor],
    packages: Sequence[str],
) -> dict[str, Any]:
    """Return the content of `model.json`, without `check`.

    `outputs` are the graph's outputs for any image, and `packages` are those that write the file.
    """
    size: Sequence[int | str] = settings.export.input_size or ["height", "width"]
    versions = {name: importlib.metadata.version(name) for name in ("torch", *packages)}
    masks, points = settings.model.mask_head, settings.model.keypoint_head
    skeleton = {"keypoint_names": points.points, "keypoint_edges": points.edge_indices}
    image = {"name": INPUT, "dtype": "uint8", "shape": [*size, 3], "colours": "RGB"}
    if (preprocess := settings.preprocess).levels:
        image |= {"dtype": "float32", "shape": [*size, preprocess.input_bands], "colours": "raw"}
    shapes: dict[str, list[int | str]] = {name: [*value.shape] for name, value in outputs.items()}
    if "mask_bases" in shapes and not settings.export.input_size:
        shapes["mask_bases"][1:] = ["canvas_height", "canvas_width"]
    return {
        "format": settings.format,
        "description_version": DESCRIPTION_VERSION,
        "precision": settings.export.precision,
        "input": image,
        "outputs": [
            {"name": name, "dtype": str(value.dtype).partition(".")[2], "shape": shapes[name]}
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
    """Return the description as the string entries that ONNX and AOTInductor metadata hold."""
    return {k: v if k in _PLAIN_KEYS else json.dumps(v) for k, v in description.items()}
