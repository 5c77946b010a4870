"""Reads a user's YAML file."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detkit.config import schema
from detkit.errors import InputError, first_line
from detkit.utils.files import decode_text, read_bytes

_MAX_BYTES = 1 << 20
_MAX_NODES = 100_000


def read_user_file(path: Path) -> tuple[list[Any], dict[str, Any]]:
    """The entries of its `defaults` list, and its values by dotted key."""
    text = decode_text(read_bytes(path, _MAX_BYTES), path)
    try:
        verbatim = yaml.load(text, yaml.BaseLoader)  # every scalar as text
        if not isinstance(verbatim, dict):
            raise InputError(f"{path} must hold keys with values, such as 'seed: 1'.")
        _check_size(verbatim, path)
        config = OmegaConf.create(text)
        values = schema.flatten(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_escape = "escape" in str(error.problem)
        hint = " Put a path with backslashes in single quotes." if is_escape else ""
        raise InputError(f"{path}, line {line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from None

    # YAML would turn a folder called 2024_01 into the number 202401.
    for key, written in schema.flatten(verbatim).items():
        is_number = type(values.get(key)) in (int, float)
        if is_number and key in schema.keys() and schema.keys()[key].is_text:
            values[key] = written
    defaults = values.pop("defaults", None) or []
    defaults = defaults if isinstance(defaults, list) else [defaults]
    return [values.pop("config"), *defaults] if "config" in values else defaults, values


def _check_size(tree: Any, path: Path) -> None:
    """Aliases let a few lines stand for more values than memory holds."""
    waiting = [tree]
    for _ in range(_MAX_NODES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, dict | list):
            waiting.extend(node.values() if isinstance(node, dict) else node)
    raise InputError(f"{path} holds more than the limit of {_MAX_NODES:,} values.")
