"""The settings that can be read from the names and shapes of a model's weights."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from detkit.checkpoint.renaming import BODY, BOX, MASK, Misfit

# By the blocks of each stage and the shape of the first block's second convolution.
_RESNETS = {
    (2, 2, 2, 2, 64, 64, False): "resnet18",
    (3, 4, 6, 3, 64, 64, False): "resnet34",
    (3, 4, 6, 3, 64, 64, True): "resnet50",
    (3, 4, 23, 3, 64, 64, True): "resnet101",
    (3, 8, 36, 3, 64, 64, True): "resnet152",
}


class _Layers:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._weights

    def shape(self, layer: str) -> tuple[int, int]:
        """Its outputs and inputs."""
        if not self.has(layer) or self._weights[f"{layer}.weight"].ndim < 2:
            raise Misfit(f"there are no weights for {layer}")
        outputs, inputs = self._weights[f"{layer}.weight"].shape[:2]
        return outputs, inputs

    def count(self, template: str) -> int:
        return next(n for n in itertools.count() if not self.has(template.format(n)))

    def norm(self, conv: str) -> str:
        if self.has(f"{conv}.norm") and f"{conv}.norm.running_mean" not in self._weights:
            raise Misfit(f"{conv}.norm is not a BatchNorm")
        return "frozen" if self.has(f"{conv}.norm") else "none"


def count_classes(weights: Mapping[str, Tensor]) -> int:
    layers = _Layers(weights)
    classes = layers.shape(f"{BOX}.classes")[0] - 1
    if classes < 1 or layers.shape(f"{BOX}.deltas")[0] != 4 * classes:
        raise Misfit(f"{BOX}.deltas does not hold one box for each of {classes} classes")
    return classes


def read_architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    layers = _Layers(weights)
    channels = layers.shape("neck.outputs.0")[0]
    settings = {
        "model.backbone.name": _resnet(layers),
        "model.backbone.pretrained": False,
        "model.fpn.channels": channels,
        "model.fpn.norm": layers.norm("neck.outputs.0"),
        "model.rpn.convs": layers.count("rpn.head.convs.{}"),
        "model.mask_head.enabled": any(key.startswith(MASK) for key in weights),
    }
    if convs := layers.count(BOX + ".convs.{}"):
        channels = layers.shape(f"{BOX}.convs.0")[0]
        settings["model.box_head.channels"] = channels
    width, pooled = layers.shape(f"{BOX}.fcs.0")
    settings |= {
        "model.box_head.convs": convs,
        "model.box_head.norm": layers.norm(f"{BOX}.convs.0"),
        "model.box_head.fc_layers": layers.count(BOX + ".fcs.{}"),
        "model.box_head.fc_width": width,
        "model.box_head.pool_size": math.isqrt(pooled // max(channels, 1)),
    }
    if settings["model.mask_head.enabled"]:
        settings |= {
            "model.mask_head.convs": layers.count(MASK + ".convs.{}"),
            "model.mask_head.norm": layers.norm(f"{MASK}.convs.0"),
            "model.mask_head.channels": layers.shape(f"{MASK}.classes")[1],
        }
    return settings


def _resnet(layers: _Layers) -> str:
    blocks = [layers.count(f"{BODY}.layer{stage}.{{}}.conv1") for stage in range(1, 5)]
    first = f"{BODY}.layer1.0"
    kind = (*blocks, *layers.shape(f"{first}.conv2"), layers.has(f"{first}.conv3"))
    if kind not in _RESNETS:
        raise Misfit(f"{BODY} is none of {', '.join(_RESNETS.values())}")
    return _RESNETS[kind]
