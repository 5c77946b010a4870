"""`export.precision`: turns a checked ONNX file into one of fp16 or int8."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detkit.config.schema import Settings
from detkit.errors import InputError
from detkit.export.agreement import measure_agreement
from detkit.export.formats import silence_exporters
from detkit.images.bands import LoadedImage
from detkit.inference.onnx_runtime import open_onnx
from detkit.inference.runners import ExportedRunner, Runner, graph_input
from detkit.structures import Category

log = logging.getLogger(__name__)

MAX_IMAGES = 64
_MIN_IMAGES = 8  # with fewer, none is held out of the calibration


def check_precision(settings: Settings) -> None:
    """Raise unless `export.precision` suits the other keys."""
    precision = settings.export.precision
    if precision != "fp32" and settings.format != "onnx":
        raise InputError(f"export.precision={precision} needs format=onnx.")
    if precision == "int8" and not settings.input:
        raise InputError("export.precision=int8 is calibrated on your images. Give input=FOLDER.")


def reduce_precision(
    path: Path,
    reference: Runner,
    images: Sequence[LoadedImage],
    settings: Settings,
    classes: list[Category],
) -> dict[str, Any]:
    """Rewrite the file at `path`, and return how well it then agrees with `reference`."""
    import onnx  # of the extra, as the next three need

    from detkit.export.half import to_half
    from detkit.export.onnx_graph import save_model
    from detkit.export.quantizing import quantize

    model = onnx.load_from_string(path.read_bytes())
    if settings.export.precision == "fp16":
        with silence_exporters():
            to_half(model)
    else:
        calibration = images
        if len(images) >= _MIN_IMAGES:
            calibration, images = images[0::2], images[1::2]
        else:
            log.warning(
                "With only %d images, int8 is calibrated and checked on the same ones, and may "
                "lose more on others. Give up to %d.",
                *(len(images), MAX_IMAGES),
            )
        with silence_exporters():
            quantize(model, (graph_input(own, settings.preprocess).numpy() for own in calibration))
    save_model(model, path)
    reduced = ExportedRunner(open_onnx(path).run, settings, None, str(path))
    return measure_agreement(reference, reduced, images, settings, classes)
