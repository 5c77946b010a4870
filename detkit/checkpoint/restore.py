"""Rebuilds a model from a checkpoint: its settings, and the strict loading of its weights."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.config import schema
from detkit.config.schema import Settings, Trait
from detkit.config.user_code import refuse_stored_code, without_paths
from detkit.errors import InputError, abridge
from detkit.models.builder import build_rcnn
from detkit.models.rcnn import RCNN
from detkit.structures import EXTRA_PREFIX
from detkit.utils.host import PrivateGenerator

log = logging.getLogger(__name__)


OBJECTNESS = "rpn.head.objectness.bias"  # one value for each anchor of a cell
PROPOSALS_PER_OBJECT = 4  # with fewer, some objects of a crowded image get none


def prediction_settings(
    checkpoint: Checkpoint,
    name: str,
    overrides: Mapping[str, Any],
    sources: Mapping[str, str] | None = None,
) -> Settings:
    """Apply `overrides` to the checkpoint's settings, and refuse any that its weights depend on."""
    overrides = schema.without_auto(overrides)
    refuse_stored_code(checkpoint.settings, overrides, name)
    settings = schema.to_settings({**checkpoint.settings, **overrides}, sources)
    changeable = Trait.ADJUSTABLE | Trait.ASSUMED if checkpoint.is_imported else Trait.ADJUSTABLE
    for key, value in describe_model(settings).items():
        stored = checkpoint.settings.get(key, value)
        if not schema.has_trait(key, changeable) and not _builds_the_same(key, value, stored):
            raise InputError(
                f"{key}={schema.show(value)} cannot be set: {name} was trained with "
                f"{schema.show(stored)}. To change it, retrain with weights={name}."
            )
    trained = schema.to_settings(schema.select(checkpoint.settings, ["preprocess"])).preprocess
    if settings.preprocess.channels != trained.channels:
        count = "one band or three" if trained.channels == 3 else f"{trained.channels} bands"
        raise InputError(
            f"{name} takes {count}, but preprocess.bands and preprocess.levels give "
            f"{settings.preprocess.channels}. To change that, retrain with weights={name}."
        )
    limit, key = settings.model.detections.limit, "model.rpn.test_proposals"
    is_raised = limit > checkpoint.settings.get("model.detections.limit", limit)
    needed = PROPOSALS_PER_OBJECT * limit
    if is_raised and key not in overrides and needed > settings.model.rpn.test_proposals:
        log.info("%s=%d, to go with the higher model.detections.limit.", key, needed)
        return schema.update(settings, {key: needed})
    return settings


def _builds_the_same(key: str, value: Any, stored: Any) -> bool:
    """Whether `value` predicts as `stored` does: code may have moved, and heads be left out."""
    if key == "model.extra_heads":
        value, stored = (
            {name: entry | {"loss_weight": 1} for name, entry in heads.items() if name in value}
            for heads in (value, stored)
        )
    if schema.has_trait(key, Trait.CODE):
        return without_paths(value) == without_paths(stored)
    return value == stored


def restore_model(checkpoint: Checkpoint, settings: Settings, name: str) -> RCNN:
    """Return the model of the checkpoint called `name`, with its weights, in eval mode."""
    classes = len(checkpoint.classes)
    with PrivateGenerator():
        model = build_rcnn(settings.model, settings.preprocess, classes, load_pretrained=False)
    stored, expected = checkpoint.weights.get(OBJECTNESS), model.get_parameter(OBJECTNESS)
    if checkpoint.is_imported and stored is not None and stored.numel() != expected.numel():
        raise InputError(
            f"{name} has {stored.numel()} anchors in each cell, but model.anchors.sizes and "
            f"model.anchors.aspect_ratios give {expected.numel()}. "
            "Set those that it was trained with."
        )
    left_out = set(checkpoint.settings.get("model.extra_heads", ())) - set(
        settings.model.extra_heads
    )
    heads = [f"roi_heads.branches.{EXTRA_PREFIX}{head}" for head in left_out]
    weights = {k: v for k, v in checkpoint.weights.items() if not schema.is_under(k, heads)}
    load_weights(model, weights, name)
    return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], name: str) -> None:
    """Load `weights` strictly, so that no layer silently keeps its random initialisation."""
    expected = model.state_dict()
    # Only BatchNorm's count of batches may be missing; nothing depends on it.
    weights = {k: v for k, v in expected.items() if k.endswith("num_batches_tracked")} | dict(
        weights
    )
    mismatches = [f"{key} is missing" for key in expected if key not in weights]
    for key, value in weights.items():
        if key not in expected:
            mismatches.append(f"{key} is unexpected")
        elif not isinstance(value, Tensor) or value.shape != expected[key].shape:
            shape = list(getattr(value, "shape", ()))
            mismatches.append(f"{key} is {shape}, not {list(expected[key].shape)}")
        elif expected[key].is_floating_point() and not value.is_floating_point():
            raise InputError(f"{name} holds {key} as {value.dtype}. Use the model's float weights.")
    if mismatches:
        raise InputError(
            f"The weights of {name} do not fit the model's settings: {abridge(mismatches)}. "
            "Leave out the model.* keys that differ from the file's."
        )
    model.load_state_dict(weights)
