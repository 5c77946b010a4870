"""Finds the trained weights that a new run starts from, and builds its initial model."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from detkit.autoconfig.foundation import wants_foundation
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import locate, read_checkpoint
from detkit.checkpoint.transfer import (
    has_foundation,
    inherited_settings,
    lacks_stages,
    transfer_weights,
)
from detkit.checkpoint.unwrapping import describe_behaviour
from detkit.checkpoint.zoo.download import DownloadError
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import Settings, Trait
from detkit.config.user_code import refuse_stored_code
from detkit.errors import InputError, first_line
from detkit.models.backbones.foundation import weights_source
from detkit.models.backbones.timm_networks import can_download, default_weights
from detkit.models.backbones.weight_files import locate_weights
from detkit.models.builder import build_rcnn
from detkit.models.layers.sealed import is_plain_linear
from detkit.models.rcnn import RCNN, Origin
from detkit.structures import Category
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)

# With fewer images in a forward pass, the batch statistics are too noisy to learn from.
_MIN_BATCH_NORM_IMAGES = 16
_HEAD_NORMS = schema.keys_with(Trait.HEAD_NORM)
_BATCH_NORMS = {"frozen", "batch"}


class StartingWeights(NamedTuple):
    """A checkpoint that a new run starts from."""

    name: str
    checkpoint: Checkpoint
    settings: dict[str, Any]  # inherited; they override the preset, but not the user's keys


def find_starting_weights(
    config: Config, group: ProcessGroup | None = None
) -> StartingWeights | None:
    """Read the checkpoint that `weights` names, or return None if the run starts without one.

    A preset's weights are removed from `config` if they conflict with the user's keys or cannot be
    downloaded. For weights that the user named, either is an error.
    """
    group = group or ProcessGroup()
    start = _read_start(config, group)
    _check_foundation(config, start, group)
    return start


def _read_start(config: Config, group: ProcessGroup) -> StartingWeights | None:
    requested = config.settings()
    if (name := requested.weights) is None:
        _choose_backbone_weights(config, group)
        return None
    is_default = "weights" not in config.user
    if is_default and (
        _overrides_backbone(config) or not group.on_main(lambda: _is_available(name))
    ):
        config.preset["weights"] = None
        return None
    checkpoint = read_checkpoint(name, requested.class_names)
    if is_default and _overrides_layout(config, checkpoint):
        config.preset["weights"] = None
        return None
    settings = inherited_settings(checkpoint)
    hint = " To start with a new FPN instead, add model.fpn.custom=null."
    refuse_stored_code(settings, config.user, name, hint if settings["model.fpn.custom"] else "")
    processes = 1 if requested.model.sync_batch_norm else group.world_size
    images = requested.train.batch_size // (processes * requested.train.accumulate)
    return StartingWeights(name, checkpoint, settings | _head_norms(config, settings, images))


def describe_start(
    config: Config, asked: Settings, settings: Settings, start: StartingWeights | None
) -> str:
    """Say which weights a run starts from, and how that differs from the `asked` ones."""
    if start:
        return f"the weights {start.name}"
    backbone = settings.model.backbone
    if backbone.custom and "model.backbone.pretrained" not in config.user:
        found = f"the backbone {backbone.label} as its code builds it"
    elif isinstance(backbone.pretrained, str):
        found = f"the backbone weights {backbone.pretrained}"
    else:
        found = f"{'pretrained' if backbone.pretrained else 'random'} weights of {backbone.label}"
    if asked.weights:
        found += f", and not from the preset's COCO weights {asked.weights}"
    elif asked.model.backbone.name != backbone.name:
        found += f", as {asked.model.backbone.name} could not be downloaded"
    return found


def build_initial_model(
    settings: Settings, classes: Sequence[Category], start: StartingWeights | None
) -> RCNN:
    """Build a new model for `classes`, from `start` or else from the backbone's own weights."""
    foundation = settings.model.foundation
    load_pretrained = not start or lacks_stages(start.checkpoint, foundation)
    model = build_rcnn(settings.model, settings.preprocess, len(classes), load_pretrained)
    if start:
        is_loaded = load_pretrained or has_foundation(start.checkpoint, foundation)
        if model.backbone.foundation and not is_loaded:
            model.backbone.foundation.load_pretrained()
        transfer_weights(model, classes, start.checkpoint, start.name)
    model.origin = Origin(
        settings,
        list(classes),
        {key: value.shape for key, value in model.state_dict().items()},
        frozenset(name for name, layer in model.named_modules() if is_plain_linear(layer)),
        {
            name: describe_behaviour(module)
            for name, module in model.named_modules(remove_duplicate=False)
        },
        start.checkpoint.licence if start else None,
    )
    return model


def _choose_backbone_weights(config: Config, group: ProcessGroup) -> None:
    """Fall back to timm's default ImageNet weights if only those can be downloaded."""
    key, backbone = "model.backbone.name", config.settings().model.backbone
    if key in config.user or backbone.custom or backbone.pretrained is not True:
        return
    default = default_weights(backbone.name)
    if default != backbone.name and group.on_main(
        lambda: not can_download(backbone.name) and can_download(default)
    ):
        log.warning(
            "The preset's ImageNet weights, %s, could not be downloaded, so this starts from %s. "
            "The recipe was not tuned for those and may end lower; optim=adamw suits them. To "
            "keep the recipe, fetch model.safetensors from huggingface.co/timm/%s and pass "
            "model.backbone.pretrained=FILE.",
            *(backbone.name, default, backbone.name),
        )
        config.preset[key] = default


def _check_foundation(config: Config, start: StartingWeights | None, group: ProcessGroup) -> None:
    """Go without a foundation model that only `auto` asks for, if it cannot be downloaded."""
    key, inherited = "model.foundation.enabled", start.settings if start else {}
    settings = config.settings(inherited)
    is_auto = schema.is_auto(key, config.values(inherited)[key])
    if not (is_auto and wants_foundation(config, settings)) or any(
        name.startswith("model.foundation.") for name in config.user.keys() - {key}
    ):
        return

    def is_available() -> bool:
        try:
            locate_weights(weights_source(settings.model.foundation))
        except InputError as error:
            log.warning(
                "%s\nThis run goes without the foundation model, and may end lower. Give its "
                "weights as model.foundation.pretrained, or set auto.prefer=speed.",
                first_line(error),
            )
            return False
        return True

    if not group.on_main(is_available):
        config.preset[key] = False
        config.user.pop(key, None)


def _overrides_backbone(config: Config) -> bool:
    keys = ("model.backbone.name", "model.backbone.pretrained", "model.backbone.custom")
    preset = {key: config.preset.get(key, schema.keys()[key].default) for key in keys}
    return _overrides_any(config, preset)


def _overrides_layout(config: Config, checkpoint: Checkpoint) -> bool:
    layout = schema.with_trait(checkpoint.settings, Trait.LAYOUT)
    for key in _HEAD_NORMS:  # a BatchNorm's weights fit it whether it is frozen or not
        if not {checkpoint.settings[key], config.user.get(key)} <= _BATCH_NORMS:
            layout[key] = checkpoint.settings[key]
    return _overrides_any(config, layout)


def _overrides_any(config: Config, expected: dict[str, Any]) -> bool:
    """Return whether the user changed any key of `expected`, and log the first such change."""
    for key, value in expected.items():
        if config.user.get(key, value) != value:
            choice, name = f"{key}={schema.show(config.user[key])}", config.preset["weights"]
            log.info("With %s, the preset's COCO weights (%s) are not used.", choice, name)
            return True
    return False


def _is_available(name: str) -> bool:
    try:
        locate(name)
    except DownloadError as error:
        log.warning(
            "%s\nThis run starts from ImageNet weights instead, which need more data and time.",
            error,
        )
        return False
    return True


def _head_norms(config: Config, stored: dict[str, Any], images: int) -> dict[str, str]:
    """Choose frozen or live BatchNorm for the FPN and heads, by the `images` per forward pass."""
    keys = [key for key in _HEAD_NORMS if stored[key] in _BATCH_NORMS and key not in config.user]
    is_live = images >= _MIN_BATCH_NORM_IMAGES
    if keys:
        mode = "learns" if is_live else "is frozen"
        log.info("BatchNorm in the FPN and the heads %s, at %d images a pass.", mode, images)
    return dict.fromkeys(keys, "batch" if is_live else "frozen")
