"""Sets up a new run: reads its data, resolves its settings and builds its model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from detkit.autoconfig.rules import resolve
from detkit.checkpoint.reading import locate
from detkit.config import schema
from detkit.config.compose import LENGTH_KEYS, Config
from detkit.config.schema import Settings, Trait
from detkit.data.loading import TrainingData, load_training_data, with_attribute_targets
from detkit.data.synthetic import generate_shapes
from detkit.errors import InputError, abridge
from detkit.models.rcnn import RCNN
from detkit.ops import backends
from detkit.training.run_folder import RunFolder
from detkit.training.starting_weights import (
    StartingWeights,
    build_initial_model,
    describe_start,
    find_starting_weights,
)
from detkit.utils.devices import describe_device
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)


def absolute_paths(settings: Settings) -> Settings:
    """Make the paths to the data absolute, so that the run can be resumed from any folder."""
    paths = schema.with_trait(schema.flatten(settings), Trait.DATA_PATH)
    return schema.update(settings, {key: schema.absolute_path(own) for key, own in paths.items()})


class PreparedRun(NamedTuple):
    """Everything that a run needs, read and checked before its folder is touched."""

    settings: Settings
    data: TrainingData
    model: RCNN
    licence: str | None  # of the weights that the run started from
    started_from: str | None  # those weights, in words


def prepare_new_run(config: Config, folder: RunFolder, group: ProcessGroup) -> PreparedRun:
    """Read the starting weights and the data, resolve the `auto` keys and build the model."""
    asked = config.settings()
    start = find_starting_weights(config, group)
    if start and locate(start.name).resolve() in map(Path.resolve, folder.files()):
        raise InputError(
            f"weights={start.name} would be deleted with the run in {folder.path}. "
            "Choose another output_dir."
        )
    if asked.data.generate_shapes and not (asked.data.root or asked.data.train.annotations):
        root = group.on_main(lambda: generate_shapes(folder.path / "shapes"))
        config.user["data.root"] = str(root)
    settings, data = resolve_with_data(config, start)
    torch.manual_seed(settings.seed)
    model = build_initial_model(settings, data.train.classes, start)
    licence = start.checkpoint.licence if start else None
    started_from = describe_start(config, asked, settings, start)
    return PreparedRun(absolute_paths(settings), data, model, licence, started_from)


def resolve_with_data(
    config: Config, start: StartingWeights | None
) -> tuple[Settings, TrainingData]:
    """Load the training data, then resolve and log the `auto` values."""
    inherited = start.settings if start else {}
    data = load_data_for(config.settings(inherited))
    settings, reasons = resolve(config, data.train, inherited)
    for reason in reasons:
        log.info("auto  %s.", reason)
    return settings, with_attribute_targets(data, settings.model.attributes)


def load_data_for(settings: Settings, held_out: Sequence[str] | None = None) -> TrainingData:
    """Load the training data, with the keypoints and attributes if the model learns from them."""
    model = settings.model
    with_attributes = bool(model.extra_heads or model.attributes)
    return load_training_data(
        settings.data, settings.seed, held_out, model.keypoint_head, with_attributes
    )


def check_settings(settings: Settings, group: ProcessGroup) -> None:
    """Raise for settings that are valid one by one, but cannot be used together."""
    train = settings.train
    if not (train.epochs or train.max_steps or train.max_minutes):
        raise InputError(f"The run has no length limit. Set one of {', '.join(LENGTH_KEYS)}.")
    if settings.augment.copy_paste and not settings.model.mask_head.enabled:
        raise InputError("augment.copy_paste needs masks and a mask head. Set it to 0.")
    if train.profile and train.compile:
        raise InputError("A compiled step cannot be profiled by phase. Set train.compile=false.")
    if train.batch_size % (micro_batches := group.world_size * train.accumulate):
        raise InputError(
            f"train.batch_size={train.batch_size} counts the images of all processes, so it "
            f"must be a multiple of {micro_batches}: {group.world_size} processes times "
            f"train.accumulate={train.accumulate}."
        )


def announce_run(
    settings: Settings,
    data: TrainingData,
    device: torch.device,
    group: ProcessGroup,
    folder: RunFolder,
) -> None:
    """Log the data, the model, the device and the output folder."""
    train, empty = data.train, int((data.train.objects_per_image() == 0).sum())
    log.info(
        "Data: %s training images (%s without objects) with %s objects of %d classes (%s); "
        "%s validation images.",
        *(f"{count:,}" for count in (len(train), empty, len(train.non_crowd))),
        len(train.classes),
        abridge(category.name for category in train.classes),
        f"{len(data.val):,}",
    )
    networks = [settings.model.backbone.label]
    if settings.model.foundation.enabled:
        networks.append(f"a frozen {settings.model.foundation.name}")
    log.info(
        "Training a %s R-CNN with %s on %s%s with the %s kernels, into %s.",
        settings.model.kind,
        " and ".join(networks),
        describe_device(device),
        f" and {group.world_size - 1} more processes" if group.world_size > 1 else "",
        backends.choose(device).name,
        folder.path,
    )
