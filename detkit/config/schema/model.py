"""The keys that a checkpoint stores: the model and its preprocessing."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from detkit.config.schema.attributes import AttributeValues
from detkit.config.schema.fields import (
    Fraction,
    HeadNorm,
    NonEmpty,
    PositiveFraction,
    Triple,
    default_list,
    section,
)
from detkit.config.schema.keypoints import KeypointHeadSettings
from detkit.config.schema.traits import (
    Adjustable,
    Assumed,
    Auto,
    Code,
    Inherited,
    InheritedIfOn,
    Layout,
    NormLayout,
    OutsideGraph,
)


@section
class BackboneSettings:
    name: Inherited[str] = "resnet50.a1_in1k"
    """A timm model; what follows the dot chooses its weights."""
    pretrained: bool | str = True
    """`true` downloads the ImageNet weights, `false` starts at random, a path reads that file."""
    norm: Auto[Literal["frozen", "batch"]] = "frozen"
    """Whether BatchNorm keeps its statistics or learns. `auto`: frozen if it has been trained."""
    frozen_stages: Auto[Annotated[int, Field(ge=0, le=5)]] = 2
    """1 freezes the stem, 2 the first stage too, and so on. `auto`: 2 if trained, else 0."""
    norm_eps: Inherited[Assumed[NonNegativeFloat | None]] = None
    """What BatchNorm adds to the variance; `null` keeps the backbone's own."""
    stride_in_1x1: Inherited[Assumed[bool]] = False
    """A ResNet's bottlenecks stride in their first 1x1 convolution, and not in the 3x3."""
    custom: Inherited[Code[dict[str, Any] | None]] = None
    """Your own network in place of `name`: a `_target_` with its arguments."""
    attention_window: Inherited[PositiveInt | None] = None
    """A plain ViT attends inside windows of this many patches a side, except in four blocks."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Stochastic depth: the chance that training skips the last block; less for earlier ones."""
    gradient_checkpointing: Adjustable[bool] = False
    """Training computes each block again in the backward pass, which needs less memory."""

    def __post_init__(self) -> None:
        if self.custom is not None and "_target_" not in self.custom:
            raise ValueError("custom needs a _target_, such as my_module.MyNetwork")

    @property
    def label(self) -> str:
        return str(self.custom["_target_"]) if self.custom else self.name


@section
class FpnSettings:
    enabled: Layout[bool] = True
    """`false` gives a C4 model: one level, and the backbone's last stage as the box head."""
    channels: Layout[PositiveInt] = 256
    """The width of every pyramid level, and so of the RPN."""
    norm: NormLayout[HeadNorm] = "none"
    """After each convolution: nothing, frozen or learning BatchNorm, GroupNorm or LayerNorm."""
    custom: Layout[Code[dict[str, Any] | None]] = None
    """Your own neck in place of the FPN: a `_target_` with its arguments."""

    def __post_init__(self) -> None:
        if self.custom is not None and "_target_" not in self.custom:
            raise ValueError("custom needs a _target_, such as my_module.MyNeck")
        if self.custom is not None and not self.enabled:
            raise ValueError("enabled=false gives a model without a neck, so leave custom out")


@section
class AnchorSettings:
    sizes: Auto[NonEmpty[NonEmpty[PositiveFloat]]] = default_list([32], [64], [128], [256], [512])
    """Square roots of the anchors' areas in resized pixels: one list for each pyramid level."""
    aspect_ratios: Auto[NonEmpty[PositiveFloat] | NonEmpty[NonEmpty[PositiveFloat]]] = default_list(
        0.5, 1, 2
    )
    """Height over width: one list for all levels, or one for each."""
    rounded: bool = False
    """Half of each side is rounded to whole pixels."""
    spacing: Literal["stride", "fitted"] = "stride"
    """Cells lie a level's stride apart, or the padded image's side over their number, floored."""
    order: Literal["by_size", "by_ratio"] = "by_size"
    """How a cell's anchors are grouped, where a level has several sizes."""

    @pydantic.field_validator("sizes", mode="before")
    @classmethod
    def _refuse_flat_sizes(cls, sizes: Any) -> Any:
        if isinstance(sizes, list | tuple) and any(isinstance(s, int | float) for s in sizes):
            raise ValueError("give one list for each level, such as [[32],[64],[128],[256],[512]]")
        return sizes


@section
class RpnSettings:
    convs: Layout[Annotated[int, Field(ge=1, le=4)]] = 1
    """The 3x3 convolutions that all levels share."""
    positive_iou: PositiveFraction = 0.7
    """An anchor is an object from this IoU up."""
    negative_iou: PositiveFraction = 0.3
    """An anchor is background below this IoU."""
    samples: PositiveInt = 256
    """Anchors per image in the loss."""
    positive_fraction: PositiveFraction = 0.5
    """At most this share of them are objects."""
    objectness_loss_weight: NonNegativeFloat = 1.0
    """The objectness loss is multiplied by this."""
    box_loss_beta: NonNegativeFloat = 0.0
    """The box loss is quadratic below this error (smooth L1); 0 gives plain L1."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The distance between encoded boxes, or one minus their generalised IoU."""
    box_loss_weight: NonNegativeFloat = 1.0
    """The box loss is multiplied by this."""
    min_size: Adjustable[NonNegativeFloat] = 0.0
    """Both sides of a proposal must be longer than this, in resized pixels."""
    nms_iou: Adjustable[Fraction] = 0.7
    """Proposals of one level that overlap more than this suppress each other."""
    train_candidates: PositiveInt = 2000
    """Anchors per level that reach NMS in training; never fewer than `train_proposals`."""
    train_proposals: Auto[PositiveInt] = 1000
    """Proposals per image in training. `auto`: as `test_proposals`."""
    test_candidates: Adjustable[PositiveInt] = 1000
    """Anchors per level that reach NMS in prediction; never fewer than `test_proposals`."""
    test_proposals: Adjustable[Auto[PositiveInt]] = 1000
    """Proposals per image in prediction. `auto`: `auto.proposals`, or more for busy images."""

    def __post_init__(self) -> None:
        if self.negative_iou > self.positive_iou:
            raise ValueError("negative_iou cannot be above positive_iou")


@section
class RoiAlignSettings:
    aligned: bool = True
    """Whether pixel centres lie at half-integer coordinates."""
    sampling_ratio: Annotated[int, Field(ge=0, le=16)] = 0
    """Samples per bin side; 0 takes one for each feature pixel."""


@section
class BoxHeadSettings:
    pool_size: Layout[PositiveInt] = 7
    """The side of the pooled features."""
    convs: Layout[NonNegativeInt] = 0
    """3x3 convolutions before the fully connected layers."""
    channels: Layout[PositiveInt] = 256
    """Their width."""
    norm: NormLayout[HeadNorm] = "none"
    """The normalisation after each of them, as for `model.fpn.norm`."""
    fc_layers: Layout[PositiveInt] = 2
    """Fully connected layers."""
    fc_width: Layout[PositiveInt] = 1024
    """Their width."""
    foreground_iou: PositiveFraction = 0.5
    """A proposal is an object from this IoU up, and background below it."""
    samples: PositiveInt = 512
    """RoIs per image in the loss."""
    positive_fraction: PositiveFraction = 0.25
    """At most this share of them are objects; these also train the mask head."""
    class_loss: Literal["cross_entropy", "focal"] = "cross_entropy"
    """`focal` multiplies the softmax cross-entropy by (1 - p) ** `focal_gamma`."""
    focal_gamma: NonNegativeFloat = 2.0
    """How strongly the focal loss discounts easy RoIs."""
    focal_alpha: Fraction | None = None
    """The focal loss weighs objects by this and the background by the rest; `null`: both by 1."""
    class_loss_weight: NonNegativeFloat = 1.0
    """The class loss is multiplied by this."""
    box_loss_beta: NonNegativeFloat = 0.0
    """The box loss is quadratic below this error (smooth L1); 0 gives plain L1."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The distance between encoded boxes, or one minus their generalised IoU."""
    box_loss_weight: NonNegativeFloat = 1.0
    """The box loss is multiplied by this."""
    class_agnostic: InheritedIfOn[bool] = False
    """One box for all classes, and not one for each. A cascade always has that."""


@section
class CascadeSettings:
    enabled: Auto[bool] = False
    """Cascade R-CNN: each of several box heads refines the one before. See `auto.cascade`."""
    ious: NonEmpty[PositiveFraction] = default_list(0.5, 0.6, 0.7)
    """For each stage, what `model.box_head.foreground_iou` is for a single head."""
    loss_weights: NonEmpty[NonNegativeFloat] | None = None
    """For each stage, what its class and box losses are multiplied by; `null`: 1."""

    def __post_init__(self) -> None:
        if self.loss_weights and len(self.loss_weights) != len(self.ious):
            raise ValueError(f"loss_weights needs one value for each of {len(self.ious)} stages")


@section
class MaskHeadSettings:
    enabled: Auto[bool] = True
    """Mask R-CNN or Faster R-CNN. `auto`: Mask R-CNN if the training data has masks."""
    pool_size: Inherited[Assumed[PositiveInt]] = 14
    """The side of the pooled features; masks have twice this side."""
    convs: Layout[NonNegativeInt] = 4
    """3x3 convolutions."""
    channels: Layout[PositiveInt] = 256
    """Their width."""
    norm: NormLayout[HeadNorm] = "none"
    """The normalisation after each of them, as for `model.fpn.norm`."""
    paste: OutsideGraph[Literal["exact", "whole_pixels"]] = "exact"
    """A mask spans its box exactly, or the box cut to whole pixels and grown by one."""
    class_agnostic: InheritedIfOn[bool] = False
    """One mask for all classes, and not one for each."""
    loss_weight: NonNegativeFloat = 1.0
    """The mask loss is multiplied by this."""


@section
class DetectionSettings:
    score_threshold: Fraction = 0.05
    """Detections must score above this. Raising it lowers AP; see `predict.score_threshold`."""
    nms_iou: Fraction = 0.5
    """Detections of one class that overlap more than this suppress each other."""
    min_size: NonNegativeFloat = 0.0
    """Both sides of a detection must be longer than this, in resized pixels."""
    limit: Auto[PositiveInt] = 100
    """Detections per image. `auto`: 1.5 times the busiest image's objects, and at least 100."""


@section
class ModelSettings:
    backbone: BackboneSettings = BackboneSettings()
    fpn: FpnSettings = FpnSettings()
    anchors: Inherited[Assumed[AnchorSettings]] = AnchorSettings()
    rpn: RpnSettings = RpnSettings()
    roi_align: Inherited[Assumed[RoiAlignSettings]] = RoiAlignSettings()
    box_head: BoxHeadSettings = BoxHeadSettings()
    cascade: InheritedIfOn[CascadeSettings] = CascadeSettings()
    mask_head: MaskHeadSettings = MaskHeadSettings()
    keypoint_head: KeypointHeadSettings = KeypointHeadSettings()
    detections: Adjustable[DetectionSettings] = DetectionSettings()
    sync_batch_norm: bool = False
    """SyncBN: each BatchNorm that learns takes its statistics over all processes."""
    extra_heads: Code[dict[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    """Your own RoI heads by name, each a `_target_` with its arguments and any `loss_weight`."""
    attributes: Auto[dict[str, AttributeValues | None] | None] = None
    """Per-object targets for those heads: each one's values, `null` for a number. `auto`: all."""

    @pydantic.field_validator("extra_heads", mode="before")
    @classmethod
    def _check_extra_heads(cls, heads: Any) -> Any:
        heads = {} if heads is None else heads
        if not isinstance(heads, dict) or "_target_" in heads:
            raise ValueError("give each head a name, as in {colour:{_target_:my_module.MyHead}}")
        for name, entry in heads.items():
            if not str(name).isidentifier():
                raise ValueError(f"the name '{name}' may hold only letters, digits and underscores")
            if not (isinstance(entry, dict) and "_target_" in entry):
                raise ValueError(f"{name} needs a _target_, such as my_module.MyHead")
        return heads

    @property
    def kind(self) -> str:
        """What goes before "R-CNN" in the model's name."""
        parts = {
            "Cascade": self.cascade.enabled,
            "Mask": self.mask_head.enabled,
            "Keypoint": self.keypoint_head.enabled,
        }
        return " ".join(name for name, is_enabled in parts.items() if is_enabled) or "Faster"


@section
class PreprocessSettings:
    short_side: Adjustable[Auto[PositiveInt | None]] = 800
    """Images are resized to this shorter side; `null` keeps their size."""
    max_long_side: Adjustable[Auto[PositiveInt | None]] = 1333
    """Resizing stops where the longer side reaches this. Unused if `short_side` is `null`."""
    resize: Adjustable[Literal["antialiased", "plain"]] = "antialiased"
    """Pillow's bilinear filter; or, in prediction only, bilinear sampling with sides floored."""
    white_level: OutsideGraph[PositiveFloat | None] = None
    """The value that is white in 16-bit and float images; `null` takes each image's bit depth."""
    pixel_mean: Inherited[Auto[Triple[float]]] = default_list(0.485, 0.456, 0.406)
    """Subtracted from red, green and blue, on a scale of 0 to 1. `auto`: the backbone's own."""
    pixel_std: Inherited[Auto[Triple[PositiveFloat]]] = default_list(0.229, 0.224, 0.225)
    """The divisors that follow. `auto`: the backbone's own."""
    channel_order: Inherited[Literal["rgb", "bgr"]] = "rgb"
    """The order in which the backbone gets the colours. Your images are RGB either way."""
