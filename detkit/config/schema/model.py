"""The `model` keys, which a checkpoint stores."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveInt

from detkit.config.schema.attributes import AttributeValues
from detkit.config.schema.fields import (
    Channels,
    Count,
    Factor,
    Fraction,
    HeadNorm,
    Layers,
    NonEmpty,
    PoolSize,
    PositiveFraction,
    ProposalCount,
    Weight,
    default_list,
    section,
)
from detkit.config.schema.foundation import FoundationSettings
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
    """`model.backbone`: the network, its weights and what is frozen."""

    name: Inherited[str] = "resnet50.a1_in1k"
    """A timm name, whose tag after the dot selects its weights; `hf-hub:ID`; `local-dir:DIR`."""
    pretrained: bool | str = True
    """`true` downloads ImageNet weights, `false` initialises randomly, a path loads that file."""
    norm: Auto[Literal["frozen", "batch"]] = "frozen"
    """Whether BatchNorm is frozen or trained. `auto`: frozen in a pretrained backbone."""
    frozen_stages: Auto[Annotated[int, Field(ge=0, le=5)]] = 2
    """1 freezes the stem, 2 the first stage too, and so on. `auto`: 2 if pretrained, else 0."""
    norm_eps: Inherited[Assumed[NonNegativeFloat | None]] = None
    """BatchNorm's epsilon; `null` keeps the backbone's own."""
    stride_in_1x1: Inherited[Assumed[bool]] = False
    """Put the stride of a ResNet's bottlenecks in the first 1x1 convolution, not in the 3x3."""
    custom: Inherited[Code[dict[str, Any] | None]] = None
    """Your own network in place of `name`: a `_target_` with its arguments."""
    attention_window: Inherited[Annotated[int, Field(gt=0, le=4096)] | None] = None
    """A plain ViT's attention window, in patches a side. Four blocks keep global attention."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Stochastic depth: the drop probability of the last block; lower for earlier ones."""
    gradient_checkpointing: Adjustable[bool] = False
    """Recompute each block's activations in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        if self.custom is not None and "_target_" not in self.custom:
            raise ValueError("custom needs a _target_, such as my_module.MyNetwork")

    @property
    def label(self) -> str:
        """The backbone's name in messages: the timm name or the `_target_`."""
        return str(self.custom["_target_"]) if self.custom else self.name


@section
class FpnSettings:
    """`model.fpn`: the neck, by default a feature pyramid network."""

    enabled: Layout[bool] = True
    """`false` gives a C4 model: one level, and the backbone's last stage as the box head."""
    channels: Layout[Channels] = 256
    """The channels of every pyramid level, and so of the RPN."""
    norm: NormLayout[HeadNorm] = "none"
    """The norm after each convolution: none, frozen or live BatchNorm, GroupNorm or LayerNorm."""
    custom: Layout[Code[dict[str, Any] | None]] = None
    """Your own neck in place of the FPN: a `_target_` with its arguments."""

    def __post_init__(self) -> None:
        if self.custom is not None and "_target_" not in self.custom:
            raise ValueError("custom needs a _target_, such as my_module.MyNeck")
        if self.custom is not None and not self.enabled:
            raise ValueError("enabled=false gives a model without a neck, so leave custom out")


@section
class AnchorSettings:
    """`model.anchors`: the anchor generator."""

    sizes: Auto[NonEmpty[NonEmpty[Factor]]] = default_list([32], [64], [128], [256], [512])
    """Square roots of the anchors' areas in resized pixels: one list for each pyramid level."""
    aspect_ratios: Auto[NonEmpty[Factor] | NonEmpty[NonEmpty[Factor]]] = default_list(0.5, 1, 2)
    """Height over width: one list for all levels, or one for each."""
    rounded: bool = False
    """Round each anchor's half-width and half-height to whole pixels."""
    spacing: Literal["stride", "fitted"] = "stride"
    """The anchor grid's step: the level's stride, or floor(padded image size / map size)."""
    order: Literal["by_size", "by_ratio"] = "by_size"
    """The order of the anchors at one location, where a level has several sizes."""

    @pydantic.field_validator("sizes", mode="before")
    @classmethod
    def _refuse_flat_sizes(cls, sizes: Any) -> Any:
        if isinstance(sizes, list | tuple) and any(isinstance(s, int | float) for s in sizes):
            raise ValueError("give one list for each level, such as [[32],[64],[128],[256],[512]]")
        return sizes


@section
class RpnSettings:
    """`model.rpn`: the region proposal network."""

    convs: Layout[Annotated[int, Field(ge=1, le=4)]] = 1
    """The number of 3x3 convolutions, which all levels share."""
    positive_iou: PositiveFraction = 0.7
    """An anchor is positive at or above this IoU with a ground-truth box."""
    negative_iou: PositiveFraction = 0.3
    """An anchor is negative below this IoU."""
    samples: Count = 256
    """Anchors sampled per image for the loss."""
    positive_fraction: PositiveFraction = 0.5
    """The maximum fraction of positives among the sampled anchors."""
    objectness_loss_weight: Weight = 1.0
    """The weight of the objectness loss."""
    box_loss_beta: NonNegativeFloat = 0.0
    """Smooth L1's beta: the box loss is quadratic below this error. 0 gives plain L1."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The box regression loss: L1 on the deltas, or one minus the generalised IoU."""
    box_loss_weight: Weight = 1.0
    """The weight of the box loss."""
    min_size: Adjustable[NonNegativeFloat] = 0.0
    """Both sides of a proposal must be longer than this, in resized pixels."""
    nms_iou: Adjustable[Fraction] = 0.7
    """The IoU threshold of NMS among the proposals of one level."""
    train_candidates: PositiveInt = 2000
    """Pre-NMS top-k per level in training; never fewer than `train_proposals`."""
    train_proposals: Auto[ProposalCount] = 1000
    """Post-NMS proposals per image in training. `auto`: as `test_proposals`."""
    test_candidates: Adjustable[PositiveInt] = 1000
    """Pre-NMS top-k per level in prediction; never fewer than `test_proposals`."""
    test_proposals: Adjustable[Auto[ProposalCount]] = 1000
    """Post-NMS proposals per image in prediction. `auto`: `auto.proposals`, more if crowded."""

    def __post_init__(self) -> None:
        if self.negative_iou > self.positive_iou:
            raise ValueError("negative_iou cannot be above positive_iou")


@section
class RoiAlignSettings:
    """`model.roi_align`: RoIAlign, for all RoI heads."""

    aligned: bool = True
    """Whether pixel centres lie at half-integer coordinates."""
    sampling_ratio: Annotated[int, Field(ge=0, le=16)] = 0
    """Sampling points per bin side; 0 is adaptive, with one for each feature pixel."""


@section
class BoxHeadSettings:
    """`model.box_head`: the Fast R-CNN head, its RoI sampling and its losses."""

    pool_size: Layout[PoolSize] = 7
    """The RoIAlign output size."""
    convs: Layout[Layers] = 0
    """The number of 3x3 convolutions before the fully connected layers."""
    channels: Layout[Channels] = 256
    """The channels of each convolution."""
    norm: NormLayout[HeadNorm] = "none"
    """The normalisation after each convolution, as for `model.fpn.norm`."""
    fc_layers: Layout[Annotated[int, Field(gt=0, le=10_000)]] = 2
    """The number of fully connected layers."""
    fc_width: Layout[Annotated[int, Field(gt=0, le=2**19)]] = 1024
    """The width of each fully connected layer."""
    foreground_iou: PositiveFraction = 0.5
    """A proposal is foreground at or above this IoU, and background below it."""
    samples: Count = 512
    """RoIs sampled per image for the loss."""
    positive_fraction: PositiveFraction = 0.25
    """The maximum fraction of foreground RoIs; these also train the mask head."""
    class_loss: Literal["cross_entropy", "focal"] = "cross_entropy"
    """`focal` multiplies the softmax cross-entropy by (1 - p) ** `focal_gamma`."""
    focal_gamma: Weight = 2.0
    """The focal loss's exponent: how strongly it down-weights easy RoIs."""
    focal_alpha: Fraction | None = None
    """The focal loss weights foreground by alpha, background by 1 - alpha; `null`: both by 1."""
    iou_aware: bool = False
    """IoU-aware scores: a foreground RoI's class target is its predicted box's IoU, not 1."""
    class_loss_weight: Weight = 1.0
    """The weight of the classification loss."""
    box_loss_beta: NonNegativeFloat = 0.0
    """Smooth L1's beta: the box loss is quadratic below this error. 0 gives plain L1."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The box regression loss: L1 on the deltas, or one minus the generalised IoU."""
    box_loss_weight: Weight = 1.0
    """The weight of the box loss."""
    class_agnostic: InheritedIfOn[bool] = False
    """Regress one box for all classes instead of one per class. A cascade always does."""


@section
class CascadeSettings:
    """`model.cascade`: the stages of Cascade R-CNN."""

    enabled: Auto[bool] = False
    """Cascade R-CNN: each of several box heads refines the one before. See `auto.cascade`."""
    ious: NonEmpty[PositiveFraction] = default_list(0.5, 0.6, 0.7)
    """Each stage's foreground IoU threshold, in place of `model.box_head.foreground_iou`."""
    loss_weights: NonEmpty[Weight] | None = None
    """The weight of each stage's classification and box losses; `null`: 1."""

    def __post_init__(self) -> None:
        if self.loss_weights and len(self.loss_weights) != len(self.ious):
            raise ValueError(f"loss_weights needs one value for each of {len(self.ious)} stages")


@section
class MaskHeadSettings:
    """`model.mask_head`: Mask R-CNN's mask head."""

    enabled: Auto[bool] = True
    """Mask R-CNN or Faster R-CNN. `auto`: Mask R-CNN if the training data has masks."""
    pool_size: Inherited[Assumed[PoolSize]] = 14
    """The RoIAlign output size; masks are twice as large."""
    convs: Layout[Layers] = 4
    """The number of 3x3 convolutions."""
    channels: Layout[Channels] = 256
    """The channels of each convolution."""
    norm: NormLayout[HeadNorm] = "none"
    """The normalisation after each convolution, as for `model.fpn.norm`."""
    paste: OutsideGraph[Literal["exact", "whole_pixels"]] = "exact"
    """Paste a mask into its exact box, or the box truncated to whole pixels and grown by one."""
    class_agnostic: InheritedIfOn[bool] = False
    """Predict one mask for all classes instead of one per class."""
    loss_weight: Weight = 1.0
    """The weight of the mask loss."""
    box_only_labels: Adjustable[Auto[list[Annotated[int, Field(ge=0, le=10**9)]]]] = default_list()
    """The classes, by label from 0, that get no mask. `auto`: those with none in training."""
    detail: InheritedIfOn[Auto[bool]] = False
    """Fine masks, with the input's resolution. `auto`: if the grid loses much of the masks."""
    scoring: InheritedIfOn[Auto[bool]] = False
    """Mask scoring: a score also reflects the mask's predicted IoU. `auto`: with `detail`."""
    samples: Annotated[int, Field(gt=0, le=1024)] = 16
    """Under `detail` or `scoring`, the RoIs per image that train the head."""
    points: Annotated[int, Field(ge=16, le=2**16)] = 2048
    """Under `detail` or `scoring`, the points at which a RoI is compared with its true outline."""

    @property
    def is_fine(self) -> bool:
        """Whether the head is a `FineMaskHead`."""
        return self.enabled and (self.detail or self.scoring)


@section
class DetectionSettings:
    """`model.detections`: the post-processing of the box head's output."""

    score_threshold: Fraction = 0.05
    """Detections must score above this. Raising it lowers AP; see `predict.score_threshold`."""
    nms_iou: Fraction = 0.5
    """The IoU threshold of NMS among the detections of one class."""
    class_agnostic_nms: bool = False
    """NMS across classes, so that an object is not also reported as its second-best class."""
    soft_nms: bool = False
    """Soft-NMS: a detection that NMS would drop stays, with its score times 1 - IoU."""
    min_size: NonNegativeFloat = 0.0
    """Both sides of a detection must be longer than this, in resized pixels."""
    limit: Auto[Annotated[int, Field(gt=0, le=10**8)]] = 100
    """Maximum detections per image; raising it raises the proposals too. `auto`: by the data."""


@section
class ModelSettings:
    """`model`: the architecture, its losses and its post-processing."""

    backbone: BackboneSettings = BackboneSettings()
    foundation: InheritedIfOn[FoundationSettings] = FoundationSettings()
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
    """SyncBN: every BatchNorm that is not frozen computes its statistics over all processes."""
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
        """The words before "R-CNN" in the model's name, such as "Cascade Mask"."""
        parts = {
            "Cascade": self.cascade.enabled,
            "Mask": self.mask_head.enabled,
            "Keypoint": self.keypoint_head.enabled,
        }
        return " ".join(name for name, is_enabled in parts.items() if is_enabled) or "Faster"
