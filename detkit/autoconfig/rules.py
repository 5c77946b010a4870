"""Applies the rules that compute the `auto` values from the model and the data, in order."""

from collections.abc import Mapping
from typing import Any

from detkit.autoconfig import labels, network, schedule, sizes
from detkit.autoconfig.resolver import Resolver
from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.data.split import Split


def resolve(
    config: Config, train: Split | None, inherited: Mapping[str, Any] | None = None
) -> tuple[Settings, list[str]]:
    """Resolve every `auto` key, and return the settings with a reason for each choice.

    `inherited` holds the settings of the starting weights, if any.
    """
    resolver = Resolver(config, inherited or {})
    backbone = resolver.settings.model.backbone
    # Only the user can say whether a network of their own is pretrained.
    is_known = not backbone.custom or "model.backbone.pretrained" in config.user
    is_pretrained = bool(inherited) or (is_known and backbone.pretrained is not False)
    network.choose_backbone_defaults(resolver, is_pretrained)
    resolver.set_if_auto("preprocess.decoding", "raw")
    if train is not None:
        network.choose_bands(resolver, train)
    network.unfreeze_stem(resolver)
    network.choose_cascade(resolver, is_new=not inherited)
    network.drop_slow_parts(resolver)
    sizes.spread_anchors(resolver)
    if train is not None:
        labels.choose_masks(resolver, train)
        sizes.choose_crops(resolver, train)
    resolver.set_if_auto("model.mask_head.scoring", resolver.settings.model.mask_head.detail)
    sizes.choose_image_size(resolver, train)
    network.choose_foundation(resolver, is_new=not inherited)
    sizes.choose_detection_limits(resolver, train)
    if train is not None:
        labels.choose_flips(resolver, train)
        labels.choose_skeleton(resolver, train)
        labels.choose_attributes(resolver, train)
        sizes.fit_anchors(resolver, train)
        schedule.choose_run_length(resolver, train)
    schedule.scale_lr(resolver)
    if is_pretrained:
        schedule.lower_backbone_lr(resolver)
    if (
        resolver.settings.predict.tile_size is None
        and resolver.settings.preprocess.short_side is None
    ):
        resolver.set("predict.tile_size", resolver.settings.data.crop_size)
    return resolver.settings, resolver.reasons
