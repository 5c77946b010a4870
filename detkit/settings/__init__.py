"""Every config key, with its type, its default and its meaning.

Checkpoints store `ModelSettings` and `PreprocessSettings`. So a key is never renamed or removed,
and a new key's default must be what detkit did before the key existed.
"""

from typing import Annotated, Literal

from pydantic import Field

from detkit.settings.fields import Filled, HeadNorm, section
from detkit.settings.keypoints import KeypointHeadSettings
from detkit.settings.model import (
    AnchorSettings,
    BackboneSettings,
    BoxHeadSettings,
    CascadeSettings,
    DetectionSettings,
    FpnSettings,
    MaskHeadSettings,
    ModelSettings,
    PreprocessSettings,
    RoiAlignSettings,
    RpnSettings,
)
from detkit.settings.run import (
    AugmentSettings,
    AutoSettings,
    DataSettings,
    ExportSettings,
    OptimSettings,
    PredictSettings,
    SplitSettings,
    TrainSettings,
)

__all__ = [
    "AnchorSettings",
    "AugmentSettings",
    "AutoSettings",
    "BackboneSettings",
    "BoxHeadSettings",
    "CascadeSettings",
    "DataSettings",
    "DetectionSettings",
    "ExportSettings",
    "FpnSettings",
    "HeadNorm",
    "KeypointHeadSettings",
    "MaskHeadSettings",
    "ModelSettings",
    "OptimSettings",
    "PredictSettings",
    "PreprocessSettings",
    "RoiAlignSettings",
    "RpnSettings",
    "Settings",
    "SplitSettings",
    "TrainSettings",
]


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
    suite: Literal[
        "ops", "train", "throughput", "infer", "data", "annotations", "eval", "finetune"
    ] = "ops"
    """What to benchmark."""
