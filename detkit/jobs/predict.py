"""Prediction for files: pictures, a COCO data set and a table."""

import csv
import glob
import io
import logging
import os
from pathlib import Path
from typing import Any

from PIL import Image
from pycocotools import mask as coco_mask

from detkit.config.compose import Config
from detkit.console import track
from detkit.data.layouts import walk
from detkit.detector import load_detector, with_tiles
from detkit.errors import InputError, abridge
from detkit.files import make_folder, write_atomically, write_json, write_text
from detkit.jobs.output import choose_output, guard_files
from detkit.prediction import make_prediction, to_results
from detkit.preprocess import SUFFIXES, DamagedImage, read_image
from detkit.visualize import draw_prediction

log = logging.getLogger(__name__)

_DEPTH = 20
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".svs", ".exr")


def predict(config: Config) -> None:
    asked = config.settings()
    if not (asked.checkpoint and asked.input):
        raise InputError("Give the model and the images: checkpoint=FILE input=PATH.")
    folder = choose_output(asked, "predict")
    guard_files(config, folder / "predictions.json", folder / "predictions.csv")
    pictures = folder / "pictures"
    root, files = find_images(asked.input, skip=pictures)
    detector, settings, classes, _ = load_detector(
        asked.checkpoint, config.user, config.sources, follow_display_threshold=True
    )
    detector = with_tiles(detector, settings)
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
        found = make_prediction(detector(image), classes, (image.height, image.width))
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
            picture = draw_prediction(image, found, edges=head.edge_rows)
            _save_picture(picture, pictures / name, taken)
    if not images:
        raise InputError(f"None of the {len(files)} images of input={asked.input} can be read.")

    skeleton = {"keypoints": head.points, "skeleton": [[a + 1, b + 1] for a, b in head.edge_rows]}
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


def find_images(text: str, skip: Path) -> tuple[Path, list[Path]]:
    """The images that a file, a folder or a pattern means, and the folder that holds them all."""
    path = Path(text).expanduser()
    skip = skip.resolve()  # or a second run would predict on the first run's pictures
    if path.resolve().is_relative_to(skip):
        raise InputError(f"input={text} lies where the pictures go. Choose another output_dir.")
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent, [path]
    # Brackets in the name of a folder that exists are no pattern.
    root = next(filter(os.path.isdir, [path, *path.parents]))
    if root == path:
        files = [folder / name for folder, names in walk(path, _DEPTH) for name in names]
    else:
        pattern = str(path.relative_to(root))
        files = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if others := [file for file in files if file.suffix.lower() in _UNREADABLE]:
        log.warning("These are in a format that detkit cannot read: %s.", abridge(others))
    files = [
        f for f in files if f.suffix.lower() in SUFFIXES and not f.resolve().is_relative_to(skip)
    ]
    if not files:
        raise InputError(
            f"input={text} {'holds no images' if root == path else 'names no image or folder'}."
        )
    return root, files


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
