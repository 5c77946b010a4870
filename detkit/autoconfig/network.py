"""The rules for the network: its backbone, input bands, cascade and foundation model."""

from detkit.autoconfig.foundation import choose_stride, wants_foundation
from detkit.autoconfig.levels import choose_levels
from detkit.autoconfig.resolver import Resolver
from detkit.config import schema
from detkit.data.split import Split
from detkit.errors import InputError
from detkit.models.backbones.backbone import inspect_backbone, pixel_statistics
from detkit.models.backbones.foundation import JOIN_STRIDE
from detkit.models.backbones.timm_networks import supports_window_attention


def choose_backbone_defaults(resolver: Resolver, is_pretrained: bool) -> None:
    """Choose the backbone's norm, frozen stages and pixel statistics."""
    resolver.set_if_auto("model.backbone.norm", "frozen" if is_pretrained else "batch")
    resolver.set_if_auto("model.backbone.frozen_stages", 2 if is_pretrained else 0)
    mean, std = pixel_statistics(resolver.settings.model.backbone)
    resolver.set_if_auto("preprocess.pixel_mean", mean)
    resolver.set_if_auto("preprocess.pixel_std", std)
    for key in ("model.backbone.attention_window", "model.backbone.drop_path"):
        is_from_preset = resolver.config.preset.get(key) and key not in resolver.config.user
        if is_from_preset and not supports_window_attention(resolver.settings.model.backbone):
            resolver.set(key, schema.keys()[key].default, "the preset's value is for a plain ViT")


def choose_bands(resolver: Resolver, train: Split) -> None:
    """Choose the bands and their levels, unless the images are 8-bit colour or grey."""
    keys = [f"preprocess.{name}" for name in ("band_count", "bands", "levels")]
    is_off = keys[2] not in resolver.auto_keys and resolver.settings.preprocess.levels is None
    if resolver.auto_keys.intersection(keys) and not is_off:
        choice = choose_levels(train, resolver.settings.preprocess)
        resolver.set_if_auto(keys[0], choice.band_count)
        resolver.set_if_auto(keys[1], choice.bands, choice.bands_reason)
        resolver.set_if_auto(keys[2], choice.levels, choice.levels_reason)


def unfreeze_stem(resolver: Resolver) -> None:
    """Let a stem that is adapted to other bands learn, even if the preset freezes it."""
    key, preprocess = "model.backbone.frozen_stages", resolver.settings.preprocess
    if preprocess.channels == 3:
        return
    if preprocess.levels is None:
        raise InputError("Without preprocess.levels, preprocess.bands names one band or three.")
    if resolver.settings.model.backbone.frozen_stages and (
        key in resolver.auto_keys or key not in resolver.config.user
    ):
        resolver.set(
            key, 0, f"the first layer must learn what the {preprocess.channels} bands show"
        )


def choose_cascade(resolver: Resolver, is_new: bool) -> None:
    """Enable the cascade in a new model with an FPN, if `auto.cascade` asks for it.

    Starting weights keep their own kind of head, and three C4 heads would triple a step.
    """
    if resolver.settings.auto.cascade and is_new and resolver.settings.model.fpn.enabled:
        resolver.set_if_auto("model.cascade.enabled", True, "several box heads give tighter boxes")


def choose_foundation(resolver: Resolver, is_new: bool) -> None:
    """Add the foundation model if it is wanted, and choose how it joins the backbone."""
    key, channels = "model.foundation.enabled", resolver.settings.preprocess.channels
    if channels != 3:
        _drop_inherited(resolver, key, f"it cannot take {channels} bands")
    elif wants_foundation(resolver.config, resolver.settings):
        reason = "it learns from fewer images; auto.prefer=speed predicts twice as fast"
        resolver.set_if_auto(key, True, reason)
    model = resolver.settings.model
    if model.foundation.enabled:
        resolver.set_if_auto("model.foundation.stride", choose_stride(resolver.settings))
        strides, _, has_stages = inspect_backbone(model.backbone)
        has_fpn = model.fpn.enabled and not model.fpn.custom  # which may expect the usual widths
        can_replace = is_new and has_stages and has_fpn and strides[0] < JOIN_STRIDE
        resolver.set_if_auto("model.foundation.replaces_stages", can_replace)


def drop_slow_parts(resolver: Resolver) -> None:
    """Leave out the starting weights' foundation model and fine masks, if the user wants speed."""
    if resolver.config.user.get("auto.prefer") == "speed":
        for key in ("foundation.enabled", "mask_head.detail", "mask_head.scoring"):
            _drop_inherited(resolver, f"model.{key}", "auto.prefer is speed")


def _drop_inherited(resolver: Resolver, key: str, reason: str) -> None:
    if resolver.inherited.get(key) and key not in resolver.config.user:
        resolver.set(key, False, reason)
