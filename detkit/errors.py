"""The error for mistakes that the user can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the config, the data or a checkpoint. The message names the cause and the mend.

    The commands print it without a traceback and exit with status 2.
    """


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {abridge(choices, 12)}."


def abridge(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
