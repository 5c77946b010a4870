"""Reads a labelling tool's files as training does, and gives the result in plain terms."""

import base64
import io
import json
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.config.schema import DataSettings, KeypointHeadSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from detkit.data.masks import encode
from detkit.data.split import Split

SIZE = (60, 80)


class Reading(NamedTuple):
    train: Split
    val: Split | None
    problems: dict

    @property
    def counts(self):
        return {kind: problem.count for kind, problem in self.problems.items()}

    @property
    def objects(self):
        return objects_of(self.train)

    def mask(self, at=0):
        own = self.train.objects[at]
        size = self.train.size_of(own["image"])
        assert own["has_mask"]
        rle = encode(self.train.shapes.segmentation(own["row"], *size), *size)
        return coco_mask.decode(rle) > 0

    def keypoints(self, at=0):
        keypoints = self.train.keypoints
        points = keypoints.points[self.train.objects["row"][at]].tolist()
        return {name: own for name, own in zip(keypoints.names, points, strict=True) if own[2]}

    @property
    def attributes(self):
        return {name: column.values for name, column in self.train.attributes.items()}


def read(root, keypoints=False, depth="headers", **settings):
    problems, head = Problems(), KeypointHeadSettings(enabled=keypoints)
    settings = DataSettings(root=root and str(root), **settings)
    train, val = read_splits(settings, depth, problems, head, with_attributes=True)
    return Reading(train, val, {problem.kind: problem for problem in problems})


def objects_of(split):
    """Each object's class and x1, y1, x2, y2."""
    return [
        (split.classes[label].name, *np.round([x, y, x + width, y + height], 3).tolist())
        for label, (x, y, width, height) in split.objects[["label", "bbox"]]
    ]


def write_file(path, content):
    """Writes text as it is, and anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return path


def as_base64(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def ring_mask():
    """A rectangle with a hole off its centre, which no flip or transposition leaves the same."""
    mask = np.zeros(SIZE, bool)
    mask[10:30, 20:50] = True
    mask[12:18, 25:35] = False
    return mask
