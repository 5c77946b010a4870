"""Finds a font that has the letters of a class name."""

import contextlib
import functools
import logging
import os

from PIL import ImageFont

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Of Linux, macOS and Windows. Pillow's own font has few letters beyond Latin.
_NAMES = (
    *("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSans-Regular.ttf"),
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf"),
    *("FreeSerif.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "tahoma.ttf"),
)
_NO_LETTER = "\U0010fffe"  # draws a font's sign for a missing letter
_PROBE_SIZE = 24


def choose_font(text: str, label: int, size: int) -> tuple[str, Font]:
    """Return `text` and a font that can draw it.

    If none can, the words that would be empty boxes are replaced by the class's number.
    """
    for name in _installed():
        if all(_has_letter(name, letter) for letter in text):
            return text, _load(name, size)
    name = _installed()[0]
    missing = [word for word in text.split() if not all(_has_letter(name, c) for c in word)]
    _warn(" ".join(missing), label)
    kept = [word for word in text.split() if word not in missing]
    return " ".join([f"#{label}", *kept]), _load(name, size)


@functools.cache
def _warn(words: str, label: int) -> None:
    log.warning(
        "No installed font can draw '%s', so pictures show #%d. Try Noto Sans CJK.",
        *(words, label),
    )


@functools.cache
def _installed() -> list[str]:
    """Return the paths of the fonts that are found, and last "" for Pillow's own."""
    paths = []
    for name in _NAMES:
        with contextlib.suppress(OSError):
            paths.append(str(os.fsdecode(ImageFont.truetype(name).path)))  # type: ignore[arg-type]
    return [*paths, ""]


@functools.cache
def _load(path: str, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@functools.cache
def _has_letter(path: str, letter: str) -> bool:
    font = _load(path, _PROBE_SIZE)
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
