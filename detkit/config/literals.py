"""Lists and dicts on the command line whose items are any text, which Hydra's grammar refuses."""

import re
from collections.abc import Callable, Iterator
from typing import Any

_MAX_DEPTH = 20
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.0")


def text_value(text: str) -> str | float:
    """Return an item of a list of names. 2.0 stays a number, as an attribute's value equals 2."""
    return float(text) if _WHOLE_FLOAT.fullmatch(text) else text


def parse_nested(text: str, parse_item: Callable[[str, bool], Any], depth: int = 0) -> Any:
    """Parse `[a,b]` or `{name:a}`, nested or not. Raises ValueError if it is neither.

    `parse_item` gets the text of each scalar, and whether that is a dict's value.
    """
    brackets = text[:1] + text[-1:]
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {_MAX_DEPTH}")
    if len(_items(text)) > 1 or brackets not in ("[]", "{}"):
        raise ValueError("text follows the closing bracket")

    def parse(item: str, in_dict: bool = False) -> Any:
        if item[:1] + item[-1:] in ("[]", "{}"):
            return parse_nested(item, parse_item, depth + 1)
        if not item:
            raise ValueError("an item is empty")
        return parse_item(item, in_dict)

    items = _items(text[1:-1]) if text[1:-1].strip() else []
    if brackets == "[]":
        return [parse(item) for item in items]
    pairs = (item.partition(":") for item in items)
    return {name.strip(): parse(value.strip(), in_dict=True) for name, _, value in pairs}


def _items(text: str) -> list[str]:
    return [item.strip() for item in split_at_commas(text, strict=True)]


def split_at_commas(text: str, strict: bool = False) -> Iterator[str]:
    """Split at each comma that is not quoted, in brackets or after a backslash.

    If `strict`, a quote or a bracket that is left open raises ValueError.
    """
    start, depth, quote, previous = 0, 0, "", ","
    for index, character in enumerate(text):
        if previous == "\\":
            character = "escaped"
        elif quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and previous in (",", "[", "{", ":"):
            quote = character  # elsewhere it is an apostrophe
        elif character == "," and not depth:
            yield text[start:index]
            start = index + 1
        else:
            depth = max(0, depth + (character in "([{") - (character in ")]}"))
        previous = previous if character == " " else character
    if strict and (quote or depth):
        raise ValueError("a quote or a bracket is not closed")
    yield text[start:]
