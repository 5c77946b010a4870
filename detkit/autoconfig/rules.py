"""Works out the `auto` values from the model and the data, and says why."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from detkit.autoconfig.anchors import choose_anchors, shared_ratios, spread_sizes
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import PreprocessSettings, Settings
from detkit.data.attributes import MAX_VALUES, infer_table
from detkit.data.pipeline.sampler import steps_per_epoch
from detkit.data.split import Split
from detkit.data.statistics import resized_boxes, sqrt_areas
from detkit.errors import InputError, abridge
from detkit.models.backbones.backbone import inspect_backbone, pixel_statistics
from detkit.models.backbones.timm_networks import supports_window_attention
from detkit.models.builder import pyramid_strides

log = logging.getLogger(__name__)

ANCHOR_KEYS = ("model.anchors.sizes", "model.anchors.aspect_ratios")

_MOST_ENLARGEMENT = 2
_LEAST_OBJECT_SIDE = 8  # a smaller object can fall between the anchors of the finest level
_LONG_OVER_SHORT = 1333 / 800
_MOST_VIT_RATE = 1e-4  # ViTDet's, under AdamW
_EMBEDDING_SHARE = 0.01  # of that rate, which 12 blocks reach with ViTDet's decay of 0.7


class _Resolver:
    """Each rule sees the results of those before it in `settings`."""

    def __init__(self, config: Config, inherited: Mapping[str, Any]) -> None:
        self.config = config
        self.settings = config.settings(inherited)
        values = config.values(inherited)
        self.open = {key for key, value in values.items() if schema.is_auto(key, value)}
        # Anchors that come with weights are a start, which the data may overrule.
        self.open |= {key for key in ANCHOR_KEYS if key in inherited and key not in config.user}
        self.reasons: list[str] = []

    @functools.cached_property
    def strides(self) -> list[int]:
        return pyramid_strides(self.settings.model)

    def offer(self, key: str, value: Any, reason: str = "") -> None:
        if key in self.open:
            self.set(key, value, reason)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        self.settings = schema.update(self.settings, {key: value})
        if reason:
            self.reasons.append(f"{key}={schema.show(value)}: {reason}")

    def backbone(self, is_trained: bool) -> None:
        self.offer("model.backbone.norm", "frozen" if is_trained else "batch")
        self.offer("model.backbone.frozen_stages", 2 if is_trained else 0)
        mean, std = pixel_statistics(self.settings.model.backbone)
        self.offer("preprocess.pixel_mean", mean)
        self.offer("preprocess.pixel_std", std)
        for key in ("model.backbone.attention_window", "model.backbone.drop_path"):
            is_presets = self.config.preset.get(key) and key not in self.config.user
            if is_presets and not supports_window_attention(self.settings.model.backbone):
                self.set(key, schema.keys()[key].default, "the preset's value is for a plain ViT")

    def cascade(self, is_new: bool) -> None:
        """Weights keep their own kind of head, and three C4 heads would triple a step."""
        if self.settings.auto.cascade and is_new and self.settings.model.fpn.enabled:
            self.offer("model.cascade.enabled", True, "several box heads give tighter boxes")

    def masks(self, train: Split) -> None:
        if train.has_masks:
            return
        reason = "the data has boxes and no masks, so this trains a Faster R-CNN"
        self.offer("model.mask_head.enabled", False, reason)
        if self.settings.model.mask_head.enabled:
            raise InputError(
                f"model.mask_head.enabled=true, but {train.file} has no masks. "
                "Leave the key out to train a Faster R-CNN."
            )

    def skeleton(self, train: Split) -> None:
        if (found := train.keypoints) is None or not found.names:
            return
        by_class = [found.by_class[category.name] for category in train.classes]
        differ = any(len(own) < len(found.names) for own in by_class)
        self.offer("model.keypoint_head.names", found.names, "the data's keypoints")
        self.offer("model.keypoint_head.by_class", by_class if differ else None)
        self.offer("model.keypoint_head.edges", found.edges or None)
        head, augment = self.settings.model.keypoint_head, self.settings.augment
        has_no_sides = head.flip_pairs is None and head.flip_indices == sorted(head.flip_indices)
        if has_no_sides and (augment.horizontal_flip or augment.vertical_flip):
            log.warning(
                "The keypoints' names show no left and right, so none swap when an image is "
                "mirrored. Name those that must in model.keypoint_head.flip_pairs ([] if none "
                "do), or set augment.horizontal_flip=0."
            )

    def attributes(self, train: Split) -> None:
        if not self.settings.model.extra_heads:
            return
        table, left_out = infer_table(train.attributes)
        reason = "the attributes in the labels"
        if left_out:
            reason += f", except {abridge(left_out)}, with over {MAX_VALUES:,} values or names"
        self.offer("model.attributes", table, reason if train.attributes else "")

    def image_size(self, train: Split | None) -> None:
        least, most = sorted(self.settings.auto.short_sides)
        longest = _LONG_OVER_SHORT
        if train is not None and train.sizes.all():  # strips and panoramas need more
            longest = np.clip(np.median(train.sizes.max(1) / train.sizes.min(1)), longest, 4)
        if self.settings.data.crop_size:
            self.offer("preprocess.short_side", None, "crops are taken at full resolution")
        elif train is None or len(train.non_crowd) == 0 or not train.sizes.all():
            self.offer("preprocess.short_side", least)
        else:
            trial = PreprocessSettings(short_side=most, max_long_side=round(most * longest))
            tiny, small = np.percentile(sqrt_areas(resized_boxes(train, trial)), [5, 25]) / most
            own = np.median(train.sizes.min(1))
            wanted = max(self.settings.auto.object_side / small, _LEAST_OBJECT_SIDE / tiny)
            side = 32 * math.ceil(min(wanted, _MOST_ENLARGEMENT * own) / 32)
            side = min(max(side, least), most)
            reason = (
                f"then 75% of the objects are over {small * side:.0f} px across, "
                f"and 95% over {tiny * side:.0f} px"
            )
            if small * side < _LEAST_OBJECT_SIDE and side < own / 2:
                reason += ", which is small; data.crop_size keeps the full resolution"
            self.offer("preprocess.short_side", side, reason)
        side = self.settings.preprocess.short_side
        self.offer("preprocess.max_long_side", side and round(side * longest))

    def levels(self) -> None:
        """Anchors that the user did not type follow the backbone, even where a preset pins them."""
        anchors, count = self.settings.model.anchors, len(self.strides)
        sizes, ratios = (key in self.open or key not in self.config.user for key in ANCHOR_KEYS)
        reason = f"for the levels of strides {schema.show(self.strides)}"
        if sizes and len(anchors.sizes) != count:
            self.set("model.anchors.sizes", spread_sizes(anchors.sizes, count), reason)
        is_by_level = isinstance(anchors.aspect_ratios[0], list)
        if ratios and is_by_level and len(anchors.aspect_ratios) != count:
            self.set("model.anchors.aspect_ratios", shared_ratios(anchors.aspect_ratios), reason)

    def anchors(self, train: Split) -> None:
        free = [key in self.open for key in ANCHOR_KEYS]
        if any(free) and len(train.non_crowd):
            boxes = resized_boxes(train, self.settings.preprocess)
            sizes, ratios, reason = choose_anchors(
                boxes, self.settings.model.anchors, self.strides, *free
            )
            self.offer("model.anchors.sizes", sizes, reason)
            self.offer("model.anchors.aspect_ratios", ratios, "likewise" if free[0] else reason)

    def caps(self, train: Split | None) -> None:
        busiest = 0 if train is None else int(train.objects_per_image().max())
        if train is not None and (crop := self.settings.data.crop_size) and train.sizes.all():
            busiest = int((train.objects_per_image() * train.shares_in_crop(crop)).max())
        reason = f"the busiest image holds {busiest} objects" if train is not None else ""
        self.offer("model.detections.limit", max(100, 50 * math.ceil(1.5 * busiest / 50)), reason)
        proposals = max(self.settings.auto.proposals, 100 * math.ceil(4 * busiest / 100))
        self.offer("model.rpn.test_proposals", proposals, reason)
        self.offer("model.rpn.train_proposals", proposals)

    def length(self, train: Split) -> None:
        settings, batch = self.settings, self.settings.train.batch_size
        per_epoch = steps_per_epoch(len(train), batch)
        least, most = sorted(settings.auto.steps)
        steps = min(max(round(settings.auto.epochs * per_epoch), least), most)
        reason = f"{steps:,} steps, at {per_epoch:,} an epoch"
        self.offer("train.epochs", math.ceil(steps / per_epoch), reason)
        # A preset that counts steps means them for its own batch.
        own = self.config.preset.get("train.batch_size", batch)
        for key in ("train.max_steps", "optim.warmup_steps"):
            count = schema.flatten(self.settings)[key]
            if (
                count
                and own != batch
                and key not in self.config.user
                and "train.max_steps" in self.config.preset
            ):
                self.set(
                    key, math.ceil(count * own / batch), f"the preset's {count:,} at batch {own}"
                )

    def rate(self) -> None:
        optim, batch = self.settings.optim, self.settings.train.batch_size
        if optim.lr_batch_size not in (None, batch):
            factor = (batch / optim.lr_batch_size) ** (1 if optim.name == "sgd" else 0.5)
            reason = f"{optim.lr:g} at batch {optim.lr_batch_size}, scaled to batch {batch}"
            self.set("optim.lr", float(f"{optim.lr * factor:.4g}"), reason)
        self.set("optim.lr_batch_size", None)

    def trained_backbone_rate(self) -> None:
        """At the rate of new layers, a ViT would forget what it has learnt."""
        optim, blocks = self.settings.optim, inspect_backbone(self.settings.model.backbone).blocks
        if blocks:
            decay = round(_EMBEDDING_SHARE ** (1 / (blocks + 1)), 2)
            self.offer("optim.layer_decay", decay, f"for a trained transformer of {blocks} blocks")
        if blocks and optim.name == "adamw" and optim.lr > _MOST_VIT_RATE:
            scale = float(f"{_MOST_VIT_RATE / optim.lr:.2g}")
            self.offer("optim.backbone_lr_scale", scale, f"its rate is then {_MOST_VIT_RATE:g}")


def resolve(
    config: Config, train: Split | None, inherited: Mapping[str, Any] | None = None
) -> tuple[Settings, list[str]]:
    """Settings with no `auto` left, and the reasons. `inherited` are those of starting weights."""
    resolver = _Resolver(config, inherited or {})
    backbone = resolver.settings.model.backbone
    # Only the user can say whether a network of their own has been trained.
    is_known = not backbone.custom or "model.backbone.pretrained" in config.user
    is_trained = bool(inherited) or (is_known and backbone.pretrained is not False)
    resolver.backbone(is_trained)
    resolver.cascade(is_new=not inherited)
    resolver.levels()
    resolver.image_size(train)
    resolver.caps(train)
    if train is not None:
        resolver.masks(train)
        resolver.skeleton(train)
        resolver.attributes(train)
        resolver.anchors(train)
        resolver.length(train)
    resolver.rate()
    if is_trained:
        resolver.trained_backbone_rate()
    if (
        resolver.settings.predict.tile_size is None
        and resolver.settings.preprocess.short_side is None
    ):
        resolver.set("predict.tile_size", resolver.settings.data.crop_size)
    return resolver.settings, resolver.reasons
