"""The rules that follow the objects' sizes and numbers: crops, image size, anchors and limits."""

import logging
import math

import numpy as np

from detkit.autoconfig.anchors import choose_anchors, shared_ratios, spread_sizes
from detkit.autoconfig.crops import choose_crop
from detkit.autoconfig.resolver import ANCHOR_KEYS, Resolver
from detkit.checkpoint.restore import PROPOSALS_PER_OBJECT
from detkit.config import schema
from detkit.config.schema import PreprocessSettings
from detkit.data.area_split import is_cut
from detkit.data.split import Split
from detkit.data.statistics import mask_width, resized_boxes, sqrt_areas

log = logging.getLogger(__name__)

_MAX_UPSCALE = 2
_MIN_OBJECT_SIDE = 8  # a smaller object can fall between the anchors of the finest level
_MIN_MASK_WIDTH = 4  # of a thinner mask, one pixel more or less is a large share
_LONG_OVER_SHORT = 1333 / 800


def choose_crops(resolver: Resolver, train: Split) -> None:
    """Train on crops of rasters that resizing would harm, unless the size is given."""
    key, side = "data.crop_size", resolver.settings.preprocess.short_side
    is_auto = "preprocess.short_side" in resolver.auto_keys
    is_free = is_auto and not (key in resolver.config.user or resolver.settings.data.crop_size)
    if is_free and (choice := choose_crop(train, resolver.settings)):
        resolver.set(key, *choice)
        resolver.has_chosen_crops = True
    elif side and not (is_auto and resolver.settings.data.crop_size) and is_cut(train):
        log.warning(
            "Resizing gives the held-out area another scale than the rest. Leave "
            "preprocess.short_side and data.crop_size unset, or set the first to null."
        )


def choose_image_size(resolver: Resolver, train: Split | None) -> None:
    """Choose the smallest image size at which the objects are large enough."""
    min_side, max_side = sorted(resolver.settings.auto.short_sides)
    aspect = _LONG_OVER_SHORT
    if train is not None and train.sizes.all():  # strips and panoramas need more
        aspect = np.clip(np.median(train.sizes.max(1) / train.sizes.min(1)), aspect, 4)
    if resolver.settings.data.crop_size:
        resolver.set_if_auto("preprocess.short_side", None, "crops are taken at full resolution")
    elif train is None or len(train.non_crowd) == 0 or not train.sizes.all():
        resolver.set_if_auto("preprocess.short_side", min_side)
    else:
        trial = PreprocessSettings(short_side=max_side, max_long_side=round(max_side * aspect))
        tiny, small = np.percentile(sqrt_areas(resized_boxes(train, trial)), [5, 25]) / max_side
        native = np.median(train.sizes.min(1))
        target = max(resolver.settings.auto.object_side / small, _MIN_OBJECT_SIDE / tiny)
        head = resolver.settings.model.mask_head
        width = mask_width(train) if head.enabled and head.detail else None
        if width is not None:  # enlarging adds no detail
            target = max(target, _MIN_MASK_WIDTH / max(width, _MIN_MASK_WIDTH / native))
        side = 32 * math.ceil(min(target, _MAX_UPSCALE * native) / 32)
        side = min(max(side, min_side), max_side)
        reason = (
            f"then 75% of the objects are over {small * side:.0f} px across, "
            f"and 95% over {tiny * side:.0f} px"
        )
        if width is not None:
            reason += f"; the median mask is {width * side:.1f} px wide"
        if small * side < _MIN_OBJECT_SIDE and side < native / 2:
            reason += ", which is small; data.crop_size keeps the full resolution"
        resolver.set_if_auto("preprocess.short_side", side, reason)
    side = resolver.settings.preprocess.short_side
    resolver.set_if_auto("preprocess.max_long_side", side and round(side * aspect))


def spread_anchors(resolver: Resolver) -> None:
    """Fit the anchors to the backbone's levels, even a preset's, unless the user set them."""
    anchors, count = resolver.settings.model.anchors, len(resolver.strides)
    sizes, ratios = (
        key in resolver.auto_keys or key not in resolver.config.user for key in ANCHOR_KEYS
    )
    reason = f"for the levels of strides {schema.show(resolver.strides)}"
    if sizes and len(anchors.sizes) != count:
        resolver.set("model.anchors.sizes", spread_sizes(anchors.sizes, count), reason)
    is_by_level = isinstance(anchors.aspect_ratios[0], list)
    if ratios and is_by_level and len(anchors.aspect_ratios) != count:
        resolver.set("model.anchors.aspect_ratios", shared_ratios(anchors.aspect_ratios), reason)


def fit_anchors(resolver: Resolver, train: Split) -> None:
    """Fit the anchors' sizes and aspect ratios to the boxes."""
    free = [key in resolver.auto_keys for key in ANCHOR_KEYS]
    if any(free) and len(train.non_crowd):
        boxes = resized_boxes(train, resolver.settings.preprocess)
        sizes, ratios, reason = choose_anchors(
            boxes, resolver.settings.model.anchors, resolver.strides, *free
        )
        resolver.set_if_auto("model.anchors.sizes", sizes, reason)
        resolver.set_if_auto(
            "model.anchors.aspect_ratios", ratios, "likewise" if free[0] else reason
        )


def choose_detection_limits(resolver: Resolver, train: Split | None) -> None:
    """Allow enough detections and proposals for the most crowded image."""
    max_objects = 0 if train is None else int(train.objects_per_image().max())
    if train is not None and (crop := resolver.settings.data.crop_size) and train.sizes.all():
        max_objects = int((train.objects_per_image() * train.fractions_in_crop(crop)).max())
    reason = f"an image has up to {max_objects} objects" if train is not None else ""
    resolver.set_if_auto(
        "model.detections.limit", max(100, 50 * math.ceil(1.5 * max_objects / 50)), reason
    )
    proposals = max(
        resolver.settings.auto.proposals, 100 * math.ceil(PROPOSALS_PER_OBJECT * max_objects / 100)
    )
    resolver.set_if_auto("model.rpn.train_proposals", proposals)
    needed = PROPOSALS_PER_OBJECT * resolver.settings.model.detections.limit
    if (
        "model.detections.limit" in resolver.config.user.keys() - resolver.auto_keys
        and needed > proposals
    ):
        proposals, reason = needed, "to go with model.detections.limit"
    resolver.set_if_auto("model.rpn.test_proposals", proposals, reason)
