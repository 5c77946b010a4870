"""Training: everything is read and checked before the run's folder is touched."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from detkit import schema
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import locate, read_checkpoint
from detkit.config.auto import resolve
from detkit.config.compose import LENGTH_KEYS, Config
from detkit.config.instantiate import instantiate_all
from detkit.data.sets import TrainingData, load_training_data
from detkit.data.synthetic import generate_shapes
from detkit.devices import choose_device, describe_device
from detkit.engine.distributed import Team, join_team
from detkit.engine.fast_path_check import enable_fast_paths
from detkit.engine.hooks import Hook
from detkit.engine.memory import explain_out_of_memory
from detkit.engine.resuming import check_changes
from detkit.engine.run_folder import Run, RunFolder
from detkit.engine.trainer import Trainer
from detkit.errors import InputError, abridge
from detkit.evaluation.table import print_metrics
from detkit.files import write_json
from detkit.jobs.starting_weights import StartingWeights, build_start, find_starting_weights
from detkit.models.rcnn import RCNN
from detkit.ops import backends
from detkit.restore import restore_model
from detkit.settings import Settings

log = logging.getLogger(__name__)

_PATH_KEYS = [
    "data.root",
    *(f"data.{s}.{k}" for s in ("train", "val") for k in ("annotations", "images")),
]
_CODE_KEYS = ("augment.extra", "train.hooks", "model.backbone.custom")


def train(config: Config, hooks: Sequence[Hook] = (), started: float | None = None) -> Run:
    """`started` is the `time.monotonic()` from which `train.max_minutes` counts."""
    started = started or time.monotonic()
    asked = config.settings()
    device = choose_device(asked.device)
    with join_team(device) as team, contextlib.ExitStack() as stack:
        if asked.resume and not asked.output_dir:
            raise InputError("resume=true needs the run's folder: add output_dir=FOLDER.")
        folder = team.on_first(lambda: RunFolder.choose(asked.output_dir))
        team.on_first(lambda: folder.check_free(asked.resume, asked.overwrite))
        last = _find_last(folder) if asked.resume else None
        if asked.resume and not last:
            config = _with_stored_config(config, folder)
        if last:
            settings, data, model = _prepare_resumed(config, folder, last)
            licence = last.licence
        else:
            start = find_starting_weights(config, team)
            if start and locate(start.name).resolve() in map(Path.resolve, folder.files()):
                raise InputError(
                    f"weights={start.name} would be deleted with the run in {folder.path}. "
                    "Choose another output_dir."
                )
            settings, data, model = _prepare_new(config, folder, team, start)
            licence = start.checkpoint.licence if start else None
        _check_training(settings, team)
        hooks = (
            [*hooks, *instantiate_all(settings.train.hooks, "train.hooks")] if team.is_first else []
        )
        transforms = instantiate_all(settings.augment.extra, "augment.extra")

        def claim() -> None:
            stack.enter_context(folder.lock())
            folder.check_free(asked.resume, asked.overwrite)  # another run may have come first
            if not last:
                folder.clear()
            folder.write_config(settings)
            if data.held_out is not None:
                write_json(folder.held_out, data.held_out, indent=0)

        team.on_first(claim)
        _announce(settings, data, device, team, folder)
        enable_fast_paths(device)
        with explain_out_of_memory(settings):
            trainer = Trainer(
                model.to(device),
                data,
                settings,
                folder,
                device,
                team,
                started,
                hooks,
                transforms,
                licence,
            )
            if last:
                trainer.resume(last)
                log.info("Resuming from step %s.", f"{trainer.state.step:,}")
            last = start = None  # their tensors would stay in memory for the whole run
            metrics = trainer.run()
        print_metrics(metrics)
        log.info("The best model is %s.", folder.best)
    return Run(folder.path, folder.best, folder.last, metrics)


def _find_last(folder: RunFolder) -> Checkpoint | None:
    """None for a run that has saved nothing yet, so that a requeued job can always say `resume`."""
    if not folder.last.exists():
        if folder.best.exists():
            raise InputError(
                f"{folder.last} is missing, so the run cannot be resumed. Start a new one in "
                f"another output_dir with weights={folder.best}."
            )
        log.warning("%s holds no checkpoint to resume, so the run starts afresh.", folder.path)
        return None
    last = read_checkpoint(folder.last)
    if last.training is None:
        raise InputError(
            f"{folder.last} holds no training state. Start anew with weights={folder.last}."
        )
    return last


def _with_stored_config(config: Config, folder: RunFolder) -> Config:
    """A run that was killed before its first checkpoint starts again as it was set up."""
    if config.base or schema.select(config.user, _PATH_KEYS) or not folder.config.is_file():
        return config
    stored = Config(folder.config)
    _refuse_stored_code(stored.user, config.user, folder)
    return Config(folder.config, config.user, config.source)


def _refuse_stored_code(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: RunFolder
) -> None:
    for key in _CODE_KEYS:
        if stored.get(key) and key not in wanted:
            raise InputError(
                f"The run uses your own code in {key}, which a checkpoint alone may not import. "
                f"If you trust it, add config={folder.config}."
            )


def _absolute_paths(settings: Settings) -> Settings:
    """So that the run can be resumed from any folder."""
    paths = {
        key: value for key, value in schema.flatten(settings).items() if key in _PATH_KEYS and value
    }
    return schema.update(
        settings, {k: str(Path(v).expanduser().resolve()) for k, v in paths.items()}
    )


def _prepare_new(
    config: Config, folder: RunFolder, team: Team, start: StartingWeights | None
) -> tuple[Settings, TrainingData, RCNN]:
    inherited = start.settings if start else {}
    asked = config.settings(inherited)
    if asked.data.generate_shapes and not (asked.data.root or asked.data.train.annotations):
        config.user["data.root"] = str(
            team.on_first(lambda: generate_shapes(folder.path / "shapes"))
        )
        asked = config.settings(inherited)
    data = load_training_data(asked.data, asked.seed, head=asked.model.keypoint_head)
    settings, reasons = resolve(config, data.train, inherited)
    for reason in reasons:
        log.info("auto  %s.", reason)
    torch.manual_seed(settings.seed)
    model = build_start(settings, data.train.classes, start)
    return _absolute_paths(settings), data, model


def _prepare_resumed(
    config: Config, folder: RunFolder, last: Checkpoint
) -> tuple[Settings, TrainingData, RCNN]:
    assert last.training is not None
    stored: dict[str, Any] = last.training["settings"]
    wanted = {key: value for key, value in config.user.items() if not schema.is_auto(key, value)}
    if wanted.get("optim.lr_batch_size"):  # a preset's rate, which the stored one was scaled from
        del wanted["optim.lr_batch_size"], wanted["optim.lr"]
    lengths = dict.fromkeys(LENGTH_KEYS) if wanted.keys() & LENGTH_KEYS else {}
    settings = schema.to_settings(stored | lengths | wanted, config.sources)
    _refuse_stored_code(stored, wanted, folder)
    data = load_training_data(
        settings.data, settings.seed, last.held_out, settings.model.keypoint_head
    )
    settings = _absolute_paths(settings)
    check_changes(stored, settings, str(folder.last))
    if data.train.classes != last.classes:
        raise InputError(
            f"{data.train.file} has other classes than the run in {folder.path}, whose are "
            f"{abridge(c.name for c in last.classes)}. Start a new run with weights={folder.last}."
        )
    return settings, data, restore_model(last, settings, str(folder.last))


def _check_training(settings: Settings, team: Team) -> None:
    train = settings.train
    if not (train.epochs or train.max_steps or train.max_minutes):
        raise InputError(f"The run has no end. Set one of {', '.join(LENGTH_KEYS)}.")
    if settings.augment.copy_paste and not settings.model.mask_head.enabled:
        raise InputError("augment.copy_paste needs masks and a mask head. Set it to 0.")
    if train.profile and train.compile:
        raise InputError("A compiled step has no parts to profile. Set train.compile=false.")
    if train.batch_size % (parts := team.size * train.accumulate):
        raise InputError(
            f"train.batch_size={train.batch_size} counts the images of all processes, so it "
            f"must be a multiple of {parts}: {team.size} processes times "
            f"train.accumulate={train.accumulate}."
        )


def _announce(
    settings: Settings, data: TrainingData, device: torch.device, team: Team, folder: RunFolder
) -> None:
    train, empty = data.train, int((data.train.objects_per_image() == 0).sum())
    log.info(
        "Data: %s training images (%s without objects) with %s objects of %d classes (%s); "
        "%s validation images.",
        *(f"{count:,}" for count in (len(train), empty, len(train.ordinary))),
        len(train.classes),
        abridge(category.name for category in train.classes),
        f"{len(data.val):,}",
    )
    log.info(
        "Training a %s R-CNN with %s on %s%s with the %s kernels, into %s.",
        settings.model.kind,
        settings.model.backbone.label,
        describe_device(device),
        f" and {team.size - 1} more processes" if team.size > 1 else "",
        backends.choose(device).name,
        folder.path,
    )
