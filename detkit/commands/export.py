"""The `export` command: writes a model for another runtime, and keeps it if it passes the check."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import torch

from detkit.checkpoint.restore import restore_model
from detkit.commands.output import open_output
from detkit.commands.unrecorded import read_description
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.export.checking import check_export
from detkit.export.description import describe
from detkit.export.formats import FORMATS, silence_exporters, write_graph
from detkit.export.graph import ExportGraph
from detkit.export.probes import MAX_CHECKED_IMAGES, make_probes, read_input_images
from detkit.export.reducing import MAX_IMAGES, check_precision, reduce_precision
from detkit.inference.loading import read_for_prediction
from detkit.inference.onnx_runtime import require_packages
from detkit.inference.runners import ExportedRunner, ModelRunner
from detkit.utils.files import write_json
from detkit.utils.outputs import OutputFolder
from detkit.utils.signals import defer_stop_signals

log = logging.getLogger(__name__)

_LATEST = "model.json"  # describes the last export; each file also has its own, as NAME.json


def export(config: Config) -> Path:
    """Export `checkpoint` in `format`, check the file against it, and return the file's path."""
    requested = config.settings()
    if not requested.checkpoint:
        raise InputError("Give the model: checkpoint=FILE.")
    if requested.device not in ("auto", "cpu"):
        raise InputError(
            f"device={requested.device}: models are exported on the CPU. Leave it out."
        )
    check_precision(requested)
    target = FORMATS[requested.format]
    require_packages(f"format={requested.format}", *target.packages)
    name = target.file_name
    output = open_output(config, "export", [name, f"{name}.json", _LATEST])
    checkpoint, settings = read_for_prediction(requested.checkpoint, config.user, config.sources)
    size = settings.export.input_size
    fixed_size = (size[0], size[1]) if size else None
    is_reduced = settings.export.precision != "fp32"
    limit = MAX_IMAGES if is_reduced else MAX_CHECKED_IMAGES
    input_images = list(read_input_images(settings, fixed_size, limit))  # fail early on a bad one

    model = restore_model(checkpoint, settings, requested.checkpoint).requires_grad_(False)
    graph = ExportGraph(model, settings.preprocess, fixed_size).eval()
    description = describe(checkpoint, settings, graph(graph.example()), target.packages)
    reference = ModelRunner(model, settings, torch.device("cpu"))
    probes = make_probes(
        fixed_size, lambda image: len(reference(image).scores) > 0, settings.preprocess
    )

    path = output.path / name
    log.info("Exporting %s as %s.", requested.checkpoint, requested.format)
    with output, contextlib.ExitStack() as stack:
        with output.replacing(name, own_folder=True) as temporary:
            with silence_exporters():
                write_graph(target, graph, description, temporary, settings)
                exported = ExportedRunner(target.open(temporary), settings, fixed_size, str(path))
            images = [*probes, *input_images[:: len(input_images) // (MAX_CHECKED_IMAGES + 1) + 1]]
            description["check"] = check_export(reference, exported, images, settings)
            if is_reduced:
                own = [image for _, image in input_images or images]
                agreement = reduce_precision(
                    temporary, reference, own, settings, checkpoint.classes
                )
                description["check"]["precision"] = agreement
            stack.enter_context(defer_stop_signals())  # until the file has its description
            _keep_other_format(output, requested.format)
        for copy in (f"{name}.json", _LATEST):
            _describe(output, copy, description | {"file": name})
    if settings.predict.tile_size:
        log.warning(
            "This model predicts on tiles of %d pixels. detkit tiles images for the exported file "
            "too, but your own program must do that itself.",
            settings.predict.tile_size,
        )
    log.info("Wrote %s (%.1f MB) and model.json.", path, path.stat().st_size / 1e6)
    return path


def _keep_other_format(output: OutputFolder, format: str) -> None:
    """Keep an earlier model of another format, with its description, though two share a name."""
    if latest := read_description(output.path / _LATEST):
        name = FORMATS[latest["format"]].file_name
        if output.owns(output.path / name) and not (output.path / f"{name}.json").exists():
            _describe(output, f"{name}.json", latest | {"file": name})
    name = FORMATS[format].file_name
    earlier = read_description(output.path / f"{name}.json")
    if earlier and earlier["format"] != format and (output.path / name).exists():
        moved = f"model.{earlier['format']}{Path(name).suffix}"
        output.rename(name, moved)
        _describe(output, f"{moved}.json", earlier | {"file": moved})
        log.info("The earlier format=%s model is now %s.", earlier["format"], output.path / moved)


def _describe(output: OutputFolder, name: str, description: dict[str, Any]) -> None:
    with output.replacing(name) as path:
        write_json(path, description, indent=2)
