"""The optimiser and the learning-rate schedule."""

import math
import re
from typing import Any

import torch
from torch import nn

from detkit.config.schema import OptimSettings
from detkit.models.backbones.backbone import Backbone
from detkit.training.muon import Muon, is_matrix

_LAYERS = (nn.Linear, nn.Conv2d)
_WARMUP_START = 1e-3
_MAX_WARMUP_SHARE = 0.1  # of the run
_NO_WEIGHT_DECAY = re.compile(
    r"pos_embed|(cls|reg|dist)_token|rel_pos_[hw]|relative_position_bias_table"
)


def make_optimizer(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """Build SGD or AdamW, fused: that is faster, and lets a step be skipped on the device.

    Under `optim.name=muon` it is AdamW, for the parameters that `make_muon` leaves.
    """
    groups = _parameter_groups(model, settings, for_muon=False)
    common = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.name != "sgd":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), **common)  # type: ignore[arg-type]
    optimizer = torch.optim.SGD(groups, momentum=settings.momentum, **common)  # type: ignore[arg-type]
    # If the first step were skipped, SGD would continue with uninitialised momentum buffers.
    for group in groups if settings.momentum else []:
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def make_muon(model: nn.Module, settings: OptimSettings) -> Muon | None:
    """Build Muon for the hidden layers' weights, or return None under another `optim.name`."""
    if settings.name != "muon":
        return None
    groups = _parameter_groups(model, settings, for_muon=True)
    return Muon(groups, settings.lr, settings.momentum, settings.weight_decay)


def _parameter_groups(
    model: nn.Module, settings: OptimSettings, for_muon: bool
) -> list[dict[str, Any]]:
    """Group parameters by weight decay and by `lr_scale`, which multiplies the scheduled lr."""
    scales = {
        parameter: settings.backbone_lr_scale * settings.layer_decay**layers
        for module in model.modules()
        if isinstance(module, Backbone)
        for parameter, layers in module.layers_below_top().items()
    }
    # A stored optimiser state counts the parameters in this order.
    members: dict[tuple[float, bool], list[nn.Parameter]] = {(1, True): [], (1, False): []}
    for module in model.modules():
        is_norm = "Norm" in type(module).__name__
        may_use_muon = settings.name == "muon" and isinstance(module, _LAYERS)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and for_muon == (may_use_muon and is_matrix(parameter)):
                is_decayed = not (is_norm or _NO_WEIGHT_DECAY.fullmatch(name))
                members.setdefault((scales.get(parameter, 1), is_decayed), []).append(parameter)
    return [
        {
            "params": parameters,
            "lr_scale": scale,
            "weight_decay": settings.weight_decay * is_decayed,
        }
        for (scale, is_decayed), parameters in members.items()
    ]


def learning_rate(settings: OptimSettings, step: int, progress: float) -> float:
    """Return the lr after `step` steps, at `progress` (from 0 to 1) through the run."""
    warmed = max(
        step / settings.warmup_steps if settings.warmup_steps else 1, progress / _MAX_WARMUP_SHARE
    )
    warmup = _WARMUP_START + (1 - _WARMUP_START) * min(warmed, 1)
    if settings.schedule == "cosine":
        return settings.lr * warmup * (1 + math.cos(math.pi * progress)) / 2
    return settings.lr * warmup * 0.1 ** sum(progress >= drop for drop in settings.drops)
