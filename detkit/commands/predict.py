"""The `predict` command: runs a model on image files."""

import logging
from pathlib import Path

from detkit.commands.output import choose_output, guard_files
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.images.decoding import DamagedImage, read_image
from detkit.images.finding import find_images
from detkit.inference.loading import load_runner
from detkit.inference.results import make_prediction
from detkit.inference.runners import with_tiles
from detkit.inference.writers import COCO_FILE, CSV_FILE, PICTURES, PredictionWriter
from detkit.utils.console import track

log = logging.getLogger(__name__)


def predict(config: Config) -> None:
    """Run the checkpoint on the images that `input` names, and write the results."""
    requested = config.settings()
    if not (requested.checkpoint and requested.input):
        raise InputError("Give the model and the images: checkpoint=FILE input=PATH.")
    folder = choose_output(requested, "predict")
    guard_files(config, folder / COCO_FILE, folder / CSV_FILE)
    root, files = find_images(requested.input, skip=folder / PICTURES)
    runner, settings, classes, _ = load_runner(
        requested.checkpoint, config.user, config.sources, follow_display_threshold=True
    )
    runner, writer = with_tiles(runner, settings), PredictionWriter(folder, classes, settings)
    for file in track(files, "Predicting"):
        try:
            image = read_image(file, settings.preprocess.white_level)
        except DamagedImage as error:
            if len(files) == 1:
                raise
            log.warning("%s It is skipped.", error)
            continue
        size = (image.height, image.width)
        found = make_prediction(runner(image), classes, size, settings.model.attributes)
        writer.add(file.relative_to(root), image, found.above(settings.predict.score_threshold))
    if not (done := len(writer.images)):
        raise InputError(f"None of the {len(files)} images of input={requested.input} can be read.")
    writer.finish(Path(requested.checkpoint).name, root)
    skipped = f" ({len(files) - done} could not be read)" if done < len(files) else ""
    log.info(
        "Found %d objects in %d images%s. See %s.", len(writer.annotations), done, skipped, folder
    )
