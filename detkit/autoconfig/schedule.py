"""The rules for the run's length and learning rates."""

import math

from detkit.autoconfig.crops import count_crops
from detkit.autoconfig.resolver import Resolver
from detkit.config import schema
from detkit.data.pipeline.sampler import steps_per_epoch
from detkit.data.split import Split
from detkit.models.backbones.backbone import inspect_backbone

_MAX_VIT_LR = 1e-4  # ViTDet's, under AdamW
_EMBEDDING_LR_SCALE = 0.01  # of that lr, which 12 blocks reach with ViTDet's decay of 0.7


def choose_run_length(resolver: Resolver, train: Split) -> None:
    """Choose the number of epochs, and rescale the preset's step counts."""
    settings, batch = resolver.settings, resolver.settings.train.batch_size
    per_epoch = steps_per_epoch(len(train), batch)
    min_steps, max_steps = sorted(settings.auto.steps)
    per_pass = per_epoch
    if resolver.has_chosen_crops:  # an epoch has only one crop of each raster
        per_pass = steps_per_epoch(count_crops(train, settings), batch)
    steps = min(max(round(settings.auto.epochs * per_pass), min_steps), max_steps)
    reason = f"{steps:,} steps, at {per_epoch:,} an epoch"
    resolver.set_if_auto("train.epochs", math.ceil(steps / per_epoch), reason)
    # A preset's step counts are for its own batch size, so rescale them.
    preset_batch = resolver.config.preset.get("train.batch_size", batch)
    for key in ("train.max_steps", "optim.warmup_steps"):
        count = schema.flatten(resolver.settings)[key]
        if (
            count
            and preset_batch != batch
            and key not in resolver.config.user
            and "train.max_steps" in resolver.config.preset
        ):
            resolver.set(
                key,
                math.ceil(count * preset_batch / batch),
                f"the preset's {count:,} at batch {preset_batch}",
            )


def scale_lr(resolver: Resolver) -> None:
    """Scale the learning rate from `optim.lr_batch_size` to the run's batch size."""
    optim, batch = resolver.settings.optim, resolver.settings.train.batch_size
    if optim.lr_batch_size not in (None, batch):
        factor = (batch / optim.lr_batch_size) ** (1 if optim.name == "sgd" else 0.5)
        reason = f"{optim.lr:g} at batch {optim.lr_batch_size}, scaled to batch {batch}"
        resolver.set("optim.lr", float(f"{optim.lr * factor:.4g}"), reason)
    resolver.set("optim.lr_batch_size", None)


def lower_backbone_lr(resolver: Resolver) -> None:
    """Lower a pretrained ViT's learning rate, or it would forget what it has learnt."""
    optim, blocks = (
        resolver.settings.optim,
        inspect_backbone(resolver.settings.model.backbone).blocks,
    )
    if blocks:
        decay = round(_EMBEDDING_LR_SCALE ** (1 / (blocks + 1)), 2)
        resolver.set_if_auto(
            "optim.layer_decay", decay, f"for a pretrained transformer of {blocks} blocks"
        )
    if blocks and optim.name != "sgd" and optim.lr > _MAX_VIT_LR:
        scale = float(f"{_MAX_VIT_LR / optim.lr:.2g}")
        resolver.set_if_auto("optim.backbone_lr_scale", scale, f"its lr is then {_MAX_VIT_LR:g}")
