"""A torchvision Mask R-CNN and a detkit one with the same weights."""

import logging
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from detkit.checkpoint.reading import read_checkpoint
from detkit.checkpoint.restore import restore_model
from detkit.config import schema
from detkit.config.schema import Settings
from detkit.models.rcnn import RCNN

# Multipliers on He-normal weights, by a part of the name, so that scores and masks spread out.
_GAINS = {
    "inner_blocks": 0.5,
    "layer_blocks": 0.6,
    "rpn.head.bbox_pred": 0.15,
    "box_predictor.bbox_pred": 0.7,
    "cls_score": 2.5,
    "mask_fcn_logits": 3.0,
}


class ModelPair(NamedTuple):
    """detkit's model, torchvision's with the same weights, and the settings of the first."""

    ours: RCNN
    theirs: Any
    settings: Settings


def seed_weights(make: Callable[[], nn.Module]) -> Any:
    """Build a torchvision detector without its initialisation, seeding each tensor by its name."""
    with torch.device("meta"):
        model: Any = make()
    model.to_empty(device="cpu")
    # Small residual branches keep the features from growing with depth.
    last_norm = ".bn3." if hasattr(model.backbone.body.layer1[0], "bn3") else ".bn2."
    for name, tensor in model.state_dict().items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if name.endswith("num_batches_tracked"):
            tensor.zero_()
        elif name.endswith("running_var"):
            tensor.uniform_(0.7, 1.3, generator=generator)
        elif tensor.ndim == 1 and name.endswith("weight"):
            tensor.uniform_(0.7, 1.1, generator=generator).mul_(0.25 if last_norm in name else 1)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.05, generator=generator)
        else:
            gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
            tensor.normal_(0, gain * (2 / tensor[0].numel()) ** 0.5, generator=generator)
    anchors = model.rpn.anchor_generator
    model.rpn.anchor_generator = type(anchors)(anchors.sizes, anchors.aspect_ratios)
    return model.eval()


def make_model_pair(backbone: str, short_side: int, overrides: dict[str, Any]) -> ModelPair:
    """Build both models with 91 classes, and BatchNorm, the stem and the first stage frozen."""

    def make() -> nn.Module:
        body = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=3)
        return MaskRCNN(body, 91, min_size=short_side, max_size=2 * short_side)

    theirs = seed_weights(make)
    theirs.roi_heads.box_predictor.cls_score.weight.data *= 0.35
    logging.disable(logging.INFO)  # the importer's notes are about users' files
    try:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(theirs.state_dict(), file := Path(folder, "baseline.pt"))
            checkpoint = read_checkpoint(file)
    finally:
        logging.disable(logging.NOTSET)
    matching = {"preprocess.short_side": short_side, "model.rpn.train_proposals": 2000}
    matching |= {"model.backbone.frozen_stages": 2}
    settings = schema.to_settings(checkpoint.settings | matching | overrides)
    return ModelPair(restore_model(checkpoint, settings, backbone), theirs, settings)
