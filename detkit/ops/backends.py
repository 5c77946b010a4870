"""Selection of the kernel backend for a device: native, else torchvision, else plain PyTorch."""

import functools
import logging
import os
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from detkit.errors import InputError, suggest
from detkit.ops import reference
from detkit.ops.contract import Backend

log = logging.getLogger(__name__)

ENV_VAR = "DETKIT_KERNELS"


class Choice(NamedTuple):
    """The backend that was selected for a device."""

    name: str
    kernels: Backend
    reasons: tuple[str, ...]  # why each faster backend was skipped


def cuda_loading() -> ModuleType:
    """Import and return `cuda.loading`. Raises OSError under ROCm or without `cuda-bindings`."""
    if torch.version.hip:
        raise OSError("they are written for NVIDIA GPUs")
    try:
        from detkit.ops.cuda import loading
    except ImportError as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise OSError(f"{error}; install the package cuda-bindings=={major}.*") from error
    return loading


def _native(device: torch.device) -> Backend:
    if device.type == "cuda":
        return cuda_loading().load(device.index, forced=os.environ.get(ENV_VAR) == "native")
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
    """Return the backend for `device`: the one in `DETKIT_KERNELS`, or the first that loads.

    The choice is cached, so a fallback warns once. Raises InputError if the variable names a
    backend that is unknown or cannot run.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _choose(device, os.environ.get(ENV_VAR) or "auto")


@functools.cache
def _choose(device: torch.device, requested: str) -> Choice:
    if requested != "auto" and requested not in _LOADERS:
        raise InputError(
            f"{ENV_VAR}={requested} is unknown. {suggest(requested, ['auto', *_LOADERS])}"
        )
    reasons: list[str] = []
    for name in _LOADERS if requested == "auto" else [requested]:
        try:
            kernels = _LOADERS[name](device)
        except OSError as error:
            reasons.append(f"The {name} kernels cannot run on {device}: {error}.")
            continue
        if reasons:
            log.warning("%s Using the %s kernels, which are slower.", " ".join(reasons), name)
        return Choice(name, kernels, tuple(reasons))
    raise InputError(f"{ENV_VAR}={requested} cannot be used. {reasons[0]}")
