"""The rules that compute the `auto` values from the model and the data, each with a reason."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from detkit.autoconfig.anchors import choose_anchors, shared_ratios, spread_sizes
from detkit.autoconfig.crops import choose_crop, count_crops
from detkit.autoconfig.foundation import choose_stride, wants_foundation
from detkit.autoconfig.levels import choose_levels
from detkit.checkpoint.restore import PROPOSALS_PER_OBJECT
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import PreprocessSettings, Settings
from detkit.config.schema.flip_pairs import find_flip_pairs, has_side
from detkit.data.area_split import is_cut
from detkit.data.attributes import MAX_VALUES, infer_table
from detkit.data.pipeline.sampler import steps_per_epoch
from detkit.data.split import Split
from detkit.data.statistics import grid_ious, resized_boxes, sqrt_areas
from detkit.errors import InputError, abridge
from detkit.models.backbones.backbone import inspect_backbone, pixel_statistics
from detkit.models.backbones.foundation import JOIN_STRIDE
from detkit.models.backbones.timm_networks import supports_window_attention
from detkit.models.builder import pyramid_strides

log = logging.getLogger(__name__)

ANCHOR_KEYS = ("model.anchors.sizes", "model.anchors.aspect_ratios")

_MAX_SHOWN = 400  # characters of a value in a reason
_MAX_UPSCALE = 2
_MIN_OBJECT_SIDE = 8  # a smaller object can fall between the anchors of the finest level
_LONG_OVER_SHORT = 1333 / 800
_MIN_GRID_IOU = 0.9  # the classes' mean; above it, fine masks gain nothing
_MAX_VIT_LR = 1e-4  # ViTDet's, under AdamW
_EMBEDDING_LR_SCALE = 0.01  # of that lr, which 12 blocks reach with ViTDet's decay of 0.7


class _Resolver:
    """Applies the rules one by one. Each sees the results of those before it in `settings`."""

    def __init__(self, config: Config, inherited: Mapping[str, Any]) -> None:
        self.config = config
        self.settings = config.settings(inherited)
        values = config.values(inherited)
        self.auto_keys = {key for key, value in values.items() if schema.is_auto(key, value)}
        # Inherited anchors are only a starting point, which the data may override.
        self.auto_keys |= {
            key for key in ANCHOR_KEYS if key in inherited and key not in config.user
        }
        self.reasons: list[str] = []
        self.has_chosen_crops = False

    @functools.cached_property
    def strides(self) -> list[int]:
        return pyramid_strides(self.settings.model)

    def set_if_auto(self, key: str, value: Any, reason: str = "") -> None:
        if key in self.auto_keys:
            self.set(key, value, reason)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        self.settings = schema.update(self.settings, {key: value})
        if reason:
            shown = schema.show(value)
            shown = shown if len(shown) <= _MAX_SHOWN else f"{shown[:_MAX_SHOWN]}..."
            self.reasons.append(f"{key}={shown}: {reason}")

    def backbone(self, is_pretrained: bool) -> None:
        self.set_if_auto("model.backbone.norm", "frozen" if is_pretrained else "batch")
        self.set_if_auto("model.backbone.frozen_stages", 2 if is_pretrained else 0)
        mean, std = pixel_statistics(self.settings.model.backbone)
        self.set_if_auto("preprocess.pixel_mean", mean)
        self.set_if_auto("preprocess.pixel_std", std)
        for key in ("model.backbone.attention_window", "model.backbone.drop_path"):
            is_from_preset = self.config.preset.get(key) and key not in self.config.user
            if is_from_preset and not supports_window_attention(self.settings.model.backbone):
                self.set(key, schema.keys()[key].default, "the preset's value is for a plain ViT")

    def bands(self, train: Split) -> None:
        """Choose the bands and their levels, unless the images are 8-bit colour or grey."""
        keys = [f"preprocess.{name}" for name in ("band_count", "bands", "levels")]
        is_off = keys[2] not in self.auto_keys and self.settings.preprocess.levels is None
        if self.auto_keys.intersection(keys) and not is_off:
            choice = choose_levels(train, self.settings.preprocess)
            self.set_if_auto(keys[0], choice.band_count)
            self.set_if_auto(keys[1], choice.bands, choice.bands_reason)
            self.set_if_auto(keys[2], choice.levels, choice.levels_reason)

    def stem(self) -> None:
        """Let a stem that is adapted to other bands learn, even if the preset freezes it."""
        key, preprocess = "model.backbone.frozen_stages", self.settings.preprocess
        if preprocess.channels == 3:
            return
        if preprocess.levels is None:
            raise InputError("Without preprocess.levels, preprocess.bands names one band or three.")
        if self.settings.model.backbone.frozen_stages and (
            key in self.auto_keys or key not in self.config.user
        ):
            self.set(
                key, 0, f"the first layer must learn what the {preprocess.channels} bands show"
            )

    def cascade(self, is_new: bool) -> None:
        """Enable the cascade in a new model with an FPN, if `auto.cascade` asks for it.

        Starting weights keep their own kind of head, and three C4 heads would triple a step.
        """
        if self.settings.auto.cascade and is_new and self.settings.model.fpn.enabled:
            self.set_if_auto("model.cascade.enabled", True, "several box heads give tighter boxes")

    def foundation(self, is_new: bool) -> None:
        if wants_foundation(self.config, self.settings) and self.settings.preprocess.channels == 3:
            reason = "it learns from fewer images; auto.prefer=speed predicts twice as fast"
            self.set_if_auto("model.foundation.enabled", True, reason)
        model = self.settings.model
        if model.foundation.enabled:
            self.set_if_auto("model.foundation.stride", choose_stride(self.settings))
            strides, _, has_stages = inspect_backbone(model.backbone)
            can_replace = is_new and has_stages and model.fpn.enabled and strides[0] < JOIN_STRIDE
            self.set_if_auto("model.foundation.replaces_stages", can_replace)

    def flips(self, train: Split) -> None:
        """Swap the classes that come as left and right, and give TTA the flips of training."""
        augment, names = self.settings.augment, [category.name for category in train.classes]
        rates = {"horizontal": augment.horizontal_flip, "vertical": augment.vertical_flip}
        flips = [flip for flip, rate in rates.items() if rate]
        if "predict.tta_flips" not in self.config.user:
            self.set("predict.tta_flips", flips)
        if flips and (pairs := find_flip_pairs(names)):
            self.set_if_auto("augment.flip_classes", pairs, "a flip turns one into the other")
        paired = [name for pair in self.settings.augment.flip_classes for name in pair]
        if unknown := [name for name in paired if name not in names]:
            raise InputError(
                f"augment.flip_classes names {abridge(unknown)}, "
                f"and the classes are {abridge(names)}."
            )
        lone = [name for name in names if has_side(name) and name not in paired]
        if flips and lone and "augment.flip_classes" in self.auto_keys:
            log.warning(
                "No class is the mirror image of %s, so flipped images teach the other side under "
                "that name. Set augment.horizontal_flip=0, or list the pairs in "
                "augment.flip_classes ([] if the side does not matter).",
                abridge(lone),
            )

    def masks(self, train: Split) -> None:
        if train.has_masks:
            objects = train.non_crowd
            box_only = np.setdiff1d(
                objects["label"], objects["label"][objects["has_mask"]]
            ).tolist()
            if box_only and self.settings.model.mask_head.enabled:
                names = abridge(train.classes[label].name for label in box_only)
                reason = f"{names} will get boxes alone, as the data has no masks of them"
                self.set_if_auto("model.mask_head.box_only_labels", box_only, reason)
            self.fine_masks(train)
            return
        reason = "the data has boxes and no masks, so this trains a Faster R-CNN"
        self.set_if_auto("model.mask_head.enabled", False, reason)
        if self.settings.model.mask_head.enabled:
            raise InputError(
                f"model.mask_head.enabled=true, but {train.file} has no masks. "
                "Remove the key to train a Faster R-CNN."
            )

    def fine_masks(self, train: Split) -> None:
        head, key = self.settings.model.mask_head, "model.mask_head.detail"
        is_asked = self.settings.auto.prefer == "accuracy" or key in self.config.user
        if is_asked and head.enabled and key in self.auto_keys:
            side = 2 * head.pool_size
            if (kept := np.mean(list(grid_ious(train, side).values()))) < _MIN_GRID_IOU:
                reason = f"a {side} x {side} grid would keep a mask IoU of only {kept:.2f}"
                self.set_if_auto(key, True, reason)
        if self.settings.model.mask_head.detail:
            self.set_if_auto("model.mask_head.scoring", True)

    def skeleton(self, train: Split) -> None:
        if (found := train.keypoints) is None or not found.names:
            return
        by_class = [found.by_class[category.name] for category in train.classes]
        differ = any(len(names) < len(found.names) for names in by_class)
        self.set_if_auto("model.keypoint_head.names", found.names, "the data's keypoints")
        self.set_if_auto("model.keypoint_head.by_class", by_class if differ else None)
        self.set_if_auto("model.keypoint_head.edges", found.edges or None)
        if found.flip_pairs is not None and self.settings.model.keypoint_head.flip_pairs is None:
            self.set("model.keypoint_head.flip_pairs", found.flip_pairs, "as the data says")
        head, augment = self.settings.model.keypoint_head, self.settings.augment
        has_no_sides = head.flip_pairs is None and head.flip_indices == sorted(head.flip_indices)
        if has_no_sides and (augment.horizontal_flip or augment.vertical_flip):
            log.warning(
                "The keypoints' names show no left and right, so none swap when an image is "
                "flipped. List the flip pairs in model.keypoint_head.flip_pairs ([] if there are "
                "none), or set augment.horizontal_flip=0."
            )

    def attributes(self, train: Split) -> None:
        if not self.settings.model.extra_heads:
            return
        table, left_out = infer_table(train.attributes)
        reason = "the attributes in the labels"
        if left_out:
            reason += f", except {abridge(left_out)}, with over {MAX_VALUES:,} values or names"
        self.set_if_auto("model.attributes", table, reason if train.attributes else "")

    def crops(self, train: Split) -> None:
        """Train on crops of rasters that resizing would harm, unless the size is given."""
        key, side = "data.crop_size", self.settings.preprocess.short_side
        is_auto = "preprocess.short_side" in self.auto_keys
        is_free = is_auto and not (key in self.config.user or self.settings.data.crop_size)
        if is_free and (choice := choose_crop(train, self.settings)):
            self.set(key, *choice)
            self.has_chosen_crops = True
        elif side and not (is_auto and self.settings.data.crop_size) and is_cut(train):
            log.warning(
                "Resizing gives the held-out area another scale than the rest. Leave "
                "preprocess.short_side and data.crop_size unset, or set the first to null."
            )

    def image_size(self, train: Split | None) -> None:
        min_side, max_side = sorted(self.settings.auto.short_sides)
        aspect = _LONG_OVER_SHORT
        if train is not None and train.sizes.all():  # strips and panoramas need more
            aspect = np.clip(np.median(train.sizes.max(1) / train.sizes.min(1)), aspect, 4)
        if self.settings.data.crop_size:
            self.set_if_auto("preprocess.short_side", None, "crops are taken at full resolution")
        elif train is None or len(train.non_crowd) == 0 or not train.sizes.all():
            self.set_if_auto("preprocess.short_side", min_side)
        else:
            trial = PreprocessSettings(short_side=max_side, max_long_side=round(max_side * aspect))
            tiny, small = np.percentile(sqrt_areas(resized_boxes(train, trial)), [5, 25]) / max_side
            native = np.median(train.sizes.min(1))
            target = max(self.settings.auto.object_side / small, _MIN_OBJECT_SIDE / tiny)
            side = 32 * math.ceil(min(target, _MAX_UPSCALE * native) / 32)
            side = min(max(side, min_side), max_side)
            reason = (
                f"then 75% of the objects are over {small * side:.0f} px across, "
                f"and 95% over {tiny * side:.0f} px"
            )
            if small * side < _MIN_OBJECT_SIDE and side < native / 2:
                reason += ", which is small; data.crop_size keeps the full resolution"
            self.set_if_auto("preprocess.short_side", side, reason)
        side = self.settings.preprocess.short_side
        self.set_if_auto("preprocess.max_long_side", side and round(side * aspect))

    def anchor_levels(self) -> None:
        """Fit the anchors to the backbone's levels, even a preset's, unless the user set them."""
        anchors, count = self.settings.model.anchors, len(self.strides)
        sizes, ratios = (
            key in self.auto_keys or key not in self.config.user for key in ANCHOR_KEYS
        )
        reason = f"for the levels of strides {schema.show(self.strides)}"
        if sizes and len(anchors.sizes) != count:
            self.set("model.anchors.sizes", spread_sizes(anchors.sizes, count), reason)
        is_by_level = isinstance(anchors.aspect_ratios[0], list)
        if ratios and is_by_level and len(anchors.aspect_ratios) != count:
            self.set("model.anchors.aspect_ratios", shared_ratios(anchors.aspect_ratios), reason)

    def anchors(self, train: Split) -> None:
        free = [key in self.auto_keys for key in ANCHOR_KEYS]
        if any(free) and len(train.non_crowd):
            boxes = resized_boxes(train, self.settings.preprocess)
            sizes, ratios, reason = choose_anchors(
                boxes, self.settings.model.anchors, self.strides, *free
            )
            self.set_if_auto("model.anchors.sizes", sizes, reason)
            self.set_if_auto(
                "model.anchors.aspect_ratios", ratios, "likewise" if free[0] else reason
            )

    def detection_limits(self, train: Split | None) -> None:
        max_objects = 0 if train is None else int(train.objects_per_image().max())
        if train is not None and (crop := self.settings.data.crop_size) and train.sizes.all():
            max_objects = int((train.objects_per_image() * train.fractions_in_crop(crop)).max())
        reason = f"an image has up to {max_objects} objects" if train is not None else ""
        self.set_if_auto(
            "model.detections.limit", max(100, 50 * math.ceil(1.5 * max_objects / 50)), reason
        )
        proposals = max(
            self.settings.auto.proposals, 100 * math.ceil(PROPOSALS_PER_OBJECT * max_objects / 100)
        )
        self.set_if_auto("model.rpn.train_proposals", proposals)
        needed = PROPOSALS_PER_OBJECT * self.settings.model.detections.limit
        if (
            "model.detections.limit" in self.config.user.keys() - self.auto_keys
            and needed > proposals
        ):
            proposals, reason = needed, "to go with model.detections.limit"
        self.set_if_auto("model.rpn.test_proposals", proposals, reason)

    def run_length(self, train: Split) -> None:
        settings, batch = self.settings, self.settings.train.batch_size
        per_epoch = steps_per_epoch(len(train), batch)
        min_steps, max_steps = sorted(settings.auto.steps)
        per_pass = per_epoch
        if self.has_chosen_crops:  # an epoch has only one crop of each raster
            per_pass = steps_per_epoch(count_crops(train, settings), batch)
        steps = min(max(round(settings.auto.epochs * per_pass), min_steps), max_steps)
        reason = f"{steps:,} steps, at {per_epoch:,} an epoch"
        self.set_if_auto("train.epochs", math.ceil(steps / per_epoch), reason)
        # A preset's step counts are for its own batch size, so rescale them.
        preset_batch = self.config.preset.get("train.batch_size", batch)
        for key in ("train.max_steps", "optim.warmup_steps"):
            count = schema.flatten(self.settings)[key]
            if (
                count
                and preset_batch != batch
                and key not in self.config.user
                and "train.max_steps" in self.config.preset
            ):
                self.set(
                    key,
                    math.ceil(count * preset_batch / batch),
                    f"the preset's {count:,} at batch {preset_batch}",
                )

    def scale_lr(self) -> None:
        """Scale the learning rate from `optim.lr_batch_size` to the run's batch size."""
        optim, batch = self.settings.optim, self.settings.train.batch_size
        if optim.lr_batch_size not in (None, batch):
            factor = (batch / optim.lr_batch_size) ** (1 if optim.name == "sgd" else 0.5)
            reason = f"{optim.lr:g} at batch {optim.lr_batch_size}, scaled to batch {batch}"
            self.set("optim.lr", float(f"{optim.lr * factor:.4g}"), reason)
        self.set("optim.lr_batch_size", None)

    def pretrained_backbone_lr(self) -> None:
        """Lower a pretrained ViT's learning rate, or it would forget what it has learnt."""
        optim, blocks = self.settings.optim, inspect_backbone(self.settings.model.backbone).blocks
        if blocks:
            decay = round(_EMBEDDING_LR_SCALE ** (1 / (blocks + 1)), 2)
            self.set_if_auto(
                "optim.layer_decay", decay, f"for a pretrained transformer of {blocks} blocks"
            )
        if blocks and optim.name != "sgd" and optim.lr > _MAX_VIT_LR:
            scale = float(f"{_MAX_VIT_LR / optim.lr:.2g}")
            self.set_if_auto("optim.backbone_lr_scale", scale, f"its lr is then {_MAX_VIT_LR:g}")


def resolve(
    config: Config, train: Split | None, inherited: Mapping[str, Any] | None = None
) -> tuple[Settings, list[str]]:
    """Resolve every `auto` key, and return the settings with a reason for each choice.

    `inherited` holds the settings of the starting weights, if any.
    """
    resolver = _Resolver(config, inherited or {})
    backbone = resolver.settings.model.backbone
    # Only the user can say whether a network of their own is pretrained.
    is_known = not backbone.custom or "model.backbone.pretrained" in config.user
    is_pretrained = bool(inherited) or (is_known and backbone.pretrained is not False)
    resolver.backbone(is_pretrained)
    resolver.set_if_auto("preprocess.decoding", "raw")
    if train is not None:
        resolver.bands(train)
    resolver.stem()
    resolver.cascade(is_new=not inherited)
    resolver.anchor_levels()
    if train is not None:
        resolver.crops(train)
    resolver.image_size(train)
    resolver.foundation(is_new=not inherited)
    resolver.detection_limits(train)
    if train is not None:
        resolver.flips(train)
        resolver.masks(train)
        resolver.skeleton(train)
        resolver.attributes(train)
        resolver.anchors(train)
        resolver.run_length(train)
    resolver.scale_lr()
    if is_pretrained:
        resolver.pretrained_backbone_lr()
    if (
        resolver.settings.predict.tile_size is None
        and resolver.settings.preprocess.short_side is None
    ):
        resolver.set("predict.tile_size", resolver.settings.data.crop_size)
    return resolver.settings, resolver.reasons
