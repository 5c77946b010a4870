"""Builds a model from its settings. Each component takes its sizes from the one before it."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from detkit.config.footprint import check_footprint
from detkit.config.schema import FpnSettings, ModelSettings, PreprocessSettings
from detkit.errors import InputError
from detkit.models.backbones.backbone import Backbone, inspect_backbone
from detkit.models.backbones.residual_blocks import fuse_residual_block
from detkit.models.layers.normalize import Normalize
from detkit.models.layers.sealed import Sealed
from detkit.models.layers.sync_batch_norm import convert_sync_batch_norm
from detkit.models.necks.custom import CustomNeck
from detkit.models.necks.fpn import FPN
from detkit.models.necks.neck import Neck
from detkit.models.necks.simple_pyramid import SimplePyramid
from detkit.models.necks.single_level import SingleLevel
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.box_head import BoxHead
from detkit.models.roi_heads.c4_head import C4BoxHead
from detkit.models.roi_heads.cascade import CascadeBoxHead
from detkit.models.roi_heads.extra_head import ExtraHead
from detkit.models.roi_heads.fine_mask_head import FineMaskHead
from detkit.models.roi_heads.heads import RoIHeads
from detkit.models.roi_heads.keypoint_head import KeypointHead
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.rpn.rpn import RPN
from detkit.ops.layers import use_fast_kernels
from detkit.structures import EXTRA_PREFIX, FeatureSpec
from detkit.utils.memory_limit import memory_limit

_BUILTIN_LOSSES = re.compile(r"loss_(rpn_objectness|rpn_box|(class|box)(_\d+)?|mask|keypoint)")


@torch.inference_mode(False)  # the backbone's wiring is read from autograd
def build_rcnn(
    settings: ModelSettings,
    preprocess: PreprocessSettings,
    num_classes: int,
    load_pretrained: bool = True,
) -> RCNN:
    """Build the R-CNN that `settings` describe, for `num_classes` foreground classes.

    `load_pretrained=False` skips the ImageNet weights, for a caller that loads a full checkpoint.
    """
    if num_classes < 1:
        raise InputError(
            f"num_classes is {num_classes}; count the classes, without the background."
        )
    check_footprint(settings, preprocess, num_classes, memory_limit())
    backbone = Backbone(settings.backbone, load_pretrained, preprocess.channels)
    head: Callable[..., BoxHead] = BoxHead
    if not settings.fpn.enabled and backbone.has_last_stage:
        head = partial(C4BoxHead, backbone.split_off_last_stage())
    if settings.foundation.enabled:
        backbone.add_foundation(settings.foundation, preprocess)
    if backbone.foundation and load_pretrained:
        backbone.foundation.load_pretrained()
    neck = build_neck(backbone.specs, settings.fpn)
    normalize = Normalize(preprocess, math.lcm(backbone.multiple, neck.pooled[-1].stride))
    rpn = RPN(neck.specs, settings.anchors, settings.rpn)

    pooled = neck.pooled
    make_box = partial(head, pooled, roi_align=settings.roi_align, num_classes=num_classes)
    box = (
        CascadeBoxHead(make_box, settings.box_head, settings.cascade)
        if settings.cascade.enabled
        else make_box(settings.box_head)
    )
    branches: dict[str, nn.Module] = {}
    if settings.mask_head.is_fine:
        branches["mask"] = FineMaskHead(
            pooled, settings.mask_head, settings.roi_align, num_classes, preprocess.channels
        )
    elif settings.mask_head.enabled:
        branches["mask"] = MaskHead(pooled, settings.mask_head, settings.roi_align, num_classes)
    if settings.keypoint_head.enabled:
        branches["keypoint"] = KeypointHead(
            pooled, settings.keypoint_head, settings.roi_align, num_classes
        )

    for head_name, extra in _build_extra_heads(pooled, settings, num_classes).items():
        branches[EXTRA_PREFIX + head_name] = extra
    model = RCNN(normalize, backbone, neck, rpn, RoIHeads(box, branches, settings.detections))
    _speed_up(model)
    if settings.sync_batch_norm:
        convert_sync_batch_norm(model)
    for module in model.modules():
        if isinstance(module, Sealed):
            module.seal()
    return model


def _speed_up(module: nn.Module) -> None:
    """Give convolutions fast kernels and channels-last weights, except in a user's head or neck.

    There, a channels-last output would break `Tensor.view`.
    """
    if isinstance(module, ExtraHead | CustomNeck):
        return
    use_fast_kernels(module)
    fuse_residual_block(module)
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    for child in module.children():
        _speed_up(child)


def _build_extra_heads(
    specs: Sequence[FeatureSpec], settings: ModelSettings, num_classes: int
) -> dict[str, ExtraHead]:
    """Build `model.extra_heads` by name, and reject duplicate loss or output names."""
    # Sorted, because a stored optimiser state depends on the order of the parameters.
    heads = {n: ExtraHead(n, specs, settings, num_classes) for n in sorted(settings.extra_heads)}
    losses = {"loss_mask_detail", "loss_mask_score"} if settings.mask_head.is_fine else set()
    outputs: set[str] = set()
    for name, head in heads.items():
        taken = [n for n in head.loss_names if n in losses or _BUILTIN_LOSSES.fullmatch(n)]
        if taken := taken + [n for n in head.output_names if n in outputs]:
            raise InputError(
                f"model.extra_heads.{name}: another head already gives '{taken[0]}'. Rename it."
            )
        losses.update(head.loss_names)
        outputs.update(head.output_names)
    return heads


def pyramid_strides(settings: ModelSettings) -> list[int]:
    """Return the strides of the pyramid levels that have anchors, without loading any weights."""
    if settings.fpn.custom:  # its strides are known only after a forward pass on real channels
        specs = Backbone(settings.backbone, load_pretrained=False).specs
        return [spec.stride for spec in CustomNeck(specs, settings.fpn).specs]
    strides, _, has_last_stage = inspect_backbone(settings.backbone)
    strides = strides[:-1] if not settings.fpn.enabled and has_last_stage else strides
    inputs = [FeatureSpec(1, stride) for stride in strides]
    with torch.device("meta"):
        return [spec.stride for spec in build_neck(inputs, settings.fpn).specs]


def build_neck(inputs: Sequence[FeatureSpec], settings: FpnSettings) -> Neck:
    """Build the neck that suits the settings and the backbone's feature maps."""
    if settings.custom:
        return CustomNeck(inputs, settings)
    if not settings.enabled:
        return SingleLevel(inputs[-1])
    return FPN(inputs, settings) if len(inputs) > 1 else SimplePyramid(inputs[0], settings)
