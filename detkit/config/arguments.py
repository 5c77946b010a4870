"""Parses `key=value` arguments. Text is taken literally, so that a path needs no inner quotes."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from detkit.config import dict_keys, presets, schema
from detkit.config.literals import parse_nested, text_value
from detkit.errors import InputError

SOURCE = "Command line"

_WORDS = {"null": None, "true": True, "false": False}
_SWEEP_HINT = "To run once with each value, add -m."
_LIST_HINT = "A list is written [0.5,1,2], or [cat,'a, b'] if a name has a comma."


def parse_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    """Return the value of each `key=value` argument, by dotted key."""
    return {key: parse_value(key, text) for key, text in split_arguments(arguments)}


def split_arguments(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the key and the unparsed value of each argument."""
    for argument in arguments:
        key, equals, text = argument.partition("=")
        key = key.lstrip("+")  # Hydra needs it for a new key; here it makes no difference
        if key in ("--local-rank", "--local_rank"):  # from torch.distributed.launch
            continue
        if not equals or key.startswith("-"):
            word = key.lstrip("-").replace("-", "_")
            example = word if word in schema.keys() or word == "config" else "key"
            raise InputError(
                f"{SOURCE}: '{argument}' is not of the form {example}=value. See --help."
            )
        yield key, text


def takes_text(key: str) -> bool:
    """Return whether the value of `key` is literal text, and not in Hydra's grammar."""
    known = schema.keys().get(key)
    return known.is_text if known else not dict_keys.split(key)[1]


def holds_text(key: str) -> bool:
    """Return whether every scalar in the value of `key` is text, however it looks."""
    known = schema.keys().get(dict_keys.split(key)[0])
    return bool(known and known.holds_text)


def parse_value(key: str, text: str) -> Any:
    """Return the one value that `text` gives `key`."""
    if takes_text(key) and not _is_list_of_roots(key, text):
        return _parse_text(key, text)
    is_nested = text.startswith(("[", "{"))
    override = parse_override(text)
    if override is not None and override.is_sweep_override():
        raise InputError(f"{SOURCE}: {key}={text} is not one value. {_SWEEP_HINT} {_LIST_HINT}")
    if override is not None and not (holds_text(key) and is_nested):
        return override.value()
    if not is_nested and (key not in schema.keys() or text.startswith("${")):
        return text  # a path inside a dict, or a nested interpolation
    try:
        return parse_nested(text, _parse_name if holds_text(key) else _parse_item)
    except ValueError as error:
        cause = f": {error}" if is_nested else ""
        raise InputError(
            f"{SOURCE}: {key}={text[:200]} is not one value{cause}. {_LIST_HINT}"
        ) from None


def _is_list_of_roots(key: str, text: str) -> bool:
    is_list = key == "data.root" and text.startswith("[") and text.endswith("]")
    return is_list and not os.path.exists(text)  # noqa: PTH110 (it accepts overlong names)


def _parse_item(text: str, in_dict: bool = False) -> Any:
    """Return a scalar as Hydra reads it, or else as text."""
    override = parse_override(text)
    if override is None or override.is_sweep_override():
        return text.replace("\\,", ",")
    return override.value()


def _parse_name(text: str, in_dict: bool) -> Any:
    """Return a scalar as it was typed, less its quotes and escapes."""
    if text[0] in "'\"" or "\\" in text or (in_dict and text.lower() == "null"):
        return _parse_item(text)
    return text_value(text)


def parse_override(text: str) -> Any:
    """Return Hydra's `Override` for the value `text`, or None if its grammar rejects it."""
    from hydra.errors import HydraException

    try:
        return _parser().parse_overrides([f"key={text}"])[0]
    except (HydraException, RecursionError, ValueError):
        return None


@functools.cache
def _parser() -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return OverridesParser.create()


def _parse_text(key: str, text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if not text:
        raise InputError(f"{SOURCE}: {key}= has no value.")
    if "," in text and key in ("config", *presets.groups()):
        files = (os.path.expanduser(text + suffix) for suffix in ("", ".yaml", ".yml"))  # noqa: PTH111
        if not any(map(os.path.isfile, files)):
            raise InputError(f"{SOURCE}: {key}={text} is no option and no file. {_SWEEP_HINT}")
    is_switch = key in schema.keys() and schema.keys()[key].is_flag
    return _WORDS.get(text.lower(), text) if is_switch or text == "null" else text
