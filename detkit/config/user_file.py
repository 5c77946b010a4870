"""Reads a user's YAML file, and leaves its interpolations for after composition."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detkit.config import presets, resolvers, schema
from detkit.config.interpolation import Interpolation, Missing, insert_after_openings, map_leaves
from detkit.config.yaml_scalars import as_typed
from detkit.errors import InputError, first_line
from detkit.utils.files import decode_text, read_bytes

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20
_MAX_NODES = 100_000
_MAX_CHARACTERS = 10_000_000
_ONE_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.]+)\s*\}")


def read_user_file(path: Path) -> tuple[list[Any], dict[str, Any]]:
    """Return the entries of the file's `defaults` list, and its values by dotted key.

    The values may hold `Interpolation` and `Missing`.
    """
    text = decode_text(read_bytes(path, _MAX_BYTES), path)
    try:
        verbatim = yaml.load(text, yaml.BaseLoader)  # every scalar as text
        if not isinstance(verbatim, dict):
            raise InputError(f"{path} must hold keys with values, such as 'seed: 1'.")
        resolvers.check_written(_scalars(verbatim, path), str(path))
        written = as_typed(OmegaConf.to_container(OmegaConf.create(text)), verbatim, str(path))
        with resolvers.registered(str(path), {}):
            config = OmegaConf.create(map_leaves(written, _metered))
            pairs = list(_read_section(written, config, "", str(path)))
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_escape = "escape" in str(error.problem)
        hint = " Put a path with backslashes in single quotes." if is_escape else ""
        raise InputError(f"{path}, line {line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        key = getattr(error, "full_key", None)
        where = f" at {key}" if key else ""
        raise InputError(f"{path} cannot be read{where}: {first_line(error)}") from None

    values = dict(pairs)
    for key in dict.fromkeys(key for key, value in pairs if value != values[key]):
        log.warning("%s sets %s twice, and the later value is used.", path, key)
    defaults = values.pop("defaults", None) or []
    defaults = defaults if isinstance(defaults, list) else [defaults]
    return [values.pop("config"), *defaults] if "config" in values else defaults, values


def _read_section(
    written: dict[str, Any], node: DictConfig, prefix: str, source: str
) -> Iterator[tuple[str, Any]]:
    """Yield a section's values by dotted key. `node` holds the same values, and resolves them."""
    for name, value in written.items():
        key = f"{prefix}{name}"
        is_interpolation = OmegaConf.is_interpolation(node, name)
        children = list(schema.select(schema.keys(), [key])) if key not in schema.keys() else []
        if isinstance(value, dict) and children:
            yield from _read_section(value, node[name], f"{key}.", source)
        elif is_interpolation and children:
            yield from _read_interpolated_section(value, node, name, key, source).items()
        elif key in ("defaults", "config", *presets.groups()) and value not in ("???", None):
            # These decide which files are composed, so they cannot wait for the result.
            yield from schema.flatten({key: _resolve_in_file(node, name)}).items()
        else:
            marked = map_leaves(value, lambda leaf: _mark(leaf, source))
            if "." in str(name) and is_interpolation and _resolves_in_file(node, name):
                # A relative reference counts from where the dotted key is written.
                text = insert_after_openings(value, ".", "." * name.count("."))
                marked = Interpolation(text, source)
            yield from schema.flatten({key: marked}).items()


def _read_interpolated_section(
    text: str, node: DictConfig, name: str, key: str, source: str
) -> Any:
    """Expand `test: ${data.val}` into one interpolation for each key of the section."""
    reference = _ONE_REFERENCE.fullmatch(text)
    if not reference or _resolves_in_file(node, name):
        values = schema.flatten({key: _resolve_in_file(node, name)})
        if not reference or key in values:
            return values
    else:
        values = schema.select(schema.keys(), [key])
    dots, target = reference.groups()
    if dots:
        target = ".".join([*key.split(".")[: -len(dots) - name.count(".")], target])
    return {own: Interpolation(f"${{{target}{own.removeprefix(key)}}}", source) for own in values}


def _metered(leaf: Any) -> Any:
    return resolvers.metered(leaf) if isinstance(leaf, str) and "${" in leaf else leaf


def _mark(leaf: Any, source: str) -> Any:
    if leaf == "???":
        return Missing(source)
    return Interpolation(leaf, source) if isinstance(leaf, str) and "${" in leaf else leaf


def _resolve_in_file(node: DictConfig, name: str) -> Any:
    value = node[name]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _resolves_in_file(node: DictConfig, name: str) -> bool:
    try:
        _resolve_in_file(node, name)
    except OmegaConfBaseException:
        return False
    return True


def _scalars(tree: Any, path: Path) -> list[str]:
    """Return the scalars of a file with its YAML aliases expanded, unless they are too many."""
    nodes, characters = [tree], 0
    for node in nodes:  # which grows
        if isinstance(node, str):
            characters += len(node)
        else:
            nodes.extend(node.values() if isinstance(node, dict) else node)
        if len(nodes) > _MAX_NODES or characters > _MAX_CHARACTERS:
            raise InputError(
                f"{path} holds more than the limit of {_MAX_NODES:,} values or "
                f"{_MAX_CHARACTERS:,} characters, with its aliases written out."
            )
    return [node for node in nodes if isinstance(node, str)]
