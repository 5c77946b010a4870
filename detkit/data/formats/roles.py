"""Tells from a path which split it belongs to."""

import re
from pathlib import Path

ROLES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "minival"),
    "test": ("test", "testing"),
}


def words_of(path: Path) -> list[str]:
    """Return the lower-case words of a path, splitting camelCase too."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", str(path))
    return re.findall(r"[a-z]+", spaced.lower())


def role_of(path: Path) -> str | None:
    """Return the split that the file's name implies, or else its nearest folder's name."""
    for part in reversed(path.parts):
        words = words_of(Path(part))
        if roles := [role for word in words for role, names in ROLES.items() if word in names]:
            return "test" if {"test", "dev"} <= set(words) else roles[-1]  # COCO has a `test-dev`
    return None
