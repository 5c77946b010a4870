"""Writes a model for another runtime, and keeps the file only if it gives the same answers."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from detkit.config.compose import Config
from detkit.console import print_table
from detkit.detector import Detector, ExportedDetector, ModelDetector, read_for_prediction
from detkit.errors import InputError, abridge, first_line
from detkit.export.checking import Comparison, compare, largest_differences
from detkit.export.description import describe
from detkit.export.formats import FORMATS, Format, quietly
from detkit.export.graph import Graph
from detkit.export.probes import make_probes
from detkit.export.runtimes import require_packages
from detkit.files import explain_write_errors, make_folder, write_json
from detkit.jobs.output import choose_output
from detkit.jobs.predict import find_images
from detkit.preprocess import Size, read_image, resized_size
from detkit.restore import restore_model
from detkit.settings import Settings

log = logging.getLogger(__name__)

TRACES_ANY_SIZE = "2.14"  # torch 2.11 cannot trace sides that the graph works out itself
_MOST_IMAGES = 16


def export(config: Config) -> Path:
    asked = config.settings()
    if not asked.checkpoint:
        raise InputError("Give the model: checkpoint=FILE.")
    if asked.device not in ("auto", "cpu"):
        raise InputError(f"device={asked.device}: models are exported on the CPU. Leave it out.")
    target = FORMATS[asked.format]
    require_packages(f"format={asked.format}", *target.packages)
    folder = choose_output(asked, "export")
    checkpoint, settings = read_for_prediction(asked.checkpoint, config.user, config.sources)
    size = settings.export.input_size
    fixed_size = (size[0], size[1]) if size else None
    own_images = list(_read_images(settings, fixed_size, folder))  # a bad one stops us at once

    model = restore_model(checkpoint, settings, asked.checkpoint).requires_grad_(False)
    graph = Graph(model, settings.preprocess, fixed_size).eval()
    description = describe(checkpoint, settings, graph(graph.example()), target.packages)
    reference = ModelDetector(model, settings, torch.device("cpu"))
    probes = make_probes(fixed_size, lambda image: len(reference(image).scores) > 0)

    path = make_folder(folder) / target.file_name
    log.info("Exporting %s as %s.", asked.checkpoint, asked.format)
    with explain_write_errors(path), tempfile.TemporaryDirectory(".partial", dir=folder) as scratch:
        draft = Path(scratch) / path.name
        with quietly():
            _write(target, graph, description, draft, settings)
            exported = ExportedDetector(target.open(draft), settings, fixed_size, str(path))
        description["check"] = _check(reference, exported, [*probes, *own_images], settings)
        draft.replace(path)
    write_json(folder / "model.json", description, indent=2)
    if settings.predict.tile_size:
        log.warning(
            "This model predicts on tiles of %d pixels. detkit cuts them for the file too, "
            "but your own program must do that itself.",
            settings.predict.tile_size,
        )
    log.info("Wrote %s (%.1f MB) and model.json.", path, path.stat().st_size / 1e6)
    return path


def _write(
    target: Format, graph: Graph, description: dict[str, Any], path: Path, settings: Settings
) -> None:
    try:
        target.write(graph, description, path)
    except (InputError, OSError):
        raise
    except Exception as error:  # each stage of PyTorch's exporters has errors of its own
        mend = "another format" if graph.fixed_size else "export.input_size=[HEIGHT,WIDTH]"
        if torch.__version__ < TRACES_ANY_SIZE:
            mend = f"torch {TRACES_ANY_SIZE} or newer, which opens the same checkpoint, or {mend}"
        raise InputError(
            f"PyTorch cannot export this model, with the backbone {settings.model.backbone.label}, "
            f"as {settings.format}: {first_line(error.__cause__ or error)}\nTry {mend}."
        ) from error


def _read_images(
    settings: Settings, fixed_size: Size | None, folder: Path
) -> Iterator[tuple[str, Image.Image]]:
    if not settings.input:
        return
    root, files = find_images(settings.input, skip=folder / "pictures")
    if len(files) > _MOST_IMAGES:
        log.info("The check takes %d of your %d images.", _MOST_IMAGES, len(files))
        files = [files[at * len(files) // _MOST_IMAGES] for at in range(_MOST_IMAGES)]
    for file in files:
        image = read_image(file, settings.preprocess.white_level)
        if side := settings.predict.tile_size:  # the file is never given more than a tile
            image = image.crop((0, 0, min(side, image.width), min(side, image.height)))
        name = file.relative_to(root).as_posix()
        yield name, image.resize(fixed_size[::-1]) if fixed_size else image


def _check(
    reference: Detector,
    exported: Detector,
    images: Sequence[tuple[str, Image.Image]],
    settings: Settings,
) -> dict[str, Any]:
    """What `model.json` records of the check."""
    threshold, results = settings.model.detections.score_threshold, []
    for _, image in images:
        size = (image.height, image.width)
        shrinkage = max(size) / max(resized_size(size, settings.preprocess))
        is_flat = image.getcolors(maxcolors=1) is not None
        results.append(compare(reference(image), exported(image), threshold, shrinkage, is_flat))
    _print_comparisons(images, results)
    if failed := [name for (name, _), r in zip(images, results, strict=True) if not r.passed]:
        raise InputError(
            f"The {settings.format} file does not give the detections of {settings.checkpoint} "
            f"(on {abridge(failed)}), so it was not kept. Try another format."
        )
    detections, largest = sum(r.detections for r in results), largest_differences(results)
    if largest:
        gaps = ", ".join(f"{name} {gap:.2g}" for name, gap in largest.items())
        log.info("The check passed on %d detections. Largest differences: %s.", detections, gaps)
    else:
        log.warning(
            "The model found nothing in any image, so the check proves little. "
            "Give images that show its objects: input=PATH."
        )
    return {
        "images": len(results),
        "detections": detections,
        "without_twin": sum(r.strays for r in results),
        "largest_difference": largest,
    }


def _print_comparisons(
    images: Sequence[tuple[str, Image.Image]], results: Sequence[Comparison]
) -> None:
    outputs = list(largest_differences(results))
    rows = []
    for (name, image), (detections, strays, differences, _) in zip(images, results, strict=True):
        gaps = [f"{differences[output]:.1e}" if differences else "-" for output in outputs]
        rows.append([name, f"{image.height} x {image.width}", str(detections), str(strays), *gaps])
    print_table(["image", "size", "detections", "without a twin", *outputs], rows)
