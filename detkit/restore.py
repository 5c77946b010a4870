"""From a checkpoint to a model: whole, for prediction, or as the start of a new run."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from detkit import schema
from detkit.checkpoint.format import MODEL_SECTIONS, Checkpoint
from detkit.data.classes import match_classes
from detkit.errors import InputError, abridge
from detkit.models.builder import build_rcnn
from detkit.models.rcnn import RCNN
from detkit.refit import refit_heads
from detkit.settings import Settings
from detkit.structures import Category

log = logging.getLogger(__name__)

# The keys that decide which layers there are after the backbone, and their shapes.
LAYOUT = (
    "model.fpn.enabled",
    "model.fpn.channels",
    "model.rpn.convs",
    "model.box_head.pool_size",
    "model.box_head.convs",
    "model.box_head.channels",
    "model.box_head.fc_layers",
    "model.box_head.fc_width",
    "model.mask_head.convs",
    "model.mask_head.channels",
)
HEAD_NORMS = ("model.fpn.norm", "model.box_head.norm", "model.mask_head.norm")

# What a new run takes over with the weights. Its preset and its data decide the rest, among it the
# rules for resizing and pasting, which must be those that it is trained with.
ARCHITECTURE = (
    *LAYOUT,
    *HEAD_NORMS,
    "model.backbone.name",
    "model.backbone.custom",
    "model.backbone.attention_window",
    "model.backbone.norm_eps",
    "model.backbone.stride_in_1x1",
    "model.anchors",
    "model.roi_align",
    "model.mask_head.pool_size",
    "preprocess.pixel_mean",
    "preprocess.pixel_std",
    "preprocess.channel_order",
)
# These it takes over only where the key on the left is on, so that a preset can add such a part to
# weights that lack it.
_OPTIONAL_PARTS = {
    "model.cascade.enabled": ["model.cascade"],
    "model.box_head.class_agnostic": ["model.box_head.class_agnostic"],
    "model.mask_head.class_agnostic": ["model.mask_head.class_agnostic"],
    "model.keypoint_head.enabled": [
        f"model.keypoint_head.{key}" for key in ("pool_size", "convs", "channels", "norm")
    ],
}

_OBJECTNESS = "rpn.head.objectness.bias"  # one value for each anchor of a cell


def refuse_outside_code(checkpoint: Checkpoint, name: str, wanted: Mapping[str, Any]) -> None:
    """A user's own backbone is imported only where the user's config names it."""
    key = "model.backbone.custom"
    if (stored := checkpoint.settings.get(key)) and key not in wanted:
        raise InputError(
            f"{name} has a backbone from outside detkit, which a checkpoint alone may not import. "
            f"If you trust that code, add '{key}={schema.show(stored)}', or a config= file that "
            "holds it."
        )


def inherited_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.settings
    parts = [key for switch, keys in _OPTIONAL_PARTS.items() if stored.get(switch) for key in keys]
    return schema.select(stored, [*ARCHITECTURE, *parts])


def prediction_settings(
    checkpoint: Checkpoint,
    name: str,
    wanted: Mapping[str, Any],
    sources: Mapping[str, str] | None = None,
) -> Settings:
    """The checkpoint's settings under the user's, who cannot change what the weights depend on."""
    wanted = {key: value for key, value in wanted.items() if not schema.is_auto(key, value)}
    refuse_outside_code(checkpoint, name, wanted)
    settings = schema.to_settings({**checkpoint.settings, **wanted}, sources)
    for key, value in schema.select(schema.flatten(settings), MODEL_SECTIONS).items():
        stored = checkpoint.settings.get(key, value)
        if value != stored and not schema.is_under(key, schema.ADJUSTABLE + checkpoint.assumed):
            raise InputError(
                f"{key}={schema.show(value)} cannot be set: {name} was trained with "
                f"{schema.show(stored)}. To change it, train anew with weights={name}."
            )
    return settings


def restore_model(checkpoint: Checkpoint, settings: Settings, name: str) -> RCNN:
    classes = len(checkpoint.classes)
    model = build_rcnn(settings.model, settings.preprocess, classes, load_pretrained=False)
    stored, own = checkpoint.weights.get(_OBJECTNESS), model.get_parameter(_OBJECTNESS)
    if checkpoint.assumed and stored is not None and stored.numel() != own.numel():
        raise InputError(
            f"{name} has {stored.numel()} anchors in each cell, but model.anchors.sizes and "
            f"model.anchors.aspect_ratios give {own.numel()}. Set those that it was trained with."
        )
    load_weights(model, checkpoint.weights, name)
    return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], name: str) -> None:
    """Strict: a model never goes on with some of its layers left at random."""
    own = model.state_dict()
    # Only BatchNorm's count of batches may be missing; nothing depends on it.
    weights = {k: v for k, v in own.items() if k.endswith("num_batches_tracked")} | dict(weights)
    misfits = [f"{key} is missing" for key in own if key not in weights]
    for key, value in weights.items():
        if key not in own:
            misfits.append(f"{key} has no place")
        elif not isinstance(value, Tensor) or value.shape != own[key].shape:
            shape = list(getattr(value, "shape", ()))
            misfits.append(f"{key} is {shape}, not {list(own[key].shape)}")
    if misfits:
        raise InputError(
            f"The weights of {name} do not fit the model's settings: {abridge(misfits)}. "
            "Leave out the model.* keys that differ from the file's."
        )
    model.load_state_dict(weights)


def transfer_weights(
    model: RCNN, classes: Sequence[Category], checkpoint: Checkpoint, name: str
) -> None:
    """Starts `model`, whose table is `classes`, from a model that was trained on other classes."""
    own, weights = model.state_dict(), refit_heads(model, checkpoint)
    carried = match_classes(classes, checkpoint.classes, by_id=False)
    for prefix, module in model.named_modules():
        for layer, rows in getattr(module, "rows_per_class", {}).items():
            for key in (f"{prefix}.{layer}.weight", f"{prefix}.{layer}.bias"):
                old, new = weights.get(key), own[key].clone()
                rest = len(new) - rows * len(classes)  # the background's
                expected = (rows * len(checkpoint.classes) + rest, *new.shape[1:])
                if old is None or old.shape != expected:
                    continue  # for `load_weights` to report
                for to, source in carried.items():
                    new[rows * to : rows * (to + 1)] = old[rows * source : rows * (source + 1)]
                if rest and carried:  # its logit has a meaning only beside those it learnt with
                    new[-rest:] = old[-rest:]
                weights[key] = new
    kept = f": {abridge(classes[label].name for label in carried)}" if carried else ""
    log.info("%d of %d classes carry over from %s%s.", len(carried), len(classes), name, kept)

    def branches(keys: Mapping[str, Tensor]) -> set[str]:
        return {key.split(".")[2] for key in keys if key.startswith("roi_heads.branches.")}

    def take_own(*sections: str) -> None:
        for key in schema.select(weights, sections):
            del weights[key]
        weights.update(schema.select(own, sections))

    for branch in sorted(branches(own) ^ branches(weights)):
        if branch in branches(own):
            log.info("The %s head starts at random, as the file has none.", branch)
        else:
            log.warning(
                "The %s head is not needed, as model.%s_head.enabled=false.", branch, branch
            )
        take_own(f"roi_heads.branches.{branch}")
    stored = weights.get(_OBJECTNESS)
    if stored is not None and stored.shape != own[_OBJECTNESS].shape:
        log.info("The RPN's output layers start at random, as the number of anchors differs.")
        take_own("rpn.head.objectness", "rpn.head.deltas")
    load_weights(model, weights, name)
