"""Train, evaluate and ship Mask R-CNN and Faster R-CNN on your own labels and images."""

import importlib
from typing import TYPE_CHECKING, Any

from detkit.errors import InputError

if TYPE_CHECKING:
    from detkit.api import add_masks, audit, build_model, convert, evaluate, load_data, train
    from detkit.inference.predictor import Predictor
    from detkit.inference.results import Prediction
    from detkit.models.rcnn import RCNN
    from detkit.models.roi_heads.rois import RoIs, RoITargets
    from detkit.structures import Detections, FeatureSpec, Images, Targets
    from detkit.training.hooks import Hook
    from detkit.training.own_loop import Data, make_batch, save
    from detkit.training.run_folder import Run

__all__ = [
    "RCNN",
    "Data",
    "Detections",
    "FeatureSpec",
    "Hook",
    "Images",
    "InputError",
    "Prediction",
    "Predictor",
    "RoITargets",
    "RoIs",
    "Run",
    "Targets",
    "add_masks",
    "audit",
    "build_model",
    "convert",
    "evaluate",
    "load_data",
    "make_batch",
    "save",
    "train",
]
__version__ = "0.1.0"

# Imported on first use, so that `--help` needs no torch and `Predictor` needs no Hydra.
_HOMES = {
    "add_masks": "detkit.api",
    "audit": "detkit.api",
    "build_model": "detkit.api",
    "convert": "detkit.api",
    "evaluate": "detkit.api",
    "load_data": "detkit.api",
    "train": "detkit.api",
    "Predictor": "detkit.inference.predictor",
    "Prediction": "detkit.inference.results",
    "RCNN": "detkit.models.rcnn",
    "RoIs": "detkit.models.roi_heads.rois",
    "RoITargets": "detkit.models.roi_heads.rois",
    "Detections": "detkit.structures",
    "FeatureSpec": "detkit.structures",
    "Images": "detkit.structures",
    "Targets": "detkit.structures",
    "Hook": "detkit.training.hooks",
    "Data": "detkit.training.own_loop",
    "make_batch": "detkit.training.own_loop",
    "save": "detkit.training.own_loop",
    "Run": "detkit.training.run_folder",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("detkit.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'detkit' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "ops"]
