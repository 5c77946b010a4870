"""Prediction for files: pictures, a COCO data set and a table."""

import csv
import io
import logging
from pathlib import Path
from typing import Any

from PIL import Image
from pycocotools import mask as coco_mask

from detkit.commands.output import choose_output, guard_files
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.images.decoding import DamagedImage, read_image
from detkit.images.finding import find_images
from detkit.inference.drawing import draw_prediction
from detkit.inference.loading import load_runner
from detkit.inference.results import make_prediction, to_results
from detkit.inference.runners import with_tiles
from detkit.utils.console import track
from detkit.utils.files import make_folder, write_atomically, write_json, write_text

log = logging.getLogger(__name__)


def predict(config: Config) -> None:
    asked = config.settings()
    if not (asked.checkpoint and asked.input):
        raise InputError("Give the model and the images: checkpoint=FILE input=PATH.")
    folder = choose_output(asked, "predict")
    guard_files(config, folder / "predictions.json", folder / "predictions.csv")
    pictures = folder / "pictures"
    root, files = find_images(asked.input, skip=pictures)
    runner, settings, classes, _ = load_runner(
        asked.checkpoint, config.user, config.sources, follow_display_threshold=True
    )
    runner = with_tiles(runner, settings)
    head = settings.model.keypoint_head
    make_folder(folder)

    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    taken: set[str] = set()
    for file in track(files, "Predicting"):
        try:
            image = read_image(file, settings.preprocess.white_level)
        except DamagedImage as error:
            if len(files) == 1:
                raise
            log.warning("%s It is left out.", error)
            continue
        found = make_prediction(runner(image), classes, (image.height, image.width))
        found = found.above(settings.predict.score_threshold)
        name = file.relative_to(root)
        size = {"height": image.height, "width": image.width}
        images.append({"id": len(images) + 1, "file_name": name.as_posix(), **size})
        for entry in to_results(found, len(images), [category.id for category in classes]):
            if "keypoints" in entry:
                entry["num_keypoints"] = sum(score > 0 for score in entry["keypoints"][2::3])
            annotations.append(
                {"id": len(annotations) + 1, **entry, "area": _area(entry), "iscrowd": 0}
            )
        if settings.predict.pictures:
            picture = draw_prediction(image, found, edges=head.edge_indices)
            _save_picture(picture, pictures / name, taken)
    if not images:
        raise InputError(f"None of the {len(files)} images of input={asked.input} can be read.")

    skeleton = {
        "keypoints": head.points,
        "skeleton": [[a + 1, b + 1] for a, b in head.edge_indices],
    }
    content = {
        "info": {
            "description": f"Model-labelled by {Path(asked.checkpoint).name}",
            "image_folder": str(root.resolve()),
        },
        "licenses": [],
        "images": images,
        "annotations": annotations,
        "categories": [
            category._asdict() | (skeleton if head.enabled else {}) for category in classes
        ],
    }
    write_json(folder / "predictions.json", content)
    write_text(folder / "predictions.csv", _as_csv(content))
    skipped = f" ({len(files) - len(images)} could not be read)" if len(images) < len(files) else ""
    log.info(
        "Found %d objects in %d images%s. See %s.", len(annotations), len(images), skipped, folder
    )


def _area(entry: dict[str, Any]) -> float:
    if "segmentation" in entry:
        return int(coco_mask.area(entry["segmentation"]))
    return round(entry["bbox"][2] * entry["bbox"][3], 2)


def _save_picture(picture: Image.Image, like: Path, taken: set[str]) -> None:
    path = like.with_suffix(".jpg")
    while str(path).casefold() in taken:  # a.png and a.jpg each get their own
        path = path.with_stem(f"{path.stem}_{like.suffix[1:]}")
    taken.add(str(path).casefold())
    make_folder(path.parent)
    with write_atomically(path) as file:
        picture.save(file, "JPEG", quality=90, subsampling=0)


def _as_csv(content: dict[str, Any]) -> str:
    names = {category["id"]: category["name"] for category in content["categories"]}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "class", "category_id", "score", "x1", "y1", "x2", "y2", "area"])
    for entry in content["annotations"]:
        image, id = content["images"][entry["image_id"] - 1]["file_name"], entry["category_id"]
        x, y, width, height = entry["bbox"]
        box = [round(value, 2) for value in (x, y, x + width, y + height)]
        writer.writerow(
            [_inert(image), _inert(names[id]), id, round(entry["score"], 4), *box, entry["area"]]
        )
    # Without the mark, Excel reads other letters than English ones wrongly.
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1] in "\t\r" else text
