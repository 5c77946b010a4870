"""Creates timm's models by name, set up to return feature maps for images of any size."""

from typing import Any

import timm
from torch import nn

from detkit.config.schema import BackboneSettings
from detkit.errors import InputError, first_line, suggest
from detkit.models.backbones.vit import PlainViT, WindowedViT

# The timm modules whose models accept only one image size by default.
_WINDOWED = ["vision_transformer", "vision_transformer_hybrid", "deit"]
_VITS = [*_WINDOWED, "eva"]
_SWINS = ["swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"]


def describe(name: str, key: str = "model.backbone.name") -> Any:
    """Return timm's `PretrainedCfg` for `name`, which has its pixel statistics and input size."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = suggest(architecture, timm.list_models())
        raise InputError(f"{key}={name} is not a timm model. {hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        hint = suggest(name, timm.list_pretrained(f"{architecture}.*"))
        raise InputError(f"{key}={name} has an unknown timm tag. {hint}") from None


def default_weights(name: str) -> str:
    """Return the name of timm's default weights for the architecture of `name`."""
    architecture = name.partition(".")[0]
    tag = describe(architecture).tag
    return f"{architecture}.{tag}" if tag and name != architecture else name


def can_download(name: str) -> bool:
    """Return whether timm can load the pretrained weights `name`, downloading them if needed."""
    try:
        timm.create_model(name, pretrained=True)
    except Exception:  # a failed download raises errors of several libraries
        return False
    return True


def supports_window_attention(settings: BackboneSettings) -> bool:
    """Return whether the backbone supports `attention_window`."""
    return not settings.custom and timm.models.is_model_in_modules(settings.name, _WINDOWED)


def create_timm_network(settings: BackboneSettings, download: bool) -> nn.Module:
    """Create the timm model as a feature extractor, with pretrained weights if `download`."""
    name = settings.name
    describe(name)
    if settings.attention_window and not supports_window_attention(settings):
        raise InputError(
            "model.backbone.attention_window needs a plain ViT or DeiT without rotary positions, "
            f"and {name} is not one."
        )
    is_vit = timm.models.is_model_in_modules(name, _VITS)
    options: dict[str, Any] = {"features_only": True}
    if is_vit:
        options = {"dynamic_img_size": True, "num_classes": 0}
    elif timm.models.is_model_in_modules(name, _SWINS):
        options["strict_img_size"] = False
    if settings.drop_path:
        options["drop_path_rate"] = settings.drop_path
    try:
        network = timm.create_model(name, pretrained=download, **options)
    except Exception as error:  # a failed download raises errors of several libraries
        if not download:
            raise InputError(
                f"model.backbone.name={name} cannot be a backbone, as timm does not build it "
                f"with {', '.join(options)}: {first_line(error)}"
            ) from error
        raise InputError(
            f"The pretrained weights of {name} could not be downloaded: {first_line(error)}\n"
            f"Download model.safetensors from huggingface.co/timm/{name} and pass "
            "model.backbone.pretrained=FILE, or start from random weights with "
            "model.backbone.pretrained=false."
        ) from error
    if settings.attention_window:
        return WindowedViT(network, settings.attention_window)
    return PlainViT(network) if is_vit else network
