"""Predictions made of given masks, and a stand-in for the model that finds flat colours."""

import csv
import json

import numpy as np
import torch
from skimage import measure

from detkit.cli import main
from detkit.config import schema
from detkit.inference.results import make_prediction
from detkit.inference.runners import ModelRunner
from detkit.structures import Category, Instances, MaskFragments

CLASSES = [Category(1, "a"), Category(2, "b"), Category(3, "c")]


def instances(masks, labels=None):
    """Detections with exactly these boolean masks, by falling score."""
    boxes, fragments = torch.zeros(len(masks), 4), {}
    for row, mask in enumerate(masks):
        y, x = np.nonzero(mask)
        x1, y1, x2, y2 = (x.min(), y.min(), x.max() + 1, y.max() + 1) if len(x) else (0, 0, 1, 1)
        boxes[row] = torch.tensor([x1, y1, x2, y2])
        fragments[row] = MaskFragments([torch.tensor(mask[y1:y2, x1:x2])], boxes[row : row + 1])
    labels = torch.tensor(labels or [0] * len(masks), dtype=torch.int64)
    scores, grids = torch.linspace(0.99, 0.6, len(masks)), torch.ones(len(masks), 28, 28)
    return Instances(boxes, scores, labels, grids, fragments=fragments)


def prediction(masks):
    return make_prediction(instances(masks), CLASSES, masks[0].shape)


def blobs(count, size=(60, 80), seed=0):
    """Masks of several parts, with holes, that reach the image's edges."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        cell = 1 + number % 6
        coarse = rng.random((size[0] // cell + 1, size[1] // cell + 1)) < rng.uniform(0.2, 0.9)
        mask = np.kron(coarse, np.ones((cell, cell), bool))[: size[0], : size[1]]
        mask[: rng.integers(0, 2) * rng.integers(30)] = False
        mask[:, : rng.integers(30)] = False
        yield mask


def find_colours(monkeypatch):
    """Make any model detect each bright piece of a band, as that band's class. Returns the calls.

    The model's input must have the image's size.
    """
    calls = []

    def detect_batch(self, batch):
        calls.append(len(batch.infos))
        found = []
        for pixels, (height, width) in zip(*batch.images, strict=True):
            is_bright = pixels[:, :height, :width].numpy() > (
                0.5 if pixels.is_floating_point() else 128
            )
            pieces = [measure.label(band) for band in is_bright[:3]]
            own = [(p == n + 1, band) for band, p in enumerate(pieces) for n in range(p.max())]
            found.append(instances([mask for mask, _ in own], [band for _, band in own]))
        return found

    monkeypatch.setattr(ModelRunner, "detect_batch", detect_batch)
    return calls


def predict(checkpoint, source, folder, **changes):
    """Run the command at the images' own size. Two underscores stand for a dot."""
    keys = {"checkpoint": str(checkpoint), "input": str(source), "output_dir": str(folder)}
    keys |= {"preprocess.short_side": None} | {k.replace("__", "."): v for k, v in changes.items()}
    return main(["predict", *(f"{key}={schema.show(value)}" for key, value in keys.items())])


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load(path):
    return json.loads(path.read_bytes())
