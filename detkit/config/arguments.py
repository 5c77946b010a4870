"""`key=value` arguments. Text is taken letter for letter, so that a path needs no inner quotes."""

from collections.abc import Iterable
from typing import Any

from detkit.config import schema
from detkit.errors import InputError

SOURCE = "Command line"

_WORDS = {"null": None, "true": True, "false": False}


def parse_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    values = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        key = key.lstrip("+")  # Hydra's users type it out of habit
        if key in ("--local-rank", "--local_rank"):  # from torch.distributed.launch
            continue
        if not equals or key.startswith("-"):
            word = key.lstrip("-").replace("-", "_")
            example = word if word in schema.keys() or word == "config" else "key"
            raise InputError(
                f"{SOURCE}: '{argument}' is not of the form {example}=value. See --help."
            )
        known = schema.keys().get(key)
        values[key] = _text(key, text) if known is None or known.is_text else _parse(key, text)
    return values


def _text(key: str, text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if not text:
        raise InputError(f"{SOURCE}: {key}= has no value.")
    is_switch = key in schema.keys() and isinstance(schema.keys()[key].default, bool)
    return _WORDS.get(text.lower(), text) if is_switch or text == "null" else text


def _parse(key: str, text: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except HydraException:
        override = None
    if override is None or override.is_sweep_override():
        raise InputError(
            f"{SOURCE}: the value in {key}={text} cannot be read. A list is written [0.5,1,2], "
            "in quotes if your shell needs them."
        )
    return override.value()
