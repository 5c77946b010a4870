"""Expands the values of `-m` arguments, such as `1e-3,3e-3` and `range(0,3)`."""

import itertools
import math
import random
import re
from collections.abc import Iterable
from typing import Any

from detkit.config import presets
from detkit.config.arguments import (
    SOURCE,
    holds_text,
    parse_override,
    parse_value,
    split_arguments,
    takes_text,
)
from detkit.config.interpolation import is_existing_path
from detkit.config.literals import split_at_commas
from detkit.errors import InputError, first_line

MAX_JOBS = 1000

_NEVER_SWEPT = ("output_dir", "resume", "overwrite")
_FUNCTION = re.compile(r"(range|glob|interval|sort|shuffle|tag)\(.*\)")


def expand_arguments(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """Return each key's values. Refuses more than `MAX_JOBS` combinations."""
    choices = {key: _expand(key, text) for key, text in split_arguments(arguments)}
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        swept = ", ".join(key for key, values in choices.items() if len(values) > 1)
        raise InputError(
            f"{SOURCE}: the sweep over {swept} has more jobs than the limit of {MAX_JOBS:,}. "
            "Split it into several."
        )
    return choices


def _expand(key: str, text: str) -> list[Any]:
    if key in _NEVER_SWEPT:
        if key != "output_dir" and "," in text:
            raise InputError(f"{SOURCE}: {key} holds for the whole sweep, so it takes one value.")
        return [parse_value(key, text)]
    if (takes_text(key) or holds_text(key)) and not _FUNCTION.fullmatch(text):
        return [parse_value(key, part) for part in _split_text(text)]
    override = parse_override(text)
    if override is None:  # paths inside a dict; `parse_value` refuses anything else
        parts = [text] if _FUNCTION.fullmatch(text) else _split_text(text)
        return [parse_value(key, part) for part in parts]
    if not override.is_sweep_override():
        return [parse_value(key, text)]
    values = [parse_value(key, part) for part in _enumerate(key, text, override)]
    if not values:
        raise InputError(f"{SOURCE}: {key}={text} gives no values.")
    return values


def _enumerate(key: str, text: str, override: Any) -> list[str]:
    """Return the values of a sweep in Hydra's grammar as text, but at most `MAX_JOBS` + 1."""
    from hydra.core.override_parser.types import Glob
    from hydra.errors import HydraException

    sweep = override.value()
    if isinstance(sweep, Glob):
        if key not in ("config", *presets.groups()):
            raise InputError(f"{SOURCE}: {key}={text}: glob() takes only presets and groups.")
        return sweep.filter(presets.names("" if key == "config" else key))
    if not override.is_discrete_sweep():
        raise InputError(f"{SOURCE}: {key}={text} has no list of values. Use range() or a,b,c.")
    is_shuffled, sweep.shuffle = sweep.shuffle, False  # Hydra would list a range of any length
    try:
        parts = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except (HydraException, ValueError, ArithmeticError) as error:
        raise InputError(f"{SOURCE}: {key}={text} is invalid: {first_line(error)}.") from None
    return random.Random().sample(parts, len(parts)) if is_shuffled else parts


def _split_text(text: str) -> list[str]:
    """Split `a,b` or `choice(a,b)`, unless the commas are part of an existing path."""
    if "," in text and is_existing_path(text, text.rindex(",")):
        return [text]
    if choice := re.fullmatch(r"choice\((.*)\)", text):
        text = choice[1]
    parts = list(split_at_commas(text))
    parts = [part.strip() for part in parts] if len(parts) > 1 else parts
    return [part if part[:1] in "'\"[{" else part.replace("\\,", ",") for part in parts]
