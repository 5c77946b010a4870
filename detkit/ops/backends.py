"""Chooses the kernels for a device: ours, else torchvision's, else plain PyTorch."""

import functools
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from detkit.errors import InputError, suggest
from detkit.ops import reference
from detkit.ops.contract import Backend

log = logging.getLogger(__name__)

VARIABLE = "DETKIT_KERNELS"


class Choice(NamedTuple):
    name: str
    kernels: Backend


def _native(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise OSError(f"there are none for {device.type} devices")
    from detkit.ops.cpu import kernels, library

    library.load()
    return kernels


def _torchvision(device: torch.device) -> Backend:
    try:
        from detkit.ops import fallback
    except (ImportError, RuntimeError) as error:
        raise OSError(f"torchvision does not import: {error}") from error
    fallback.check_available()
    return fallback


# In order of preference. Each raises OSError, with the reason, if it cannot serve the device.
_LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "native": _native,
    "torchvision": _torchvision,
    "reference": lambda device: reference,
}


def choose(device: torch.device) -> Choice:
    return _choose(device, os.environ.get(VARIABLE) or "auto")


@functools.cache
def _choose(device: torch.device, wanted: str) -> Choice:
    if wanted != "auto" and wanted not in _LOADERS:
        raise InputError(f"{VARIABLE}={wanted} is unknown. {suggest(wanted, ['auto', *_LOADERS])}")
    reasons = []
    for name in _LOADERS if wanted == "auto" else [wanted]:
        try:
            kernels = _LOADERS[name](device)
        except OSError as error:
            reasons.append(f"The {name} kernels cannot run on {device}: {error}.")
            continue
        if reasons:
            log.warning("%s Using the %s kernels, which are slower.", " ".join(reasons), name)
        return Choice(name, kernels)
    raise InputError(f"{VARIABLE}={wanted} cannot be obeyed. {reasons[0]}")
