"""Refuses a model whose keys are each within their limits, but together need too much memory."""

from typing import NamedTuple

from detkit.config import schema
from detkit.config.schema import ModelSettings, PreprocessSettings
from detkit.errors import InputError

_WEIGHT_BYTES = 8  # float32, and a gradient or the checkpoint's copy
_BOX_BYTES = 32  # a padded row's box, index and score


class _Part(NamedTuple):
    """A lower bound on the memory of one part of a model, and the keys that it grows with."""

    name: str
    size: int  # bytes
    keys: tuple[str, ...]  # under `model.`, unless they name their own section


def check_footprint(
    model: ModelSettings, preprocess: PreprocessSettings, num_classes: int, memory: float
) -> None:
    """Raise `InputError`, naming the keys to lower, if the model cannot run in `memory` bytes.

    It comes before the model is built: a system that overcommits would kill the process later.
    """
    weights = _weights(model, num_classes)
    largest = max(_tensors(model, preprocess), key=lambda part: part.size)
    if (size := sum(part.size for part in weights) + largest.size) <= memory:
        return
    name, _, keys = max(*weights, largest, key=lambda part: part.size)
    values = schema.flatten(model, "model.") | schema.flatten(preprocess, "preprocess.")
    keys = tuple(key if key in values else f"model.{key}" for key in keys)
    raise InputError(
        f"This model needs at least {size / 1e9:,.0f} GB of memory, most of it for {name}, and "
        f"there are {memory / 1e9:,.0f} GB. Lower one of: "
        f"{' '.join(f'{key}={schema.show(values[key])}' for key in keys)}."
    )


def _has_own_pyramid(model: ModelSettings) -> bool:
    """Return whether the settings give the channels that the heads read."""
    return model.fpn.enabled and not model.fpn.custom


def _convs(inputs: int, channels: int, count: int) -> int:
    """Return the number of weights in a stack of 3x3 convolutions."""
    return count and 9 * channels * (inputs + (count - 1) * channels)


def _weights(model: ModelSettings, num_classes: int) -> list[_Part]:
    box, width = model.box_head, model.fpn.channels if _has_own_pyramid(model) else 1
    counts = [("the FPN and the RPN", _convs(width, width, 3 + model.rpn.convs), ["fpn.channels"])]
    if model.fpn.enabled:  # else the backbone's last stage may be the box head
        inputs = (box.channels if box.convs else width) * box.pool_size**2
        dense = box.fc_width * (inputs + (box.fc_layers - 1) * box.fc_width + num_classes)
        stages = len(model.cascade.ious) if model.cascade.enabled else 1
        names = ["pool_size", "fc_width", "fc_layers", *["channels", "convs"] * bool(box.convs)]
        counts.append(
            (
                f"the box head of {num_classes:,} classes",
                stages * (_convs(width, box.channels, box.convs) + dense),
                [*(f"box_head.{name}" for name in names), "fpn.channels"],
            )
        )
    for name, head in (("mask", model.mask_head), ("keypoint", model.keypoint_head)):
        count = head.enabled * _convs(width, head.channels, head.convs)
        counts.append((f"the {name} head", count, [f"{name}_head.channels", f"{name}_head.convs"]))
    return [_Part(name, _WEIGHT_BYTES * count, tuple(keys)) for name, count, keys in counts]


def _tensors(model: ModelSettings, preprocess: PreprocessSettings) -> list[_Part]:
    """Return the tensors whose size the settings fix, whatever the image shows."""
    width, limit = model.fpn.channels if _has_own_pyramid(model) else 1, model.detections.limit
    mask_bytes = model.mask_head.enabled * 4 * (2 * model.mask_head.pool_size) ** 2
    side = min(preprocess.short_side or 0, preprocess.max_long_side or preprocess.short_side or 0)
    return [
        _Part(
            "the proposals' features",
            4 * model.rpn.test_proposals * width * model.box_head.pool_size**2,
            ("rpn.test_proposals", "detections.limit", "box_head.pool_size", "fpn.channels"),
        ),
        _Part(
            "the proposals in training",
            _BOX_BYTES * model.rpn.train_proposals,
            ("rpn.train_proposals",),
        ),
        _Part(
            "the detections",
            limit * (_BOX_BYTES + mask_bytes),
            ("detections.limit", "mask_head.pool_size"),
        ),
        _Part("one image", 12 * side**2, ("preprocess.short_side", "preprocess.max_long_side")),
    ]
