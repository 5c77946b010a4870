"""The optimiser and the learning-rate schedule."""

import math

import torch
from torch import nn

from detkit.settings import OptimSettings

_WARMUP_START = 1e-3
_LONGEST_WARMUP = 0.1  # of the run


def make_optimizer(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """Fused, which is faster and lets a step be skipped on the device."""
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for module in model.modules():
        is_norm = "Norm" in type(module).__name__
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad:
                (exempt if is_norm else decayed).append(parameter)
    groups = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    common = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), **common)  # type: ignore[arg-type]
    optimizer = torch.optim.SGD(groups, momentum=settings.momentum, **common)  # type: ignore[arg-type]
    # If the first step were skipped, SGD would go on with buffers that it never filled.
    for parameter in decayed + exempt if settings.momentum else []:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(settings: OptimSettings, step: int, progress: float) -> float:
    """The rate after `step` steps, with `progress` of the run (from 0 to 1) behind it."""
    warmed = max(
        step / settings.warmup_steps if settings.warmup_steps else 1, progress / _LONGEST_WARMUP
    )
    warmup = _WARMUP_START + (1 - _WARMUP_START) * min(warmed, 1)
    if settings.schedule == "cosine":
        return settings.lr * warmup * (1 + math.cos(math.pi * progress)) / 2
    return settings.lr * warmup * 0.1 ** sum(progress >= drop for drop in settings.drops)
