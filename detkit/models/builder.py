"""The one place where a model is put together. Each part takes its sizes from the part before."""

import torch
from torch import nn

from detkit.errors import InputError
from detkit.models.backbones import Backbone, backbone_specs
from detkit.models.fpn import FPN
from detkit.models.normalize import Normalize
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.box_head import BoxHead
from detkit.models.roi_heads.heads import RoIHeads
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.rpn import RPN
from detkit.models.sealed import Sealed
from detkit.ops.convolution import use_fast_convolutions
from detkit.settings import ModelSettings, PreprocessSettings


@torch.inference_mode(False)  # the backbone's wiring is read from autograd
def build_rcnn(
    settings: ModelSettings,
    preprocess: PreprocessSettings,
    num_classes: int,
    load_pretrained: bool = True,
) -> RCNN:
    """`load_pretrained=False` skips the ImageNet weights, for a caller who has all the weights."""
    if num_classes < 1:
        raise InputError(
            f"num_classes is {num_classes}; count the classes, without the background."
        )
    backbone = Backbone(settings.backbone, load_pretrained)
    normalize = Normalize(preprocess, multiple=backbone.specs[-1].stride)
    neck = FPN(backbone.specs, settings.fpn)
    rpn = RPN(neck.specs, settings.anchors, settings.rpn)

    pooled = neck.specs[: len(backbone.specs)]
    box = BoxHead(pooled, settings.box_head, settings.roi_align, num_classes)
    branches: dict[str, nn.Module] = {}
    if settings.mask_head.enabled:
        branches["mask"] = MaskHead(pooled, settings.mask_head, settings.roi_align, num_classes)

    model = RCNN(normalize, backbone, neck, rpn, RoIHeads(box, branches, settings.detections))
    use_fast_convolutions(model)
    for module in model.modules():
        if isinstance(module, Sealed):
            module.seal()
    return model.to(memory_format=torch.channels_last)


def pyramid_strides(settings: ModelSettings) -> list[int]:
    """The strides of the levels that anchors sit on, without making any weights."""
    with torch.device("meta"):
        return [spec.stride for spec in FPN(backbone_specs(settings.backbone), settings.fpn).specs]
