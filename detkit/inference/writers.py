"""Writes the outputs of `predict`: visualisations, a COCO data set and a CSV table."""

import csv
import io
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.config.schema import Settings
from detkit.inference.drawing import draw_prediction
from detkit.inference.results import Prediction, to_results
from detkit.structures import EXTRA_PREFIX, Category
from detkit.utils.files import make_folder, write_atomically, write_json, write_text

log = logging.getLogger(__name__)

COCO_FILE, CSV_FILE, PICTURES = "predictions.json", "predictions.csv", "pictures"
_COLUMNS = ("image", "class", "category_id", "score", "x1", "y1", "x2", "y2", "area")
_MAX_COLUMNS_PER_OUTPUT = 32


class PredictionWriter:
    """Writes each picture as it comes, and the COCO file and the table in `finish`."""

    def __init__(self, folder: Path, classes: Sequence[Category], settings: Settings) -> None:
        self._folder, self._classes, self._settings = make_folder(folder), classes, settings
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self._pictures: set[str] = set()
        self._extra_shapes: dict[str, Sequence[int]] = {}

    def add(self, name: Path, image: Image.Image, found: Prediction) -> None:
        """Record the detections of the image whose relative path is `name`, and draw them."""
        id, size = len(self.images) + 1, {"height": image.height, "width": image.width}
        self.images.append({"id": id, "file_name": name.as_posix(), **size})
        self._extra_shapes = {output: value.shape[1:] for output, value in found.extras.items()}
        for entry in to_results(found, id, [category.id for category in self._classes]):
            if "keypoints" in entry:
                entry["num_keypoints"] = sum(score > 0 for score in entry["keypoints"][2::3])
            self.annotations.append(
                {"id": len(self.annotations) + 1, **entry, "area": _area(entry), "iscrowd": 0}
            )
        if self._settings.predict.pictures:
            edges = self._settings.model.keypoint_head.edge_indices
            self._save_picture(draw_prediction(image, found, edges=edges), name)

    def finish(self, model_name: str, image_folder: Path) -> None:
        """Write the COCO file and the table."""
        head = self._settings.model.keypoint_head
        edges = [[a + 1, b + 1] for a, b in head.edge_indices]
        skeleton = {"keypoints": head.points, "skeleton": edges} if head.enabled else {}
        content = {
            "info": {
                "description": f"Model-labelled by {model_name}",
                "image_folder": str(image_folder.resolve()),
            },
            "licenses": [],
            "images": self.images,
            "annotations": self.annotations,
            "categories": [category._asdict() | skeleton for category in self._classes],
        }
        write_json(self._folder / COCO_FILE, content)
        write_text(self._folder / CSV_FILE, self._as_csv())

    def _save_picture(self, picture: Image.Image, name: Path) -> None:
        path = (self._folder / PICTURES / name).with_suffix(".jpg")
        while str(path).casefold() in self._pictures:  # a.png and a.jpg each get their own
            path = path.with_stem(f"{path.stem}_{name.suffix[1:]}")
        self._pictures.add(str(path).casefold())
        make_folder(path.parent)
        with write_atomically(path) as file:
            picture.save(file, "JPEG", quality=90, subsampling=0)

    def _as_csv(self) -> str:
        names, extras = dict(self._classes), self._extra_columns()
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(
            [*_COLUMNS, *(_escape_formula(title) for titles in extras.values() for title in titles)]
        )
        for entry in self.annotations:
            image, id = self.images[entry["image_id"] - 1]["file_name"], entry["category_id"]
            x, y, width, height = entry["bbox"]
            box = [round(value, 2) for value in (x, y, x + width, y + height)]
            row = [image, names[id], id, round(entry["score"], 4), *box, entry["area"]]
            for output in extras:
                row += np.array(entry["attributes"][output], object).ravel().tolist()
            writer.writerow(
                [_escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            )
        # Without a byte-order mark, Excel misreads letters outside ASCII.
        return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()

    def _extra_columns(self) -> dict[str, list[str]]:
        """Return the column titles for each output of the extra heads."""
        columns: dict[str, list[str]] = {}
        taken = set(_COLUMNS)
        for output, shape in self._extra_shapes.items():
            if (count := math.prod(shape)) > _MAX_COLUMNS_PER_OUTPUT:
                log.info(
                    "%s has %d values an object, so only %s holds it.", output, count, COCO_FILE
                )
                continue
            titles = [f"{output}_{index}" for index in range(count)] if shape else [output]
            while taken.intersection(titles):
                titles = [EXTRA_PREFIX + title for title in titles]
            columns[output] = titles
            taken.update(titles)
        return columns


def _area(entry: dict[str, Any]) -> float:
    if "segmentation" in entry:
        return int(coco_mask.area(entry["segmentation"]))
    return round(entry["bbox"][2] * entry["bbox"][3], 2)


def _escape_formula(text: str) -> str:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1] in "\t\r" else text
