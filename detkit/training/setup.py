"""Sets up a new run: reads its data, resolves its settings and builds its model."""

import logging
from pathlib import Path

import torch

from detkit.autoconfig.rules import resolve
from detkit.config import schema
from detkit.config.compose import LENGTH_KEYS, Config
from detkit.config.schema import Settings, Trait
from detkit.data.loading import TrainingData, load_training_data
from detkit.data.synthetic import generate_shapes
from detkit.errors import InputError, abridge
from detkit.models.rcnn import RCNN
from detkit.ops import backends
from detkit.training.run_folder import RunFolder
from detkit.training.starting_weights import StartingWeights, build_initial_model
from detkit.utils.devices import describe_device
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)


def absolute_paths(settings: Settings) -> Settings:
    """Make the paths to the data absolute, so that the run can be resumed from any folder."""
    paths = schema.with_trait(schema.flatten(settings), Trait.DATA_PATH)
    return schema.update(
        settings, {k: str(Path(v).expanduser().resolve()) for k, v in paths.items() if v}
    )


def prepare_new_run(
    config: Config, folder: RunFolder, group: ProcessGroup, start: StartingWeights | None
) -> tuple[Settings, TrainingData, RCNN]:
    inherited = start.settings if start else {}
    asked = config.settings(inherited)
    if asked.data.generate_shapes and not (asked.data.root or asked.data.train.annotations):
        config.user["data.root"] = str(
            group.on_main(lambda: generate_shapes(folder.path / "shapes"))
        )
        asked = config.settings(inherited)
    data = load_training_data(asked.data, asked.seed, head=asked.model.keypoint_head)
    settings, reasons = resolve(config, data.train, inherited)
    for reason in reasons:
        log.info("auto  %s.", reason)
    torch.manual_seed(settings.seed)
    model = build_initial_model(settings, data.train.classes, start)
    return absolute_paths(settings), data, model


def check_settings(settings: Settings, group: ProcessGroup) -> None:
    train = settings.train
    if not (train.epochs or train.max_steps or train.max_minutes):
        raise InputError(f"The run has no end. Set one of {', '.join(LENGTH_KEYS)}.")
    if settings.augment.copy_paste and not settings.model.mask_head.enabled:
        raise InputError("augment.copy_paste needs masks and a mask head. Set it to 0.")
    if train.profile and train.compile:
        raise InputError("A compiled step has no parts to profile. Set train.compile=false.")
    if train.batch_size % (parts := group.world_size * train.accumulate):
        raise InputError(
            f"train.batch_size={train.batch_size} counts the images of all processes, so it "
            f"must be a multiple of {parts}: {group.world_size} processes times "
            f"train.accumulate={train.accumulate}."
        )


def announce_run(
    settings: Settings,
    data: TrainingData,
    device: torch.device,
    group: ProcessGroup,
    folder: RunFolder,
) -> None:
    train, empty = data.train, int((data.train.objects_per_image() == 0).sum())
    log.info(
        "Data: %s training images (%s without objects) with %s objects of %d classes (%s); "
        "%s validation images.",
        *(f"{count:,}" for count in (len(train), empty, len(train.non_crowd))),
        len(train.classes),
        abridge(category.name for category in train.classes),
        f"{len(data.val):,}",
    )
    log.info(
        "Training a %s R-CNN with %s on %s%s with the %s kernels, into %s.",
        settings.model.kind,
        settings.model.backbone.label,
        describe_device(device),
        f" and {group.world_size - 1} more processes" if group.world_size > 1 else "",
        backends.choose(device).name,
        folder.path,
    )
