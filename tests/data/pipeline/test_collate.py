"""Padding examples into a batch."""

import numpy as np
from PIL import Image

from detkit.data.pipeline.collate import collate
from detkit.data.pipeline.transforms import Example


def white(width, height, objects):
    boxes, masks = np.ones((objects, 4), np.float32), np.ones((objects, 56, 56), np.uint8)
    labels, has_mask = np.ones(objects, np.int64), np.ones(objects, bool)
    image = Image.new("RGB", (width, height), "white")
    return Example(image, boxes, labels, masks, has_mask, boxes[:0])


def test_padding_is_zero_whatever_the_memory_held(monkeypatch):
    monkeypatch.setattr(np, "empty", np.ones)
    examples = [white(5, 9, objects=3), white(11, 2, objects=0)]
    images, targets = collate(examples, canvas_step=8, row_step=4)
    assert images.pixels.shape == (2, 3, 16, 16)
    assert images.pixels.count_nonzero((1, 2, 3)).tolist() == [3 * 5 * 9, 3 * 11 * 2]
    for rows in (targets.boxes, targets.labels, targets.valid, targets.masks, targets.has_mask):
        assert rows[0, :3].all()
        assert rows.count_nonzero() == rows[0, :3].numel()
