"""The rules that follow the kind of labels: flips, masks, keypoints and attributes."""

import logging

import numpy as np

from detkit.autoconfig.resolver import Resolver
from detkit.config.schema.flip_pairs import find_class_pairs, has_side
from detkit.data.attributes import MAX_VALUES, infer_table
from detkit.data.split import Split
from detkit.data.statistics import MIN_GRID_IOU, grid_ious
from detkit.errors import InputError, abridge

log = logging.getLogger(__name__)


def choose_flips(resolver: Resolver, train: Split) -> None:
    """Swap the classes that come as left and right, and give TTA the flips of training."""
    augment, names = resolver.settings.augment, [category.name for category in train.classes]
    rates = {"horizontal": augment.horizontal_flip, "vertical": augment.vertical_flip}
    flips = [flip for flip, rate in rates.items() if rate]
    if "predict.tta_flips" not in resolver.config.user:
        resolver.set("predict.tta_flips", flips)
    pairs = find_class_pairs(names)
    if pairs and augment.horizontal_flip:
        resolver.set_if_auto("augment.flip_classes", pairs, "a flip turns one into the other")
    paired = [name for pair in resolver.settings.augment.flip_classes for name in pair]
    if unknown := [name for name in paired if name not in names]:
        raise InputError(
            f"augment.flip_classes names {abridge(unknown)}, and the classes are {abridge(names)}."
        )
    if "augment.flip_classes" not in resolver.auto_keys:
        return
    if pairs and augment.vertical_flip:
        log.warning(
            "A vertical flip makes a left hand a right one, but leaves a left arrow as it is. Here "
            "%s %s in it. If that is wrong, set augment.flip_classes or augment.vertical_flip=0.",
            *(" and ".join(pairs[0]), "swap" if paired else "do not swap"),
        )
    lone = [name for name in names if has_side(name) and name not in paired]
    if augment.horizontal_flip and lone:
        log.warning(
            "No class is the mirror image of %s, so flipped images teach the other side under "
            "that name. Set augment.horizontal_flip=0, or list the pairs in "
            "augment.flip_classes ([] if the side does not matter).",
            abridge(lone),
        )


def choose_masks(resolver: Resolver, train: Split) -> None:
    """Choose the mask head by the labels: none, plain or fine."""
    if train.has_masks:
        objects = train.non_crowd
        box_only = np.setdiff1d(objects["label"], objects["label"][objects["has_mask"]]).tolist()
        if box_only and resolver.settings.model.mask_head.enabled:
            names = abridge(train.classes[label].name for label in box_only)
            reason = f"{names} will get boxes alone, as the data has no masks of them"
            resolver.set_if_auto("model.mask_head.box_only_labels", box_only, reason)
        _choose_fine_masks(resolver, train)
        return
    reason = "the data has boxes and no masks, so this trains a Faster R-CNN"
    resolver.set_if_auto("model.mask_head.enabled", False, reason)
    if resolver.settings.model.mask_head.enabled:
        raise InputError(
            f"model.mask_head.enabled=true, but {train.file} has no masks. "
            "Remove the key to train a Faster R-CNN."
        )


def _choose_fine_masks(resolver: Resolver, train: Split) -> None:
    head, key = resolver.settings.model.mask_head, "model.mask_head.detail"
    is_asked = resolver.settings.auto.prefer == "accuracy" or key in resolver.config.user
    if is_asked and head.enabled and key in resolver.auto_keys:
        side = 2 * head.pool_size
        if (kept := np.mean(list(grid_ious(train, side).values()))) < MIN_GRID_IOU:
            reason = f"a {side} x {side} grid would keep a mask IoU of only {kept:.2f}"
            resolver.set_if_auto(key, True, reason)


def choose_skeleton(resolver: Resolver, train: Split) -> None:
    """Take the keypoints' names, edges and flip pairs from the labels."""
    if (found := train.keypoints) is None or not found.names:
        return
    by_class = [found.by_class[category.name] for category in train.classes]
    differ = any(len(names) < len(found.names) for names in by_class)
    resolver.set_if_auto("model.keypoint_head.names", found.names, "the data's keypoints")
    resolver.set_if_auto("model.keypoint_head.by_class", by_class if differ else None)
    resolver.set_if_auto("model.keypoint_head.edges", found.edges or None)
    if found.flip_pairs is not None and resolver.settings.model.keypoint_head.flip_pairs is None:
        resolver.set("model.keypoint_head.flip_pairs", found.flip_pairs, "as the data says")
    head, augment = resolver.settings.model.keypoint_head, resolver.settings.augment
    has_no_sides = head.flip_pairs is None and head.flip_indices == sorted(head.flip_indices)
    if has_no_sides and (augment.horizontal_flip or augment.vertical_flip):
        log.warning(
            "The keypoints' names show no left and right, so none swap when an image is "
            "flipped. List the flip pairs in model.keypoint_head.flip_pairs ([] if there are "
            "none), or set augment.horizontal_flip=0."
        )


def choose_attributes(resolver: Resolver, train: Split) -> None:
    """Take the table of attributes from the labels, if an extra head may read it."""
    if not resolver.settings.model.extra_heads:
        return
    table, left_out = infer_table(train.attributes)
    reason = "the attributes in the labels"
    if left_out:
        reason += f", except {abridge(left_out)}, with over {MAX_VALUES:,} values or names"
    resolver.set_if_auto("model.attributes", table, reason if train.attributes else "")
