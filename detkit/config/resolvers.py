"""detkit's OmegaConf resolvers, and the limits on the work that interpolation may take."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from detkit.config.presets import GLOBALS_LOCK
from detkit.errors import InputError

OPENING = re.compile(r"(\\*)\$\{")  # an odd number of backslashes escapes it
PREFIX = "detkit."

MAX_OPENINGS = 50  # in one value
MAX_WRITTEN = 20_000  # characters of the values that hold any
MAX_STEPS = 1_000
MAX_RESOLVED = 1_000_000  # characters

_CHARACTERS_A_STEP = 50  # a longer expression counts as several steps, as it is slower to parse


def check_written(texts: list[str], where: str) -> None:
    """Refuse values that OmegaConf's parser would take too long over."""
    texts = [text for text in texts if "${" in text]
    if sum(map(len, texts)) > MAX_WRITTEN:
        raise InputError(
            f"{where} has more than the limit of {MAX_WRITTEN:,} characters with ${{...}}."
        )
    if any(text.count("${") > MAX_OPENINGS for text in texts):
        raise InputError(f"{where} has more than the limit of {MAX_OPENINGS} ${{...}} in a value.")


def closing_brace(text: str, start: int) -> int | None:
    """Return the index after the brace that closes one opened just before `start`."""
    depth = 1
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return index + 1
    return None


def metered(text: str) -> str:
    """Wrap each outermost interpolation in `text`, so that `registered` counts its uses."""
    from omegaconf import grammar_parser

    parts, position = [], 0
    for part in grammar_parser.parse(text).text().getChildren():
        if hasattr(part, "interpolationNode"):
            start, end = part.start.start, part.stop.stop + 1
            steps = 1 + (end - start) // _CHARACTERS_A_STEP
            parts += [text[position:start], f"${{{PREFIX}meter:{steps},{text[start:end]}}}"]
            position = end
    return "".join(parts) + text[position:]


@contextlib.contextmanager
def registered(where: str, resolvers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Register `resolvers` under `PREFIX` inside the block, with the meter that `metered` calls.

    OmegaConf resolves a key again at each use, so a few lines can ask for exponential work.
    """
    from omegaconf import OmegaConf

    steps = characters = 0

    def check() -> None:
        if steps > MAX_STEPS or characters > MAX_RESOLVED:
            raise InputError(
                f"{where}: the interpolations expand past the limit of {MAX_STEPS:,} references "
                f"or {MAX_RESOLVED:,} characters. Write the values out."
            ) from None

    def meter(cost: int, value: Any) -> Any:
        nonlocal steps, characters
        steps, characters = steps + cost, characters + len(str(value))
        check()
        return value

    resolvers = {**resolvers, "meter": meter}
    with GLOBALS_LOCK:
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(PREFIX + name, resolver, replace=True)
        try:
            yield
        finally:
            for name in resolvers:
                OmegaConf.clear_resolver(PREFIX + name)
            check()  # OmegaConf rewrites a resolver's error, and may swallow it
