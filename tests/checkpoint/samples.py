"""Writes the sample of a new format version, once: `python -m tests.checkpoint.samples`.

A sample is a whole Mask R-CNN, together with what it detected when it was written. Each of its
weights is a view into one short list of numbers, which keeps the file small.
"""

from pathlib import Path

import numpy as np
import torch

import detkit
from detkit.checkpoint.format import VERSION, Checkpoint, describe_model, save_checkpoint
from detkit.config import schema
from detkit.models.builder import build_rcnn
from detkit.structures import Category

CLASSES = [Category(0, "fig"), Category(5, "date")]
SETTINGS = {
    "model.backbone.name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.fpn.channels": 4,
    "model.anchors.sizes": [[16], [32], [64], [128], [256]],
    "model.rpn.test_proposals": 20,
    "model.box_head.fc_width": 8,
    "model.mask_head.convs": 1,
    "model.mask_head.channels": 4,
    "model.detections.limit": 4,
    "preprocess.short_side": 64,
}


def detect(path):
    y, x, colour = np.indices((50, 70, 3))
    image = ((y * y + 3 * x * y) // 7 + 80 * colour).astype(np.uint8)
    found = detkit.Predictor(path, 0, device="cpu", settings={"predict.empty_masks": "keep"})(image)
    shares = torch.stack([mask.float().mean() for mask in found.masks])
    return {"boxes": found.boxes, "scores": found.scores, "labels": found.labels, "masks": shares}


def write(path):
    torch.manual_seed(0)
    settings = schema.to_settings(SETTINGS)
    model = build_rcnn(settings.model, settings.preprocess, len(CLASSES))
    signed, positive = torch.randn(1024), torch.rand(1024) + 0.5
    weights = {}
    for offset, (key, own) in enumerate(model.state_dict().items()):
        if key.endswith("num_batches_tracked"):
            continue
        pool = positive if own.ndim == 1 and key.endswith(("weight", "var")) else signed
        weights[key] = pool.as_strided(own.shape, (1, 2, 5, 11)[: own.ndim], offset)
    signed *= 0.12
    save_checkpoint(path, Checkpoint(describe_model(settings), CLASSES, weights))
    content = torch.load(path, weights_only=True) | {"expected": detect(path)}
    torch.save(content, path)


if __name__ == "__main__":
    target = Path(__file__).with_name(f"version_{VERSION}.pt")
    assert not target.exists(), "a released version's sample must stay as it is"
    write(target)
