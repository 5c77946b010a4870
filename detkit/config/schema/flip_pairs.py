"""Flip pairs: the keypoints or classes that a reflection turns into each other."""

import re
import string
from collections.abc import Sequence

_OPPOSITE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_OTHER_LETTERS = set(string.ascii_lowercase) - {"l", "r"}


def split_words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words and numbers, at separators and in camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def has_side(name: str) -> bool:
    """Return whether `name` holds the word left or right."""
    return not {"left", "right"}.isdisjoint(split_words(name))


def find_flip_pairs(names: Sequence[str]) -> list[list[str]]:
    """Return the pairs of `names` that differ in left and right, or in L and R."""
    by_words = {split_words(name): name for name in names}
    return [
        [name, by_words[other]]
        for words, name in by_words.items()
        if (other := tuple(_OPPOSITE.get(word, word) for word in words)) in by_words
        and words < other
    ]


def find_class_pairs(names: Sequence[str]) -> list[list[str]]:
    """Return the flip pairs of classes. An L alone, or among other letters, is not a side."""
    known = set(map(split_words, names))

    def is_letter(words: tuple[str, ...]) -> bool:
        others = (tuple(c if w in ("l", "r") else w for w in words) for c in _OTHER_LETTERS)
        return len(words) == 1 or not known.isdisjoint(others)

    pairs = find_flip_pairs(names)
    return [pair for pair in pairs if has_side(pair[0]) or not is_letter(split_words(pair[0]))]


def flip_indices(names: Sequence[str], pairs: Sequence[Sequence[str]]) -> list[int]:
    """Return, for each of `names`, the index of its flip pair, or its own if it has none."""
    rows = {name: row for row, name in enumerate(names)}
    flipped = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
    return [rows.get(flipped.get(name, name), row) for row, name in enumerate(names)]
