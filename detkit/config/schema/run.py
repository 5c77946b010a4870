"""The keys of a run: its augmentation, optimiser and length; also prediction and export."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from detkit.config.schema.fields import (
    BatchSize,
    Count,
    Epochs,
    Factor,
    Fraction,
    NonEmpty,
    Pair,
    PositiveFraction,
    ProposalCount,
    Side,
    Weight,
    default_list,
    section,
)
from detkit.config.schema.traits import (
    Auto,
    Code,
    FixedOnResume,
    InCheckpoint,
    OutsideGraph,
    RunLength,
)

OutputFormat = Literal["coco", "csv", "coco_polygons", "yolo", "labelme", "label_images", "geojson"]


@section
class AugmentSettings:
    """`augment`: training augmentation."""

    scales: NonEmpty[Factor] = default_list(1.0)
    """Multi-scale training: each batch multiplies `preprocess.short_side` by one of these."""
    zoom: Pair[Annotated[float, Field(gt=0, le=1e12)]] = default_list(1.0, 1.0)
    """Scale jitter: an image is zoomed by a factor in this range, then cropped to its old size."""
    horizontal_flip: Fraction = 0.5
    """The probability of a horizontal flip."""
    vertical_flip: Fraction = 0.0
    """The probability of a vertical flip."""
    flip_classes: InCheckpoint[OutsideGraph[Auto[list[Pair[str]]]]] = default_list()
    """Classes that swap in a flip. `auto`: names that differ in left and right, or L and R."""
    quarter_turn: Fraction = 0.0
    """The probability that a batch's images are rotated by 90 degrees, either way."""
    color: Fraction = 0.0
    """Colour jitter: brightness, contrast and saturation change by up to this fraction."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Hue jitter: the hue shifts by up to this fraction of the colour wheel."""
    copy_paste: Fraction = 0.0
    """The probability that some of another image's objects are pasted in. It needs masks."""
    extra: Code[list[dict[str, Any]]] = default_list()
    """Your own transforms, each a `_target_` with its arguments."""


@section
class AutoSettings:
    """`auto`: the targets and bounds of the rules that resolve `auto` values."""

    prefer: Literal["speed", "accuracy"] = "speed"
    """`accuracy` adds a foundation model and fine masks where they pay; prediction is slower."""
    short_sides: Pair[Side] = default_list(640, 1024)
    """The range from which `preprocess.short_side` is chosen."""
    object_side: PositiveFloat = 32
    """The target object size: the short side is the smallest at which 75% of objects reach it."""
    proposals: ProposalCount = 1000
    """The minimum number of proposals per image."""
    cascade: bool = False
    """Make a model with an FPN a Cascade R-CNN, unless it starts from a detector's weights."""
    epochs: Epochs = 24
    """`train.epochs`, unless that gives a number of steps outside `auto.steps`."""
    steps: Pair[Count] = default_list(1000, 90000)
    """The minimum and maximum number of steps."""


@section
class OptimSettings:
    """`optim`: the optimiser and the learning-rate schedule."""

    name: FixedOnResume[Literal["sgd", "adamw", "muon"]] = "sgd"
    """The optimiser. `muon` trains the hidden layers' weights, and leaves the rest to AdamW."""
    lr: PositiveFloat = 0.02
    """The peak learning rate. A preset's is scaled to `train.batch_size`; yours is kept."""
    lr_batch_size: Count | None = None
    """The batch size that `lr` is for. `lr` scales linearly with SGD, else by the square root."""
    backbone_lr_scale: FixedOnResume[Auto[Factor]] = 1.0
    """The backbone's lr multiplier. `auto`: a pretrained ViT gets 1e-4, except under SGD."""
    layer_decay: FixedOnResume[Auto[PositiveFraction]] = 1.0
    """Layer-wise lr decay, per block or stage from the top. `auto`: only in a pretrained ViT."""
    momentum: FixedOnResume[Annotated[float, Field(ge=0, lt=1)]] = 0.9
    """The momentum of SGD and Muon, and AdamW's first beta."""
    weight_decay: Weight = 1e-4
    """Weight decay. It skips norm layers, and a transformer's position embeddings and tokens."""
    clip_norm: PositiveFloat | None = None
    """Clip the gradient to this norm."""
    schedule: Literal["step", "cosine"] = "step"
    """The learning-rate schedule."""
    drops: list[PositiveFraction] = default_list(6 / 9, 8 / 9)
    """The fractions of the run at which the `step` schedule divides the learning rate by ten."""
    warmup_steps: NonNegativeInt = 1000
    """Steps of linear warm-up from `lr` / 1000; at most the first tenth of the run."""


@section
class TrainSettings:
    """`train`: the batch size, the run's length, validation and checkpointing."""

    batch_size: FixedOnResume[BatchSize] = 16
    """Images per optimiser step, over all processes."""
    accumulate: BatchSize = 1
    """Gradient accumulation: micro-batches per step in each process. More need less memory."""
    epochs: RunLength[Auto[Epochs | None]] = None
    """Passes over the data. The run ends at the first of its three limits."""
    max_steps: RunLength[PositiveInt | None] = None
    """The maximum number of optimiser steps."""
    max_minutes: RunLength[PositiveFloat | None] = None
    """The whole time budget, loading and validation included. The schedule adapts to it."""
    validations: Count = 5
    """Evenly spaced validations, the last at the end. A time budget may skip some."""
    patience: PositiveInt | None = None
    """Early stopping: stop after this many validations in a row without a better AP."""
    validation_loss_images: NonNegativeInt = 200
    """The number of images that the validation loss is computed on."""
    ema: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The decay of the weights' exponential moving average, validated and kept; 0 is off."""
    checkpoint_every_steps: PositiveInt = 1000
    """How often `last.pt` is written, besides at each validation."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: bf16 on a GPU that supports it, fp16 on an older one, and fp32 elsewhere."""
    compile: bool = False
    """Run the step through `torch.compile`, for at most 6 shapes, and on a GPU as CUDA graphs."""
    foreground_rows: Literal["auto", "all"] = "auto"
    """The row budget of the mask and keypoint heads on a GPU. `auto` follows recent batches."""
    cache_foundation: bool = True
    """On a CPU, run the foundation model once for each image, and augment its features."""
    profile: bool = False
    """Print where the first steps' time goes, and write `trace.json`."""
    hooks: Code[list[dict[str, Any]]] = default_list()
    """Your own `detkit.Hook`s, each a `_target_` with its arguments."""


@section
class PredictSettings:
    """`predict`: what prediction keeps and writes, and tiling."""

    score_threshold: Fraction = 0.5
    """Only detections that score above this are drawn and written."""
    empty_masks: Literal["drop", "keep"] = "drop"
    """Whether a detection whose mask has no pixel is returned. `eval` always scores it."""
    formats: list[OutputFormat] = default_list("coco", "csv")
    """The files that `predict` writes."""
    pictures: bool = True
    """Draw the detections on a copy of each image and video."""
    copy_images: bool = True
    """Put the images beside their `coco_polygons`, `yolo` and `labelme` labels."""
    polygon_tolerance: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """How many pixels those formats' polygons may stray from their masks; 0 keeps them exact."""
    pixel_size: Annotated[float, Field(ge=1e-15, le=1e15)] | None = None
    """A pixel's side in `predict.pixel_unit`, for the measurements. By default the file's own."""
    pixel_unit: Annotated[str, Field(min_length=1, max_length=32)] = "unit"
    """The name of the unit of `predict.pixel_size`, such as `um`."""
    track: bool = False
    """Give each object an id that lasts through a video, a stack, or a folder of frames."""
    track_patience: Annotated[int, Field(ge=0, le=10**6)] = 30
    """For how many frames an object may be missing and still keep its id."""
    batch_size: BatchSize | Literal["auto"] = "auto"
    """The most images, frames or tiles in one pass. `auto`: 1 on a CPU, and up to 16 on a GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: half precision on a GPU, except in `eval`, and fp32 elsewhere."""
    tile_size: InCheckpoint[Annotated[int, Field(ge=32, le=2**63 - 1)] | None] = None
    """Predict on overlapping tiles of this size, in `eval` too. By default `data.crop_size`."""
    tile_overlap: InCheckpoint[Annotated[float, Field(ge=0.05, le=0.75)]] = 0.25
    """The fraction of a tile that overlaps its neighbour."""
    tta: bool = False
    """Test-time augmentation: fuse the detections of flipped and enlarged views, in `eval` too."""
    tta_flips: InCheckpoint[list[Literal["horizontal", "vertical"]] | None] = None
    """The flips of `tta`: those of training. `null`: horizontal, unless a class has a side."""
    tta_scales: NonEmpty[Annotated[float, Field(ge=0.1, le=4)]] = default_list(1.0, 1.25)
    """The sizes of `tta`, relative to the model's. Each is run plain and with each flip."""


@section
class ExportSettings:
    """`export`: options of the exported file."""

    input_size: Pair[Annotated[int, Field(ge=1, le=2**15)]] | None = None
    """A fixed input [height, width], for runtimes that need one; `null` keeps it dynamic."""
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    """That of an ONNX file's layers: `int8` for a CPU, calibrated on `input`; `fp16` for a GPU."""
