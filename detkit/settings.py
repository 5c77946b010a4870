"""Every config key, with its type, its default and its meaning.

Checkpoints store `ModelSettings` and `PreprocessSettings`. So a key is never renamed or removed,
and a new key's default must be what detkit did before the key existed.
"""

import dataclasses
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

T = TypeVar("T")


class Derived:
    """Marks a key whose value is `auto` in a config until `config.auto` has worked it out."""


Auto = Annotated[T, Derived]
Filled = Annotated[list[T], Field(min_length=1)]
Pair = Annotated[list[T], Field(min_length=2, max_length=2)]
Triple = Annotated[list[T], Field(min_length=3, max_length=3)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
HeadNorm = Literal["none", "frozen", "batch"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its values and keeps its attributes' docstrings."""
    config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


def listed(*values: Any) -> Any:
    return dataclasses.field(default_factory=lambda: list(values))


@section
class BackboneSettings:
    name: str = "resnet50.a1_in1k"
    """A timm model; what follows the dot chooses its weights."""
    pretrained: bool | str = True
    """`true` downloads the ImageNet weights, `false` starts at random, a path reads that file."""
    norm: Auto[Literal["frozen", "batch"]] = "frozen"
    """Whether BatchNorm keeps its statistics or learns. `auto`: frozen if it has been trained."""
    frozen_stages: Auto[Annotated[int, Field(ge=0, le=5)]] = 2
    """1 freezes the stem, 2 the first stage too, and so on. `auto`: 2 if trained, else 0."""
    norm_eps: NonNegativeFloat | None = None
    """What BatchNorm adds to the variance; `null` keeps the backbone's own."""
    stride_in_1x1: bool = False
    """A ResNet's bottlenecks stride in their first 1x1 convolution, and not in the 3x3."""


@section
class FpnSettings:
    channels: PositiveInt = 256
    """The width of every pyramid level, and so of the RPN."""
    norm: HeadNorm = "none"
    """BatchNorm after each convolution: none, with fixed statistics, or learning."""


@section
class AnchorSettings:
    sizes: Auto[Filled[Filled[PositiveFloat]]] = listed([32], [64], [128], [256], [512])
    """Square roots of the anchors' areas in resized pixels: one list for each pyramid level."""
    aspect_ratios: Auto[Filled[PositiveFloat] | Filled[Filled[PositiveFloat]]] = listed(0.5, 1, 2)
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
    convs: Annotated[int, Field(ge=1, le=4)] = 1
    """The 3x3 convolutions that all levels share."""
    positive_iou: Share = 0.7
    """An anchor is an object from this IoU up."""
    negative_iou: Share = 0.3
    """An anchor is background below this IoU."""
    samples: PositiveInt = 256
    """Anchors per image in the loss."""
    positive_fraction: Share = 0.5
    """At most this share of them are objects."""
    box_loss_beta: NonNegativeFloat = 0.0
    """The box loss is quadratic below this error (smooth L1); 0 gives plain L1."""
    min_size: NonNegativeFloat = 0.0
    """Both sides of a proposal must be longer than this, in resized pixels."""
    nms_iou: Fraction = 0.7
    """Proposals of one level that overlap more than this suppress each other."""
    train_candidates: PositiveInt = 2000
    """Anchors per level that reach NMS in training; never fewer than `train_proposals`."""
    train_proposals: Auto[PositiveInt] = 1000
    """Proposals per image in training. `auto`: as `test_proposals`."""
    test_candidates: PositiveInt = 1000
    """Anchors per level that reach NMS in prediction; never fewer than `test_proposals`."""
    test_proposals: Auto[PositiveInt] = 1000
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
    pool_size: PositiveInt = 7
    """The side of the pooled features."""
    convs: NonNegativeInt = 0
    """3x3 convolutions before the fully connected layers."""
    channels: PositiveInt = 256
    """Their width."""
    norm: HeadNorm = "none"
    """BatchNorm after each of them: none, with fixed statistics, or learning."""
    fc_layers: PositiveInt = 2
    """Fully connected layers."""
    fc_width: PositiveInt = 1024
    """Their width."""
    foreground_iou: Share = 0.5
    """A proposal is an object from this IoU up, and background below it."""
    samples: PositiveInt = 512
    """RoIs per image in the loss."""
    positive_fraction: Share = 0.25
    """At most this share of them are objects; these also train the mask head."""
    box_loss_beta: NonNegativeFloat = 0.0
    """The box loss is quadratic below this error (smooth L1); 0 gives plain L1."""


@section
class MaskHeadSettings:
    enabled: Auto[bool] = True
    """Mask R-CNN or Faster R-CNN. `auto`: Mask R-CNN if the training data has masks."""
    pool_size: PositiveInt = 14
    """The side of the pooled features; masks have twice this side."""
    convs: NonNegativeInt = 4
    """3x3 convolutions."""
    channels: PositiveInt = 256
    """Their width."""
    norm: HeadNorm = "none"
    """BatchNorm after each of them: none, with fixed statistics, or learning."""
    paste: Literal["exact", "whole_pixels"] = "exact"
    """A mask spans its box exactly, or the box cut to whole pixels and grown by one."""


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
    anchors: AnchorSettings = AnchorSettings()
    rpn: RpnSettings = RpnSettings()
    roi_align: RoiAlignSettings = RoiAlignSettings()
    box_head: BoxHeadSettings = BoxHeadSettings()
    mask_head: MaskHeadSettings = MaskHeadSettings()
    detections: DetectionSettings = DetectionSettings()


@section
class PreprocessSettings:
    short_side: Auto[PositiveInt | None] = 800
    """Images are resized to this shorter side; `null` keeps their size."""
    max_long_side: Auto[PositiveInt | None] = 1333
    """Resizing stops where the longer side reaches this. Unused if `short_side` is `null`."""
    resize: Literal["antialiased", "plain"] = "antialiased"
    """Pillow's bilinear filter; or, in prediction only, bilinear sampling with sides floored."""
    white_level: PositiveFloat | None = None
    """The value that is white in 16-bit and float images; `null` takes each image's bit depth."""
    pixel_mean: Auto[Triple[float]] = listed(0.485, 0.456, 0.406)
    """Subtracted from red, green and blue, on a scale of 0 to 1. `auto`: the backbone's own."""
    pixel_std: Auto[Triple[PositiveFloat]] = listed(0.229, 0.224, 0.225)
    """The divisors that follow. `auto`: the backbone's own."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order in which the backbone gets the colours. Your images are RGB either way."""


@section
class SplitSettings:
    annotations: str | None = None
    """The split's COCO file, if `data.root` does not lead to it."""
    images: str | None = None
    """The folder that its file names start from, if that is not found."""


@section
class DataSettings:
    root: str | None = None
    """The folder that your labelling tool saved, or one COCO file."""
    train: SplitSettings = SplitSettings()
    val: SplitSettings = SplitSettings()
    test: SplitSettings = SplitSettings()
    split: Literal["train", "val", "test"] = "val"
    """The split that `eval` scores."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the images that is held out if there is no validation split."""
    generate_shapes: bool = False
    """If no data is given, draw a set of shapes into `output_dir/shapes` and train on that."""
    keep_empty: bool = True
    """Train on images without objects too."""
    crowds: Literal["ignore", "drop"] = "ignore"
    """`ignore` samples no background inside crowd regions; `drop` treats them as background."""
    crop_size: Annotated[int, Field(ge=32)] | None = None
    """Train on square crops of this side: at full resolution, unless you set a `short_side`."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Loader processes. `auto`: up to 8 for a GPU, and one for every 8 cores on a CPU."""
    cache_megabytes: NonNegativeInt = 1024
    """A set whose decoded images fit into this much memory is decoded once only."""


@section
class AugmentSettings:
    scales: Filled[PositiveFloat] = listed(1.0)
    """Each batch multiplies `preprocess.short_side` by one of these."""
    zoom: Pair[PositiveFloat] = listed(1.0, 1.0)
    """Scale jitter: each image is zoomed by a factor in this range, then cropped to its old size."""
    horizontal_flip: Fraction = 0.5
    """The chance that an image is mirrored."""
    vertical_flip: Fraction = 0.0
    """The chance that it is mirrored top to bottom."""
    quarter_turn: Fraction = 0.0
    """The chance that a batch is turned by a quarter, either way."""
    color: Fraction = 0.0
    """Brightness, contrast and saturation change by up to this share."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The hue turns by up to this share of the colour wheel."""
    extra: list[dict[str, Any]] = listed()
    """Your own transforms, each a `_target_` with its arguments."""


@section
class AutoSettings:
    short_sides: Pair[PositiveInt] = listed(640, 1024)
    """The range from which `preprocess.short_side` is chosen."""
    object_side: PositiveFloat = 32
    """The short side is the smallest at which three objects in four are this large."""
    proposals: PositiveInt = 1000
    """The fewest proposals per image."""
    epochs: PositiveFloat = 24
    """`train.epochs`, unless that gives a number of steps outside `auto.steps`."""
    steps: Pair[PositiveInt] = listed(1000, 90000)
    """The shortest and the longest run."""


@section
class OptimSettings:
    name: Literal["sgd", "adamw"] = "sgd"
    """The optimiser."""
    lr: PositiveFloat = 0.02
    """The peak learning rate. A preset's rate follows `train.batch_size`; yours is kept."""
    lr_batch_size: PositiveInt | None = None
    """The batch that `lr` is meant for: it scales in proportion, or by the root with AdamW."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: NonNegativeFloat = 1e-4
    """Never applied to normalisation layers."""
    clip_norm: PositiveFloat | None = None
    """The gradient is scaled down to this norm."""
    schedule: Literal["step", "cosine"] = "step"
    """How the rate falls over the run."""
    drops: list[Share] = listed(6 / 9, 8 / 9)
    """The fractions of the run at which `step` divides the rate by ten."""
    warmup_steps: NonNegativeInt = 1000
    """The rate rises from a thousandth over these steps, or the first tenth of a short run."""


@section
class TrainSettings:
    batch_size: PositiveInt = 16
    """Images per optimiser step, over all processes."""
    accumulate: PositiveInt = 1
    """Each process takes its share of a batch in this many parts, which needs less memory."""
    epochs: Auto[PositiveFloat | None] = None
    """Passes over the data. The run ends at the first of its three limits."""
    max_steps: PositiveInt | None = None
    """Optimiser steps."""
    max_minutes: PositiveFloat | None = None
    """The whole time budget, loading and validation included. The schedule fits itself to it."""
    validations: PositiveInt = 5
    """Evenly spaced validations, the last at the end. A time budget may leave some out."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a better AP."""
    validation_loss_images: NonNegativeInt = 200
    """How many validation images the validation loss is taken on."""
    ema: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Above 0, the decay of a moving average of the weights, which is validated and kept."""
    checkpoint_every_steps: PositiveInt = 1000
    """How often `last.pt` is written, besides at each validation."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: bf16 on a GPU that has it, fp16 on an older one, and fp32 elsewhere."""
    compile: bool = False
    """Run the losses through `torch.compile`. Each new image size compiles again."""
    hooks: list[dict[str, Any]] = listed()
    """Your own `detkit.Hook`s, each a `_target_` with its arguments."""


@section
class PredictSettings:
    score_threshold: Fraction = 0.5
    """Only detections that score above this are drawn and written."""
    pictures: bool = True
    """Draw the detections on a copy of each image."""
    tile_size: Annotated[int, Field(ge=32)] | None = None
    """Predict on overlapping tiles of this side, in `eval` too. By default `data.crop_size`."""
    tile_overlap: Annotated[float, Field(ge=0.05, le=0.75)] = 0.25
    """The share of a tile that its neighbour covers too."""


@section
class ExportSettings:
    input_size: Pair[Annotated[int, Field(ge=1, le=2**15)]] | None = None
    """The one [height, width] that the file takes, for runtimes that need it; `null`: any."""


@section
class Settings:
    checkpoint: str | None = None
    """The trained model: a file of detkit, torchvision or detectron2, or published weights."""
    class_names: Filled[str] | None = None
    """The classes of another framework's file, in its order and without the background."""
    input: str | None = None
    """An image, a folder that is searched for images, or a pattern such as `photos/*.jpg`."""
    predictions: str | None = None
    """A COCO results file from any framework, to be scored in place of a checkpoint."""
    output_dir: str | None = None
    """Where results go. By default a new folder in `runs/`, or one beside the checkpoint."""
    weights: str | None = None
    """Start a new run from these weights: anything that `checkpoint` takes."""
    resume: bool = False
    """Continue the run in `output_dir`."""
    overwrite: bool = False
    """Replace the run in `output_dir`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the first weights, the order of the data, augmentation and sampling."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` and so on. `auto`: CUDA if there is a GPU."""
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    augment: AugmentSettings = AugmentSettings()
    auto: AutoSettings = AutoSettings()
    preprocess: PreprocessSettings = PreprocessSettings()
    model: ModelSettings = ModelSettings()
    predict: PredictSettings = PredictSettings()
    format: Literal["onnx", "pt2", "aoti"] = "onnx"
    """What `export` writes: ONNX, a torch.export program, or an AOTInductor package."""
    export: ExportSettings = ExportSettings()
    suite: Literal["ops"] = "ops"
    """What to benchmark."""
