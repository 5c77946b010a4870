"""Converts detectron2's Faster, Mask, Cascade and Keypoint R-CNN with a ResNet and an FPN."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from detkit.checkpoint.convert.renaming import BODY, BOX, KEYPOINT, MASK, Converted, Rule, rename

NAME = "detectron2"

_STEM = r"backbone\.bottom_up\.stem\.conv1"
_BLOCK = r"backbone\.bottom_up\.res(?P<n>[2-5])\.(?P<block>\d+)\."
_OUR_BLOCK = BODY + ".layer{n}.{block}."
_NORM = r"(?P<norm>\.norm)?"


def _box_rules(stage: str, ours: str) -> list[Rule]:
    head, outputs = rf"roi_heads\.box_head\.{stage}", rf"roi_heads\.box_predictor\.{stage}"
    return [
        Rule(head + r"conv(?P<n>\d+)" + _NORM, ours + ".convs.{n}{norm}", first=1),
        Rule(head + r"fc(?P<n>\d+)", ours + ".fcs.{n}", first=1),
        Rule(outputs + "cls_score", ours + ".classes"),
        Rule(outputs + "bbox_pred", ours + ".deltas"),
    ]


_RULES = (
    Rule(_STEM, BODY + ".conv1"),
    Rule(_STEM + r"\.norm", BODY + ".bn1"),
    Rule(_BLOCK + r"conv(?P<conv>\d)", _OUR_BLOCK + "conv{conv}", first=1),
    Rule(_BLOCK + r"conv(?P<conv>\d)\.norm", _OUR_BLOCK + "bn{conv}", first=1),
    Rule(_BLOCK + r"shortcut", _OUR_BLOCK + "downsample.0", first=1),
    Rule(_BLOCK + r"shortcut\.norm", _OUR_BLOCK + "downsample.1", first=1),
    Rule(r"backbone\.fpn_lateral(?P<n>[2-5])" + _NORM, "neck.laterals.{n}{norm}", first=2),
    Rule(r"backbone\.fpn_output(?P<n>[2-5])" + _NORM, "neck.outputs.{n}{norm}", first=2),
    Rule(r"proposal_generator\.rpn_head\.conv(\.conv(?P<n>\d+))?", "rpn.head.convs.{n}"),
    Rule(r"proposal_generator\.rpn_head\.objectness_logits", "rpn.head.objectness"),
    Rule(r"proposal_generator\.rpn_head\.anchor_deltas", "rpn.head.deltas"),
    *_box_rules("", BOX),
    *_box_rules(r"(?P<stage>\d+)\.", BOX + ".stages.{stage}"),
    Rule(r"roi_heads\.mask_head\.mask_fcn(?P<n>\d+)" + _NORM, MASK + ".convs.{n}{norm}", first=1),
    Rule(r"roi_heads\.mask_head\.deconv", MASK + ".upsample"),
    Rule(r"roi_heads\.mask_head\.predictor", MASK + ".classes"),
    Rule(r"roi_heads\.keypoint_head\.conv_fcn(?P<n>\d+)", KEYPOINT + ".convs.{n}", first=1),
    Rule(r"roi_heads\.keypoint_head\.score_lowres", KEYPOINT + ".points"),
)

# In BGR order, on a scale of 0 to 255. Some releases saved these with the weights.
_PIXELS = {"pixel_mean": [103.53, 116.28, 123.675], "pixel_std": [1.0, 1.0, 1.0]}


def recognises(state: Mapping[str, Tensor]) -> bool:
    """Return whether `state` has detectron2's key names."""
    return any(key.startswith(("backbone.bottom_up.", "proposal_generator.")) for key in state)


def convert(state: Mapping[str, Tensor]) -> Converted:
    """Return `state` under detkit's key names, with the settings that reproduce detectron2."""
    layers = {k: v for k, v in state.items() if k not in _PIXELS and ".cell_anchors." not in k}
    weights = rename(layers, _RULES)
    settings: dict[str, Any] = {
        "model.backbone.stride_in_1x1": f"{BODY}.layer1.0.conv3.weight" in weights,
        "preprocess.channel_order": "bgr",
    }
    for key, default in _PIXELS.items():
        values = state[key].flatten().tolist() if key in state else default
        settings[f"preprocess.{key}"] = [value / 255 for value in reversed(values)]

    # Models converted from Caffe2 have their statistics folded into the scale and the shift.
    for key, scale in list(weights.items()):
        if key.startswith(BODY) and key.endswith(".weight") and scale.ndim == 1:
            norm = key.removesuffix(".weight")
            weights.setdefault(f"{norm}.running_mean", torch.zeros_like(scale))
            weights.setdefault(f"{norm}.running_var", torch.ones_like(scale))
    return Converted(weights, settings)
