"""Writes the outputs of `predict`: visualisations, a COCO data set and a CSV table."""

import itertools
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.errors import InputError, first_line
from detkit.images.parts import ImagePart
from detkit.images.windowed import AnyImage
from detkit.inference.drawing import draw_prediction
from detkit.inference.loading import LoadedModel
from detkit.inference.results import Prediction, to_results
from detkit.structures import EXTRA_PREFIX
from detkit.utils.files import write_csv, write_json
from detkit.utils.outputs import OutputFolder
from detkit.utils.signals import defer_stop_signals

log = logging.getLogger(__name__)

COCO_FILE, CSV_FILE, PICTURES = "predictions.json", "predictions.csv", "pictures"
DESCRIPTION = "Model-labelled by "
_COLUMNS = ("image", "class", "category_id", "score", "x1", "y1", "x2", "y2", "area")
_MAX_COLUMNS_PER_OUTPUT = 32
_MAX_NAME_BYTES = 255  # of most file systems
_MIN_FLUSH_SECONDS, _FLUSH_SHARE = 1, 0.03  # of the job's time, spent in case it is killed


class PredictionWriter:
    """Writes each picture as it comes, and from time to time the COCO file and the table.

    `files` are all the job's images, under `root`.
    """

    def __init__(
        self,
        output: OutputFolder,
        model: LoadedModel,
        model_name: str,
        root: Path,
        files: Sequence[Path],
    ) -> None:
        self._output, self._classes, self._settings = output, model.classes, model.settings
        self._notices, self._root, self._total = model.runner.notices, root, len(files)
        self._info = {"description": DESCRIPTION + model_name, "image_folder": str(root.resolve())}
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self._extra_shapes: dict[str, Sequence[int]] = {}
        self._columns: dict[str, list[str]] | None = None
        self._flushed, self._due = 0, 0.0
        drawn = files if model.settings.predict.pictures else []
        names = picture_names(file.relative_to(root) for file in drawn)
        self._pictures = dict(zip(drawn, names, strict=True))
        output.check(self._pictures.values())

    def add(self, file: Path, image: AnyImage, found: Prediction) -> None:
        """Record the detections of the image `file`, and draw them."""
        id, size = len(self.images) + 1, {"height": image.height, "width": image.width}
        self._extra_shapes = {output: value.shape[1:] for output, value in found.extras.items()}
        entries = to_results(found, id, [category.id for category in self._classes])
        for row, entry in enumerate(entries):
            if "keypoints" in entry:
                entry["num_keypoints"] = sum(score > 0 for score in entry["keypoints"][2::3])
            if found.has_mask is not None and not found.has_mask[row]:
                entry["segmentation"] = []
        annotations = [
            {"id": number, **entry, "area": _area(entry), "iscrowd": 0}
            for number, entry in enumerate(entries, len(self.annotations) + 1)
        ]
        name = file.relative_to(self._root).as_posix()
        with defer_stop_signals():
            self.images.append({"id": id, "file_name": name, **size})
            self.annotations += annotations
        if time.monotonic() > self._due:
            self.flush()
        if file in self._pictures:
            self._draw(image, found, self._pictures[file])

    def flush(self) -> None:
        """Write the COCO file and the table, with the images so far."""
        if self._flushed == len(self.images):
            return
        start, head = time.monotonic(), self._settings.model.keypoint_head
        edges = [[a + 1, b + 1] for a, b in head.edge_indices]
        skeleton = {"keypoints": head.points, "skeleton": edges} if head.enabled else {}
        missing = self._total - len(self.images)
        content = {
            "info": self._info | ({"images_left_out": missing} if missing else {}),
            "licenses": [],
            "images": self.images,
            "annotations": self.annotations,
            "categories": [category._asdict() | skeleton for category in self._classes],
        }
        with self._output.replacing(COCO_FILE) as path:
            write_json(path, content)
        with self._output.replacing(CSV_FILE) as path:
            write_csv(path, self._rows())
        self._flushed, now = len(self.images), time.monotonic()
        self._due = now + max(_MIN_FLUSH_SECONDS, (now - start) / _FLUSH_SHARE)

    def _draw(self, image: AnyImage, found: Prediction, name: Path) -> None:
        edges = self._settings.model.keypoint_head.edge_indices
        picture = draw_prediction(image, found, edges=edges)
        try:
            with self._output.replacing(name) as path:
                picture.save(path, "JPEG", quality=90, subsampling=0)
        except InputError as error:
            self._notices.add("Pictures that could not be written", example=first_line(error))

    def _rows(self) -> Iterator[list[Any]]:
        extras = self._columns = self._extra_columns() if self._columns is None else self._columns
        names = dict(self._classes)
        yield [*_COLUMNS, *(title for titles in extras.values() for title in titles)]
        for entry in self.annotations:
            image, id = self.images[entry["image_id"] - 1]["file_name"], entry["category_id"]
            x, y, width, height = entry["bbox"]
            box = [round(value, 2) for value in (x, y, x + width, y + height)]
            row = [image, names[id], id, round(entry["score"], 4), *box, entry["area"]]
            for output in extras:
                row += np.array(entry["attributes"][output], object).ravel().tolist()
            yield row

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
    if entry.get("segmentation"):
        return int(coco_mask.area(entry["segmentation"]))
    return round(entry["bbox"][2] * entry["bbox"][3], 2)


def picture_names(images: Iterable[Path]) -> Iterator[Path]:
    """Yield a different path in the output folder for each image's relative path."""
    taken = set()
    for image in images:
        part = ImagePart.parse(image)
        image = (
            part.path
            if part.frame is None
            else part.path.with_stem(f"{part.path.stem}_frame{part.frame}")
        )
        endings = itertools.chain(
            ["", f"_{image.suffix[1:]}"], map("_{}".format, itertools.count(2))
        )
        for ending in (f"{ending}.jpg" for ending in endings):
            stem = image.stem
            while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
                stem = stem[:-1]
            if (
                key := str(path := PICTURES / image.parent / (stem + ending)).casefold()
            ) not in taken:
                taken.add(key)
                yield path
                break
