"""`InputError`, and helpers for wording error messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the config, the data or a checkpoint. The message names the cause and the fix.

    The commands print it without a traceback and exit with status 2.
    """


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether Python, or torch on any device, raised `error` for lack of memory."""
    signs = ("out of memory", "can't allocate memory")
    is_from_torch = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_from_torch or isinstance(error, MemoryError)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or else lists the choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {abridge(choices, 12)}."


def abridge(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and say how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - max_items} more" if len(words) > max_items else ""
    return ", ".join(words[:max_items]) + rest


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, cut to 200 characters, or its type's name."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
