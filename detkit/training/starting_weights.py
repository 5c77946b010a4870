"""The trained model that a new run starts from, if any."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import locate, read_checkpoint
from detkit.checkpoint.transfer import inherited_settings, transfer_weights
from detkit.checkpoint.zoo.download import DownloadError
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import Settings, Trait
from detkit.config.user_code import refuse_stored_code
from detkit.models.backbones.timm_networks import can_download, default_weights
from detkit.models.builder import build_rcnn
from detkit.models.rcnn import RCNN, Origin
from detkit.structures import Category
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)

# With fewer images in a pass, a batch's statistics are too noisy to learn from.
_LEAST_FOR_BATCH_NORM = 16
_HEAD_NORMS = schema.keys_with(Trait.HEAD_NORM)
_BATCH_NORMS = {"frozen", "batch"}


class StartingWeights(NamedTuple):
    name: str
    checkpoint: Checkpoint
    settings: dict[str, Any]  # what the run takes over, above its preset and below the user's keys


def find_starting_weights(
    config: Config, group: ProcessGroup | None = None
) -> StartingWeights | None:
    """A preset's weights give way to the user's choices, and then leave `config`.

    Weights that the user named never do: if they cannot be had or do not fit, that is an error.
    """
    group, asked = group or ProcessGroup(), config.settings()
    if (name := asked.weights) is None:
        _settle_backbone(config, group)
        return None
    is_default = "weights" not in config.user
    if is_default and (_has_own_backbone(config) or not group.on_main(lambda: _can_be_had(name))):
        config.preset["weights"] = None
        return None
    checkpoint = read_checkpoint(name, asked.class_names)
    if is_default and _has_own_layout(config, checkpoint):
        config.preset["weights"] = None
        return None
    settings = inherited_settings(checkpoint)
    refuse_stored_code(settings, config.user, name)
    processes = 1 if asked.model.sync_batch_norm else group.world_size
    images = asked.train.batch_size // (processes * asked.train.accumulate)
    return StartingWeights(name, checkpoint, settings | _head_norms(config, settings, images))


def build_initial_model(
    settings: Settings, classes: Sequence[Category], start: StartingWeights | None
) -> RCNN:
    """Build a new model for `classes`, from `start` or else from the backbone's own weights."""
    model = build_rcnn(settings.model, settings.preprocess, len(classes), load_pretrained=not start)
    if start:
        transfer_weights(model, classes, start.checkpoint, start.name)
    model.origin = Origin(
        settings,
        list(classes),
        {key: value.shape for key, value in model.state_dict().items()},
        frozenset(name for name, layer in model.named_modules() if type(layer) is nn.Linear),
        start.checkpoint.licence if start else None,
    )
    return model


def _settle_backbone(config: Config, group: ProcessGroup) -> None:
    """A preset's special ImageNet weights give way to timm's usual ones if only those come."""
    key, backbone = "model.backbone.name", config.settings().model.backbone
    if key in config.user or backbone.custom or backbone.pretrained is not True:
        return
    usual = default_weights(backbone.name)
    if usual != backbone.name and group.on_main(
        lambda: not can_download(backbone.name) and can_download(usual)
    ):
        log.warning(
            "The preset's ImageNet weights, %s, could not be downloaded, so this starts from %s. "
            "The recipe was not tuned for those and may end lower; optim=adamw suits them. To "
            "keep the recipe, fetch model.safetensors from huggingface.co/timm/%s and pass "
            "model.backbone.pretrained=FILE.",
            *(backbone.name, usual, backbone.name),
        )
        config.preset[key] = usual


def _has_own_backbone(config: Config) -> bool:
    keys = ("model.backbone.name", "model.backbone.pretrained", "model.backbone.custom")
    preset = {key: config.preset.get(key, schema.keys()[key].default) for key in keys}
    return _departs(config, preset)


def _has_own_layout(config: Config, checkpoint: Checkpoint) -> bool:
    layout = schema.with_trait(checkpoint.settings, Trait.LAYOUT)
    for key in _HEAD_NORMS:  # a BatchNorm's weights fit it whether it is frozen or not
        if not {checkpoint.settings[key], config.user.get(key)} <= _BATCH_NORMS:
            layout[key] = checkpoint.settings[key]
    return _departs(config, layout)


def _departs(config: Config, expected: dict[str, Any]) -> bool:
    for key, value in expected.items():
        if config.user.get(key, value) != value:
            choice, name = f"{key}={schema.show(config.user[key])}", config.preset["weights"]
            log.info("With %s, the preset's COCO weights (%s) are not used.", choice, name)
            return True
    return False


def _can_be_had(name: str) -> bool:
    try:
        locate(name)
    except DownloadError as error:
        log.warning(
            "%s\nThis run goes on from ImageNet weights instead, which need more data and time.",
            error,
        )
        return False
    return True


def _head_norms(config: Config, stored: dict[str, Any], images: int) -> dict[str, str]:
    keys = [key for key in _HEAD_NORMS if stored[key] in _BATCH_NORMS and key not in config.user]
    learns = images >= _LEAST_FOR_BATCH_NORM
    if keys:
        fate = "learns" if learns else "is frozen"
        log.info("BatchNorm in the pyramid and the heads %s, at %d images a pass.", fate, images)
    return dict.fromkeys(keys, "batch" if learns else "frozen")
