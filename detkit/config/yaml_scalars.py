"""Undoes YAML's guesses at types where a key takes text: 007 is not 7, and `no` is not false."""

import logging
import re
from typing import Any

from detkit.config import dict_keys, presets, schema
from detkit.config.literals import text_value

log = logging.getLogger(__name__)

_NULLS = ("", "~", "null", "Null", "NULL")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:[\d_.]+)+)")


def as_typed(parsed: Any, verbatim: Any, source: str, key: str = "") -> Any:
    """Return the `parsed` value of `key`, with each piece of text as its file has it.

    `verbatim` is the same value with every scalar as text. Without a `key`, both are whole files.
    """
    known = schema.keys().get(dict_keys.split(key)[0])
    if key in ("defaults", "config", *presets.groups()) and not isinstance(parsed, dict):
        return _text(parsed, verbatim)
    if known and known.holds_text:
        is_switch = isinstance(parsed, bool) and isinstance(known.default, bool)
        return parsed if is_switch else _text(parsed, verbatim)
    if isinstance(parsed, dict) and isinstance(verbatim, dict):
        written, prefix = _merged(verbatim), key and f"{key}."
        return {
            name: as_typed(item, written.get(name), source, f"{prefix}{name}")
            for name, item in parsed.items()
        }
    if isinstance(parsed, list) and isinstance(verbatim, list):
        return [as_typed(*pair, source, key) for pair in zip(parsed, verbatim, strict=True)]
    if type(parsed) in (int, float) and _OCTAL_OR_BASE_60.fullmatch(str(verbatim)):
        log.warning(
            "%s: YAML reads %s in %s as the number %s. Put it in quotes if it is text.",
            *(source, verbatim, key, parsed),
        )
    return parsed


def _text(parsed: Any, verbatim: Any, is_item: bool = False) -> Any:
    if isinstance(parsed, list) and isinstance(verbatim, list):
        return [_text(*pair, is_item=True) for pair in zip(parsed, verbatim, strict=True)]
    if isinstance(parsed, dict) and isinstance(verbatim, dict):
        # A name such as `no` was parsed too, and so is not found in `parsed`.
        return {
            name: None if item in _NULLS else _text(parsed.get(name, item), item)
            for name, item in _merged(verbatim).items()
        }
    if parsed is None and not (is_item and verbatim):
        return None
    if not isinstance(verbatim, str):
        return parsed
    return text_value(verbatim) if is_item and isinstance(parsed, float) else verbatim


def _merged(mapping: dict[str, Any]) -> dict[str, Any]:
    """Apply a mapping's merge key, `<<`, which YAML's verbatim loader leaves alone."""
    bases = mapping.get("<<", [])
    merged: dict[str, Any] = {}
    for base in reversed(bases if isinstance(bases, list) else [bases]):
        merged |= _merged(base) if isinstance(base, dict) else {}
    return merged | {name: item for name, item in mapping.items() if name != "<<"}
