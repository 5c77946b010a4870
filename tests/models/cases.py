"""Tiny models and random batches."""

import torch
from torch.nn import functional as F

from detkit.config import schema
from detkit.models.builder import build_rcnn
from detkit.structures import MASK_SIDE, Images, Targets

SMALL = {
    "model.backbone.name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.backbone.frozen_stages": 0,
    "model.fpn.channels": 8,
    "model.anchors.sizes": [[16], [32], [64], [128], [256]],
    "model.rpn.samples": 32,
    "model.rpn.train_proposals": 30,
    "model.rpn.test_proposals": 30,
    "model.box_head.channels": 8,
    "model.box_head.fc_width": 16,
    "model.box_head.samples": 16,
    "model.mask_head.convs": 1,
    "model.mask_head.channels": 8,
    "model.detections.limit": 10,
}
LIVE_NORMS = {
    "model.fpn.norm": "batch",
    "model.box_head.convs": 1,
    "model.box_head.norm": "batch",
    "model.mask_head.norm": "batch",
}


def make_settings(overrides=None):
    return schema.to_settings(SMALL | (overrides or {}))


def make_model(overrides=None, classes=3, seed=0):
    settings = make_settings(overrides)
    torch.manual_seed(seed)
    return build_rcnn(settings.model, settings.preprocess, classes)


def make_batch(counts=(3, 1), size=(70, 90), classes=3, rows=None):
    """Return images with `counts` objects, padded to `rows`. The last does not fill the canvas."""
    generator = torch.Generator().manual_seed(1)
    shape = (len(counts), rows or max(*counts, 1))
    pixels = torch.randint(256, (len(counts), 3, *size), dtype=torch.uint8, generator=generator)
    sizes = torch.tensor([size] * len(counts))
    sizes[-1] -= 7
    corner = torch.rand(*shape, 2, generator=generator) * 25
    boxes = torch.cat([corner, corner + 12 + torch.rand(*shape, 2, generator=generator) * 25], 2)
    valid = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    labels = torch.randint(classes, shape, generator=generator)
    masks = F.interpolate(torch.rand(*shape, 4, 4, generator=generator), MASK_SIDE).mul(255).byte()
    return Images(pixels, sizes), Targets(boxes * valid[:, :, None], labels, valid, masks)


def take_step(model, batch, seed=0):
    """Return the losses and the gradients, after checking that each exists and is finite."""
    torch.manual_seed(seed)
    model.zero_grad()
    losses = model.losses(*batch)
    sum(losses.values()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    for name, value in (losses | gradients).items():
        assert value is not None and value.isfinite().all(), name
    return {name: loss.item() for name, loss in losses.items()}, gradients
