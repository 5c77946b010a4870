"""The config schema: every key, with its type, default and description.

Checkpoints store `ModelSettings` and `PreprocessSettings`. So a key is never renamed or removed,
and a new key's default must be what detkit did before the key existed.
"""

from detkit.config.schema.attributes import AttributeTable
from detkit.config.schema.data import ConvertSettings, DataSettings, SplitSettings, absolute_path
from detkit.config.schema.dotted import (
    AUTO,
    Key,
    check_key,
    flatten,
    has_trait,
    is_auto,
    is_under,
    keys,
    keys_with,
    nest,
    select,
    show,
    to_settings,
    update,
    with_trait,
    without_auto,
)
from detkit.config.schema.fields import HeadNorm
from detkit.config.schema.foundation import FoundationSettings
from detkit.config.schema.keypoints import KeypointHeadSettings
from detkit.config.schema.model import (
    AnchorSettings,
    BackboneSettings,
    BoxHeadSettings,
    CascadeSettings,
    DetectionSettings,
    FpnSettings,
    MaskHeadSettings,
    ModelSettings,
    RoiAlignSettings,
    RpnSettings,
)
from detkit.config.schema.preprocess import PreprocessSettings
from detkit.config.schema.run import (
    AugmentSettings,
    AutoSettings,
    ExportSettings,
    OptimSettings,
    PredictSettings,
    TrainSettings,
)
from detkit.config.schema.settings import Settings
from detkit.config.schema.traits import Trait

__all__ = [
    "AUTO",
    "AnchorSettings",
    "AttributeTable",
    "AugmentSettings",
    "AutoSettings",
    "BackboneSettings",
    "BoxHeadSettings",
    "CascadeSettings",
    "ConvertSettings",
    "DataSettings",
    "DetectionSettings",
    "ExportSettings",
    "FoundationSettings",
    "FpnSettings",
    "HeadNorm",
    "Key",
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
    "Trait",
    "absolute_path",
    "check_key",
    "flatten",
    "has_trait",
    "is_auto",
    "is_under",
    "keys",
    "keys_with",
    "nest",
    "select",
    "show",
    "to_settings",
    "update",
    "with_trait",
    "without_auto",
]
