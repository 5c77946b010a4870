"""Running a module once on made-up input, to learn or check its shapes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def trial_run(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode without gradients, so that calls in the block change nothing."""
    modes = {own: own.training for own in module.modules()}
    for own in modes:
        own.training = False  # not `eval`, in which some LoRA layers merge their weights
    try:
        with torch.no_grad():
            yield
    finally:
        for own, was_training in modes.items():
            own.training = was_training
