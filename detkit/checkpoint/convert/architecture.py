"""Infers a model's architecture settings from the names and shapes of its weights."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from detkit.checkpoint.convert.renaming import BODY, BOX, KEYPOINT, MASK, StateDictMismatch
from detkit.config.schema.keypoints import COCO_SIGMAS, numbered_points

# Keyed by the blocks in each stage, the shape of the first block's conv2, and whether it has conv3.
_RESNETS = {
    (2, 2, 2, 2, 64, 64, False): "resnet18",
    (3, 4, 6, 3, 64, 64, False): "resnet34",
    (3, 4, 6, 3, 64, 64, True): "resnet50",
    (3, 4, 23, 3, 64, 64, True): "resnet101",
    (3, 8, 36, 3, 64, 64, True): "resnet152",
}


class _Layers:
    """Looks up the layers of a state dict by name."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._weights

    def shape(self, layer: str) -> tuple[int, int]:
        """Return the layer's output and input channels."""
        if not self.has(layer) or self._weights[f"{layer}.weight"].ndim < 2:
            raise StateDictMismatch(f"there are no weights for {layer}")
        outputs, inputs = self._weights[f"{layer}.weight"].shape[:2]
        return outputs, inputs

    def count(self, template: str) -> int:
        return next(n for n in itertools.count() if not self.has(template.format(n)))

    def norm(self, conv: str) -> str:
        if self.has(f"{conv}.norm") and f"{conv}.norm.running_mean" not in self._weights:
            raise StateDictMismatch(f"{conv}.norm is not a BatchNorm")
        return "frozen" if self.has(f"{conv}.norm") else "none"


def _first_box_head(layers: _Layers) -> str:
    return f"{BOX}.stages.0" if layers.has(f"{BOX}.stages.0.classes") else BOX


def count_classes(weights: Mapping[str, Tensor]) -> int:
    """Return the number of classes, without the background, from the box head's weights."""
    layers = _Layers(weights)
    box = _first_box_head(layers)
    classes = layers.shape(f"{box}.classes")[0] - 1
    if classes < 1 or layers.shape(f"{box}.deltas")[0] not in (4, 4 * classes):
        raise StateDictMismatch(f"{box}.deltas does not hold one box for each of {classes} classes")
    return classes


def read_architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the config keys that a converted state dict determines: depths, widths and heads.

    Raises:
        StateDictMismatch: It is not a supported R-CNN with a ResNet and an FPN.
    """
    layers = _Layers(weights)
    box = _first_box_head(layers)
    channels, classes = layers.shape("neck.outputs.0")[0], count_classes(weights)
    settings = {
        "model.backbone.name": _resnet(layers),
        "model.backbone.pretrained": False,
        "model.fpn.channels": channels,
        "model.fpn.norm": layers.norm("neck.outputs.0"),
        "model.rpn.convs": layers.count("rpn.head.convs.{}"),
        "model.mask_head.enabled": any(key.startswith(MASK) for key in weights),
    }
    if convs := layers.count(box + ".convs.{}"):
        channels = layers.shape(f"{box}.convs.0")[0]
        settings["model.box_head.channels"] = channels
    width, pooled = layers.shape(f"{box}.fcs.0")
    settings |= {
        "model.box_head.convs": convs,
        "model.box_head.norm": layers.norm(f"{box}.convs.0"),
        "model.box_head.fc_layers": layers.count(box + ".fcs.{}"),
        "model.box_head.fc_width": width,
        "model.box_head.class_agnostic": box == BOX
        and layers.shape(f"{BOX}.deltas")[0] < 4 * classes,
        "model.box_head.pool_size": math.isqrt(pooled // max(channels, 1)),
    }
    if settings["model.mask_head.enabled"]:
        settings |= {
            "model.mask_head.convs": layers.count(MASK + ".convs.{}"),
            "model.mask_head.norm": layers.norm(f"{MASK}.convs.0"),
            "model.mask_head.channels": layers.shape(f"{MASK}.classes")[1],
            "model.mask_head.class_agnostic": layers.shape(f"{MASK}.classes")[0] == 1 < classes,
        }
    return settings | _cascade(layers) | _keypoints(layers)


def _cascade(layers: _Layers) -> dict[str, Any]:
    stages = layers.count(BOX + ".stages.{}.classes")
    if stages > 5:
        raise StateDictMismatch(f"its cascade has {stages} stages")
    ious = [(5 + stage) / 10 for stage in range(stages)]  # only training reads their values
    return {"model.cascade.enabled": True, "model.cascade.ious": ious} if stages else {}


def _keypoints(layers: _Layers) -> dict[str, Any]:
    if not layers.has(f"{KEYPOINT}.points"):
        return {}
    channels, points = layers.shape(f"{KEYPOINT}.points")  # a transposed convolution's order
    names = list(COCO_SIGMAS) if points == len(COCO_SIGMAS) else numbered_points(points)
    return {
        "model.keypoint_head.enabled": True,
        "model.keypoint_head.convs": layers.count(KEYPOINT + ".convs.{}"),
        "model.keypoint_head.channels": channels,
        "model.keypoint_head.names": names,
    }


def _resnet(layers: _Layers) -> str:
    blocks = [layers.count(f"{BODY}.layer{stage}.{{}}.conv1") for stage in range(1, 5)]
    first = f"{BODY}.layer1.0"
    signature = (*blocks, *layers.shape(f"{first}.conv2"), layers.has(f"{first}.conv3"))
    if signature not in _RESNETS:
        raise StateDictMismatch(f"{BODY} is none of {', '.join(_RESNETS.values())}")
    return _RESNETS[signature]
