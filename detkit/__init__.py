"""Train, evaluate and ship Mask R-CNN and Faster R-CNN on your own COCO data."""

import importlib
from typing import TYPE_CHECKING, Any

from detkit.errors import InputError

if TYPE_CHECKING:
    from detkit.api import build_model, evaluate, train
    from detkit.inference.predictor import Predictor
    from detkit.inference.results import Prediction
    from detkit.structures import Images, Targets
    from detkit.training.hooks import Hook
    from detkit.training.run_folder import Run

__all__ = [
    "Hook",
    "Images",
    "InputError",
    "Prediction",
    "Predictor",
    "Run",
    "Targets",
    "build_model",
    "evaluate",
    "train",
]
__version__ = "0.1.0"

# Imported on first use, so that `--help` needs no torch and `Predictor` needs no Hydra.
_HOMES = {
    "build_model": "detkit.api",
    "evaluate": "detkit.api",
    "train": "detkit.api",
    "Hook": "detkit.training.hooks",
    "Run": "detkit.training.run_folder",
    "Images": "detkit.structures",
    "Targets": "detkit.structures",
    "Prediction": "detkit.inference.predictor",
    "Predictor": "detkit.inference.predictor",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("detkit.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'detkit' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "ops"]
