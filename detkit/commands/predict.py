"""The `predict` command: runs a model on image files."""

import logging
from pathlib import Path

from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.errors import InputError, first_line
from detkit.images.decoding import open_image
from detkit.images.finding import find_images, with_frames
from detkit.inference.detecting import detect
from detkit.inference.loading import LoadedModel, load_runner
from detkit.inference.writers import COCO_FILE, CSV_FILE, PredictionWriter
from detkit.utils.console import track
from detkit.utils.signals import defer_stop_signals

log = logging.getLogger(__name__)


def predict(config: Config) -> None:
    """Run the checkpoint on the images that `input` names, and write the results."""
    requested = config.settings()
    if not (requested.checkpoint and requested.input):
        raise InputError("Give the model and the images: checkpoint=FILE input=PATH.")
    with open_output(config, "predict", [COCO_FILE, CSV_FILE]) as output:
        root, files = find_images(requested.input, skip=output.earlier_files())
        output.protect(files)
        model = load_runner(
            requested.checkpoint, config.user, config.sources, follow_display_threshold=True
        )
        files = list(with_frames(files, model.settings.preprocess.pages))
        writer = PredictionWriter(output, model, Path(requested.checkpoint).name, root, files)
        try:
            for file in track(files, "Predicting"):
                _predict_file(file, model, writer, may_skip=len(files) > 1)
        finally:
            with defer_stop_signals():
                writer.flush()
            model.runner.notices.report()
            if done := len(writer.images):
                share = f"{done:,} of {len(files):,}" if done < len(files) else f"{done:,}"
                found = f"{len(writer.annotations):,}"
                log.info("Found %s objects in %s images. See %s.", found, share, output.path)
    if not done:
        raise InputError(f"None of the {len(files)} images of input={requested.input} can be used.")


def _predict_file(file: Path, model: LoadedModel, writer: PredictionWriter, may_skip: bool) -> None:
    try:
        image = open_image(file, model.settings.preprocess)
        found = detect(model, image)
    except (InputError, MemoryError, RuntimeError) as error:  # the last: out of memory in torch
        if not may_skip:
            raise
        message = str(error) if isinstance(error, InputError) else f"{first_line(error)}."
        log.warning("%s It is skipped.", message if str(file) in message else f"{file}: {message}")
        model.runner.notices.add("Images that were skipped", example=file.name)
        return
    writer.add(file, image, found)
