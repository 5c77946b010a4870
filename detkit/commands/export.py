"""The `export` command: writes a model for another runtime, and keeps it if it passes the check."""

import logging
from pathlib import Path

import torch

from detkit.checkpoint.restore import restore_model
from detkit.commands.output import choose_output
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.export.checking import check_export
from detkit.export.description import describe
from detkit.export.formats import FORMATS, silence_exporters, write_graph
from detkit.export.graph import ExportGraph
from detkit.export.probes import make_probes, read_input_images
from detkit.inference.loading import read_for_prediction
from detkit.inference.onnx_runtime import require_packages
from detkit.inference.runners import ExportedRunner, ModelRunner
from detkit.utils.files import explain_write_errors, make_folder, replace_atomically, write_json

log = logging.getLogger(__name__)


def export(config: Config) -> Path:
    """Export `checkpoint` in `format`, check the file against it, and return the file's path."""
    requested = config.settings()
    if not requested.checkpoint:
        raise InputError("Give the model: checkpoint=FILE.")
    if requested.device not in ("auto", "cpu"):
        raise InputError(
            f"device={requested.device}: models are exported on the CPU. Leave it out."
        )
    target = FORMATS[requested.format]
    require_packages(f"format={requested.format}", *target.packages)
    folder = choose_output(requested, "export")
    checkpoint, settings = read_for_prediction(requested.checkpoint, config.user, config.sources)
    size = settings.export.input_size
    fixed_size = (size[0], size[1]) if size else None
    input_images = list(read_input_images(settings, fixed_size, folder))  # fail early on a bad one

    model = restore_model(checkpoint, settings, requested.checkpoint).requires_grad_(False)
    graph = ExportGraph(model, settings.preprocess, fixed_size).eval()
    description = describe(checkpoint, settings, graph(graph.example()), target.packages)
    reference = ModelRunner(model, settings, torch.device("cpu"))
    probes = make_probes(fixed_size, lambda image: len(reference(image).scores) > 0)

    path = make_folder(folder) / target.file_name
    log.info("Exporting %s as %s.", requested.checkpoint, requested.format)
    with explain_write_errors(path), replace_atomically(path, own_folder=True) as temporary:
        with silence_exporters():
            write_graph(target, graph, description, temporary, settings)
            exported = ExportedRunner(target.open(temporary), settings, fixed_size, str(path))
        description["check"] = check_export(reference, exported, [*probes, *input_images], settings)
    write_json(folder / "model.json", description, indent=2)
    if settings.predict.tile_size:
        log.warning(
            "This model predicts on tiles of %d pixels. detkit tiles images for the exported file "
            "too, but your own program must do that itself.",
            settings.predict.tile_size,
        )
    log.info("Wrote %s (%.1f MB) and model.json.", path, path.stat().st_size / 1e6)
    return path
