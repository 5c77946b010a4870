"""`Settings`: the top-level keys, and the sections that hold the others."""

from typing import Annotated, Literal

from pydantic import Field

from detkit.config.schema.data import ConvertSettings, DataSettings
from detkit.config.schema.fields import NonEmpty, default_list, section
from detkit.config.schema.labelling import AddMasksSettings, AuditSettings
from detkit.config.schema.model import ModelSettings
from detkit.config.schema.preprocess import PreprocessSettings
from detkit.config.schema.run import (
    AugmentSettings,
    AutoSettings,
    ExportSettings,
    OptimSettings,
    PredictSettings,
    TrainSettings,
)
from detkit.config.schema.traits import (
    Assumed,
    FixedOnResume,
    InCheckpoint,
    Invocation,
    OutsideGraph,
)


@section
class Settings:
    """A complete, validated config."""

    checkpoint: Invocation[str | None] = None
    """The trained model: a file of detkit, torchvision or detectron2, or published weights."""
    class_names: NonEmpty[str] | None = None
    """The classes of another framework's file, in its order and without the background."""
    input: Invocation[str | None] = None
    """An image or a video, a folder that is searched for them, or a glob such as `photos/*.jpg`."""
    predictions: Invocation[str | None] = None
    """A COCO results file from any framework, to evaluate instead of a checkpoint."""
    output_dir: Invocation[str | None] = None
    """The output folder. By default a new one in `runs/`, or one beside the checkpoint."""
    weights: str | None = None
    """Start a new run from these weights: anything that `checkpoint` takes."""
    resume: Invocation[bool] = False
    """Continue the run, or the `predict` or `add_masks` job, in `output_dir`."""
    overwrite: Invocation[bool] = False
    """Replace the run in `output_dir`."""
    seed: FixedOnResume[Annotated[int, Field(ge=0, lt=2**63)]] = 0
    """The random seed of weight initialisation, data order, augmentation and sampling."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` and so on. `auto`: CUDA if there is a GPU."""
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    augment: AugmentSettings = AugmentSettings()
    auto: AutoSettings = AutoSettings()
    preprocess: InCheckpoint[FixedOnResume[Assumed[PreprocessSettings]]] = PreprocessSettings()
    model: InCheckpoint[FixedOnResume[ModelSettings]] = ModelSettings()
    predict: OutsideGraph[PredictSettings] = PredictSettings()
    format: Literal["onnx", "pt2", "aoti"] = "onnx"
    """What `export` writes: ONNX, a torch.export program, or an AOTInductor package."""
    export: ExportSettings = ExportSettings()
    convert: Invocation[ConvertSettings] = ConvertSettings()
    audit: Invocation[AuditSettings] = AuditSettings()
    add_masks: Invocation[AddMasksSettings] = AddMasksSettings()
    suite: Invocation[
        Literal[
            "ops",
            "train",
            "throughput",
            "infer",
            "predict",
            "data",
            "annotations",
            "eval",
            "scaling",
            "finetune",
            "audit",
        ]
    ] = "ops"
    """What to benchmark."""
    sets: Invocation[list[str]] = default_list()
    """The data roots of `suite=finetune` and `suite=audit`, each of which gets its own runs."""
    compile_baseline: Invocation[bool] = False
    """Whether `suite=train` and `suite=infer` also time torchvision under `torch.compile`."""
