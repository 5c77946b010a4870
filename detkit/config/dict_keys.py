"""Overrides inside a dict-valued key, such as `model.backbone.custom.width`."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detkit.config.interpolation import Interpolation, Missing
from detkit.config.schema import Settings
from detkit.errors import InputError


def split(key: str) -> tuple[str, list[str]]:
    """Split `key` into a dict-valued config key and the path inside it; else return `key, []`."""
    for outer in _dict_keys():
        if key.startswith(f"{outer}.") and all(path := key[len(outer) + 1 :].split(".")):
            return outer, path
    return key, []


def merge(old: Any, new: Any, path: Sequence[str] = (), where: str = "") -> Any:
    """Return `old` with `new` merged in at `path`. `where` starts an error's message.

    Dicts merge recursively, as in Hydra. One that is empty or has a `_target_` replaces the old
    one, whose arguments were meant for another class.
    """
    if path:
        name, *rest = path
        if isinstance(old, list):
            if not (name.isdecimal() and int(name) < len(old)):
                raise InputError(f"{where}: '{name}' is no index of a list of {len(old)} entries.")
            index = int(name)
            return [*old[:index], merge(old[index], new, rest, where), *old[index + 1 :]]
        if not isinstance(old, Mapping | Missing | None):
            kind = "an interpolation" if isinstance(old, Interpolation) else "a single value"
            raise InputError(f"{where}: '{name}' cannot be set inside {kind}. Replace it whole.")
        entries = dict(old) if isinstance(old, Mapping) else {}
        return entries | {name: merge(entries.get(name), new, rest, where)}
    if isinstance(new, Missing) and old is not None:
        return old
    if isinstance(old, Mapping) and isinstance(new, Mapping) and new and "_target_" not in new:
        return {**old, **{name: merge(old.get(name), item) for name, item in new.items()}}
    return new


@functools.cache
def _dict_keys() -> list[str]:
    return list(_walk(Settings, ""))


def _walk(section: Any, prefix: str) -> Iterator[str]:
    for name, field in section.__pydantic_fields__.items():
        if dataclasses.is_dataclass(field.annotation):
            yield from _walk(field.annotation, f"{prefix}{name}.")
        elif _holds_dict(field.annotation):
            yield prefix + name


def _holds_dict(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin in (dict, Mapping) or any(map(_holds_dict, typing.get_args(annotation)))
