"""The keys of a run: its data, augmentation, optimiser and length."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from detkit.config.schema.fields import (
    Fraction,
    NonEmpty,
    Pair,
    PositiveFraction,
    default_list,
    section,
)
from detkit.config.schema.traits import Auto, Code, DataPath, FixedOnResume, InCheckpoint, RunLength


@section
class SplitSettings:
    annotations: str | None = None
    """The split's COCO file, if `data.root` does not lead to it."""
    images: str | None = None
    """The folder that its file names start from, if that is not found."""


@section
class DataSettings:
    root: DataPath[str | None] = None
    """The folder that your labelling tool saved, or one COCO file."""
    train: DataPath[SplitSettings] = SplitSettings()
    val: DataPath[SplitSettings] = SplitSettings()
    test: DataPath[SplitSettings] = SplitSettings()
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
    repeat_threshold: Fraction = 0.0
    """Images are drawn more often if they hold a class that is in less than this share of them."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Loader processes. `auto`: a core each, up to 16, for a GPU; one for 8 cores on a CPU."""
    cache_megabytes: NonNegativeInt = 1024
    """A set whose decoded images fit into this much memory is decoded once only."""


@section
class AugmentSettings:
    scales: NonEmpty[PositiveFloat] = default_list(1.0)
    """Each batch multiplies `preprocess.short_side` by one of these."""
    zoom: Pair[PositiveFloat] = default_list(1.0, 1.0)
    """Scale jitter: an image is zoomed by a factor in this range, then cropped to its old size."""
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
    copy_paste: Fraction = 0.0
    """The chance that some of another image's objects are pasted in. It needs masks."""
    extra: Code[list[dict[str, Any]]] = default_list()
    """Your own transforms, each a `_target_` with its arguments."""


@section
class AutoSettings:
    short_sides: Pair[PositiveInt] = default_list(640, 1024)
    """The range from which `preprocess.short_side` is chosen."""
    object_side: PositiveFloat = 32
    """The short side is the smallest at which three objects in four are this large."""
    proposals: PositiveInt = 1000
    """The fewest proposals per image."""
    cascade: bool = False
    """Whether a model with a pyramid is a cascade, unless it starts from a detector's weights."""
    epochs: PositiveFloat = 24
    """`train.epochs`, unless that gives a number of steps outside `auto.steps`."""
    steps: Pair[PositiveInt] = default_list(1000, 90000)
    """The shortest and the longest run."""


@section
class OptimSettings:
    name: FixedOnResume[Literal["sgd", "adamw"]] = "sgd"
    """The optimiser."""
    lr: PositiveFloat = 0.02
    """The peak learning rate. A preset's rate follows `train.batch_size`; yours is kept."""
    lr_batch_size: PositiveInt | None = None
    """The batch that `lr` is meant for: it scales in proportion, or by the root with AdamW."""
    backbone_lr_scale: FixedOnResume[Auto[PositiveFloat]] = 1.0
    """Multiplies the backbone's rate. `auto`: to at most 1e-4 for a trained ViT under AdamW."""
    layer_decay: FixedOnResume[Auto[PositiveFraction]] = 1.0
    """Multiplies it again for each block or stage from the top. `auto`: only in a trained ViT."""
    momentum: FixedOnResume[Annotated[float, Field(ge=0, lt=1)]] = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: NonNegativeFloat = 1e-4
    """Never applied to normalisation layers, or to a transformer's positions and tokens."""
    clip_norm: PositiveFloat | None = None
    """The gradient is scaled down to this norm."""
    schedule: Literal["step", "cosine"] = "step"
    """How the rate falls over the run."""
    drops: list[PositiveFraction] = default_list(6 / 9, 8 / 9)
    """The fractions of the run at which `step` divides the rate by ten."""
    warmup_steps: NonNegativeInt = 1000
    """The rate rises from a thousandth over these steps, or the first tenth of a short run."""


@section
class TrainSettings:
    batch_size: FixedOnResume[PositiveInt] = 16
    """Images per optimiser step, over all processes."""
    accumulate: PositiveInt = 1
    """Each process takes its share of a batch in this many parts, which needs less memory."""
    epochs: RunLength[Auto[PositiveFloat | None]] = None
    """Passes over the data. The run ends at the first of its three limits."""
    max_steps: RunLength[PositiveInt | None] = None
    """Optimiser steps."""
    max_minutes: RunLength[PositiveFloat | None] = None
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
    """Run the step through `torch.compile`, for at most 6 shapes, and on a GPU as CUDA graphs."""
    foreground_rows: Literal["auto", "all"] = "auto"
    """The row budget of the mask and keypoint heads on a GPU. `auto` follows recent batches."""
    profile: bool = False
    """Print where the first steps' time goes, and write `trace.json`."""
    hooks: Code[list[dict[str, Any]]] = default_list()
    """Your own `detkit.Hook`s, each a `_target_` with its arguments."""


@section
class PredictSettings:
    score_threshold: Fraction = 0.5
    """Only detections that score above this are drawn and written."""
    pictures: bool = True
    """Draw the detections on a copy of each image."""
    tile_size: InCheckpoint[Annotated[int, Field(ge=32)] | None] = None
    """Predict on overlapping tiles of this side, in `eval` too. By default `data.crop_size`."""
    tile_overlap: InCheckpoint[Annotated[float, Field(ge=0.05, le=0.75)]] = 0.25
    """The share of a tile that its neighbour covers too."""


@section
class ExportSettings:
    input_size: Pair[Annotated[int, Field(ge=1, le=2**15)]] | None = None
    """The one [height, width] that the file takes, for runtimes that need it; `null`: any."""
