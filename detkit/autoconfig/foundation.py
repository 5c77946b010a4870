"""The rules for `model.foundation`: whether a model gets one, and at which stride."""

from detkit.config.compose import Config
from detkit.config.schema import Settings

# At a finer stride, DINOv2-S would more than double the time of `finetune_lite`'s prediction.
_MIN_STRIDE, _MAX_STRIDE = 25, 64
_MAX_TOKENS = 32  # along the shorter side, as attention's time grows with their fourth power


def wants_foundation(config: Config, settings: Settings) -> bool:
    """Return whether `model.foundation.enabled=auto` means true, if the images' bands allow it.

    It is for the preset's own pretrained backbone: who names another has chosen their features.
    """
    backbone, usual = settings.model.backbone, config.preset.get("model.backbone.name", "")
    is_usual = backbone.name.partition(".")[0] == usual.partition(".")[0] and not backbone.custom
    is_asked = settings.auto.prefer == "accuracy" or "model.foundation.enabled" in config.user
    return is_asked and is_usual and backbone.pretrained is not False and settings.model.fpn.enabled


def choose_stride(settings: Settings) -> int:
    """Return the finest `model.foundation.stride` that about doubles the time of a prediction."""
    sides = settings.preprocess.short_side, settings.data.crop_size
    side = min(filter(None, sides), default=0)
    return min(max(_MIN_STRIDE, round(side / _MAX_TOKENS)), _MAX_STRIDE)
