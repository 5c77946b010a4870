"""Converts torchvision's Faster, Mask and Keypoint R-CNN (v1 and v2) with a ResNet and an FPN."""

from collections.abc import Mapping

from torch import Tensor

from detkit.checkpoint.convert.renaming import BODY, BOX, KEYPOINT, MASK, Converted, Rule, rename

NAME = "torchvision"

# Releases before 0.13 have no `.0` after a convolution, and number the mask head's by name.
_RULES = (
    Rule(r"backbone\.body\.(?P<rest>.+)", BODY + ".{rest}"),
    Rule(r"backbone\.fpn\.inner_blocks\.(?P<n>\d+)(\.0)?", "neck.laterals.{n}"),
    Rule(r"backbone\.fpn\.inner_blocks\.(?P<n>\d+)\.1", "neck.laterals.{n}.norm"),
    Rule(r"backbone\.fpn\.layer_blocks\.(?P<n>\d+)(\.0)?", "neck.outputs.{n}"),
    Rule(r"backbone\.fpn\.layer_blocks\.(?P<n>\d+)\.1", "neck.outputs.{n}.norm"),
    Rule(r"rpn\.head\.conv(\.(?P<n>\d+)\.0)?", "rpn.head.convs.{n}"),
    Rule(r"rpn\.head\.cls_logits", "rpn.head.objectness"),
    Rule(r"rpn\.head\.bbox_pred", "rpn.head.deltas"),
    Rule(r"roi_heads\.box_head\.fc(?P<n>\d+)", BOX + ".fcs.{n}", first=6),
    Rule(r"roi_heads\.box_head\.(?P<n>\d+)\.0", BOX + ".convs.{n}"),
    Rule(r"roi_heads\.box_head\.(?P<n>\d+)\.1", BOX + ".convs.{n}.norm"),
    Rule(r"roi_heads\.box_head\.5", BOX + ".fcs.0"),
    Rule(r"roi_heads\.box_predictor\.cls_score", BOX + ".classes"),
    Rule(r"roi_heads\.box_predictor\.bbox_pred", BOX + ".deltas"),
    Rule(r"roi_heads\.mask_head\.mask_fcn(?P<n>\d+)", MASK + ".convs.{n}", first=1),
    Rule(r"roi_heads\.mask_head\.(?P<n>\d+)\.0", MASK + ".convs.{n}"),
    Rule(r"roi_heads\.mask_head\.(?P<n>\d+)\.1", MASK + ".convs.{n}.norm"),
    Rule(r"roi_heads\.mask_predictor\.conv5_mask", MASK + ".upsample"),
    Rule(r"roi_heads\.mask_predictor\.mask_fcn_logits", MASK + ".classes"),
    Rule(r"roi_heads\.keypoint_head\.(?P<n>\d*[02468])", KEYPOINT + ".convs.{n}", step=2),
    Rule(r"roi_heads\.keypoint_predictor\.kps_score_lowres", KEYPOINT + ".points"),
)

_SETTINGS = {
    "model.anchors.rounded": True,
    "model.anchors.spacing": "fitted",
    "model.anchors.order": "by_ratio",
    "model.rpn.min_size": 1e-3,
    "model.roi_align.aligned": False,
    "model.roi_align.sampling_ratio": 2,
    "model.mask_head.paste": "whole_pixels",
    "model.detections.min_size": 1e-2,
    "preprocess.resize": "plain",
}


def recognises(state: Mapping[str, Tensor]) -> bool:
    """Return whether `state` has torchvision's key names."""
    return any(key.startswith(("backbone.body.", "rpn.head.")) for key in state)


def convert(state: Mapping[str, Tensor]) -> Converted:
    """Return `state` under detkit's key names, with the settings that reproduce torchvision.

    torchvision's background is class 0. Its logit moves to the end, and its box deltas and mask
    logits are dropped.
    """
    weights = rename(state, _RULES)
    for key, value in weights.items():
        layer = key.rpartition(".")[0]
        if layer == f"{BOX}.classes":
            weights[key] = value.roll(-1, 0)
        elif layer == f"{BOX}.deltas":
            weights[key] = value[4:]
        elif layer == f"{MASK}.classes":
            weights[key] = value[1:]
    return Converted(weights, dict(_SETTINGS))
