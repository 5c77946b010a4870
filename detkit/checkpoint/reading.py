"""Opens a checkpoint of any kind that detkit knows, without running anything in it."""

import pickle
from pathlib import Path
from typing import Any

import torch

from detkit.checkpoint.format import Checkpoint, from_content, is_own
from detkit.errors import InputError


def read_checkpoint(name: str | Path) -> Checkpoint:
    """A run's folder stands for its `best.pt`."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "best.pt"
    if not path.is_file():
        raise InputError(f"{path}: there is no such checkpoint.")
    content = _load(path)
    if not is_own(content):
        raise InputError(f"{path} is not a detkit checkpoint.")
    return from_content(content, path)


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is no checkpoint, or holds code besides its weights, which detkit never runs."
        ) from None
    except Exception:  # a damaged archive fails in many ways
        raise InputError(f"{path} is cut off or damaged. Copy or download it again.") from None
