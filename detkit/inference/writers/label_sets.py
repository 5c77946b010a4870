"""Predictions as data sets to correct and train on: COCO with polygons, YOLO and LabelMe."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detkit.config.schema import Settings
from detkit.data.checks.problems import KINDS
from detkit.data.contours import bridge
from detkit.data.writers.coco import coco_content
from detkit.data.writers.images import save_as_tiff
from detkit.data.writers.labelme import labelme_content
from detkit.data.writers.records import LabelledImage, LabelledObject, Vocabulary
from detkit.data.writers.yolo import yolo_description, yolo_labels
from detkit.images.decoding import read_raster
from detkit.images.parts import ImagePart
from detkit.inference.drawing import MIN_POINT_SCORE
from detkit.inference.results import Prediction
from detkit.inference.shapes import has_mask, polygon, runs_of
from detkit.inference.sources import Frame
from detkit.inference.writers.journal import Entry
from detkit.structures import PIXEL_CENTRE, Category
from detkit.utils.files import write_json, write_text
from detkit.utils.notices import Notices
from detkit.utils.outputs import OutputFolder

YOLO_FILE = "yolo/data.yaml"

_IMAGES = {
    "coco_polygons": "coco_polygons/images/train",
    "yolo": "yolo/images/train",
    "labelme": "labelme",
}
_LABELS = {"yolo": "yolo/labels/train/{}.txt", "labelme": "labelme/{}.json"}


class LabelSets:
    """Writes those of the three formats that `predict.formats` names."""

    def __init__(
        self,
        output: OutputFolder,
        settings: Settings,
        classes: Sequence[Category],
        notices: Notices,
    ) -> None:
        self._output, self._settings, self._notices = output, settings, notices
        self.formats = [name for name in _IMAGES if name in settings.predict.formats]
        if any(not isinstance(id, int) or id < 1 for id, _ in classes):  # CVAT's 0 is "no label"
            classes = [Category(id, name) for id, (_, name) in enumerate(classes, 1)]
        head = settings.model.keypoint_head
        points = head.points if head.enabled else []
        edges = [[points[a], points[b]] for a, b in head.edge_indices] if points else []
        self._vocabulary = Vocabulary(classes, points, None, edges, head.flip_pairs)
        task = "person_keypoints" if points else "instances"  # CVAT goes by the name
        self.coco_file = f"coco_polygons/annotations/{task}_train.json"

    def targets(self, path: Path, stem: str) -> list[str]:
        """Return the files that `write` makes of the image at `path`."""
        copied = self.formats if self._settings.predict.copy_images else []
        labels = [_LABELS[name].format(stem) for name in self.formats if name in _LABELS]
        return labels + [f"{_IMAGES[name]}/{stem}{_suffix(path)}" for name in copied]

    def categories(self) -> list[dict[str, Any]]:
        """Return those of the COCO file."""
        return coco_content([], self._vocabulary)["categories"]

    def yolo_description(self) -> str:
        """Return the text of `data.yaml`."""
        return yolo_description(["train"], self._vocabulary, bool(self._vocabulary.points))

    def write(self, frame: Frame, stem: str, name: str, found: Prediction) -> Entry:
        """Write an image's files, and return its part of the COCO file. `name` is its own."""
        copy = Path(stem + _suffix(frame.path)).as_posix()
        is_copied = self._settings.predict.copy_images
        for format in self.formats if is_copied else ():
            with self._output.replacing(f"{_IMAGES[format]}/{copy}") as path:
                self._copy(frame, path)
        objects = [self._object(found, row) for row in range(len(found))]
        image = LabelledImage(0, copy if is_copied else name, found.size, objects)

        def report(kind: str, name: str) -> None:
            if (words := KINDS[kind])[0] != "repair":
                self._notices.add(words[1][0].upper() + words[1][1:], example=name)

        if "yolo" in self.formats:
            with self._output.replacing(_LABELS["yolo"].format(stem)) as path:
                write_text(path, yolo_labels(image, len(self._vocabulary.points), report))
        if "labelme" in self.formats:
            with self._output.replacing(_LABELS["labelme"].format(stem)) as path:
                content = labelme_content(image, self._vocabulary, report)
                original = Path(os.path.relpath(frame.path.resolve(), path.parent.resolve()))
                content["imagePath"] = Path(copy).name if is_copied else original.as_posix()
                write_json(path, content, indent=2)
        if "coco_polygons" not in self.formats:
            return {}
        coco = coco_content([image], self._vocabulary)
        for row, own in enumerate(coco["annotations"]):
            own["score"] = round(float(found.scores[row]), 4)
            own |= {} if found.tracks is None else {"track_id": int(found.tracks[row])}
            del own["id"]
        del coco["images"][0]["id"]
        return {"polygons": {"image": coco["images"][0], "annotations": coco["annotations"]}}

    def _copy(self, frame: Frame, target: Path) -> None:
        if frame.source.kind == "video":
            Image.fromarray(frame.content).save(target, "JPEG", quality=95)
        elif frame.source.kind == "stack":
            save_as_tiff(read_raster(frame.path, self._settings.preprocess.pages).values, target)
        else:
            shutil.copyfile(frame.path, target)

    def _object(self, found: Prediction, row: int) -> LabelledObject:
        """Return a detection as a label. With a mask, its box is the mask's, as in the tools."""
        corners, rings = found.boxes[row].numpy().astype(float).round(2).reshape(2, 2), []
        area = float(np.prod(corners[1] - corners[0]))
        if has_mask(found, row):
            rings = list(map(bridge, polygon(found, row, self._settings.predict.polygon_tolerance)))
        if rings:
            points, area = np.concatenate(rings), runs_of(found, row).area
            corners = np.stack([points.min(0), points.max(0)])
        keypoints = None
        if found.keypoints is not None:
            x, y, score = found.keypoints[row].numpy().astype(float).T
            keypoints = np.column_stack([x - PIXEL_CENTRE, y - PIXEL_CENTRE, np.full(len(x), 2)])
            keypoints = keypoints.round(2) * (score > MIN_POINT_SCORE)[:, None]
        return LabelledObject(
            int(found.labels[row]),
            [*corners[0].tolist(), *(corners[1] - corners[0]).tolist()],
            area,
            [ring.round(3).ravel().tolist() for ring in rings] or None,
            keypoints,
            attributes=found.attributes[row] if found.extras else {},
        )


def _suffix(path: Path) -> str:
    """Return the suffix of an image's copy."""
    part = ImagePart.parse(path)
    if part.frame is None:
        return path.suffix
    return ".tif" if part.path.suffix.lower() in (".tif", ".tiff") else ".jpg"
