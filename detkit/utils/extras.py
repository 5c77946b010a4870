"""Imports the libraries that only some users need."""

import importlib
from types import ModuleType

from detkit.errors import InputError, first_line


def import_extra(module: str, extra: str, purpose: str, packages: str = "") -> ModuleType:
    """Import `module`, or raise an `InputError` that names detkit's `extra` and its `packages`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package {module} ({first_line(error)}). Install detkit's "
            f"`{extra}` extra, or run: pip install {packages or module}"
        ) from None
