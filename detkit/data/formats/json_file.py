"""Parses large JSON files, without ever holding all annotations as Python objects."""

import contextlib
import gc
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from detkit.errors import InputError, first_line
from detkit.utils.files import decode_text, read_bytes
from detkit.utils.shared import shared

MAX_FILE_BYTES = 16 << 30


class CocoFile(NamedTuple):
    """The top-level fields of a COCO annotation file."""

    images: list[Any]
    categories: list[Any]
    annotations: Iterable[Any]  # parsed lazily, and can be iterated only once
    info: Any


class _Lazy(msgspec.Struct):
    images: list[Any]
    categories: list[Any] = []
    annotations: list[msgspec.Raw] = []
    info: Any = None


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raise `InputError`, with the line and column, if it is invalid."""
    return _parse(read_bytes(path, MAX_FILE_BYTES), path)


def _parse(data: bytes, path: Path) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        pass  # Python's own parser is slower, but it accepts NaN and says where an error is.
    text = decode_text(data, path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        is_truncated = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        is_truncated |= error.pos > 0 and not text.rstrip().endswith(("}", "]"))
        fix = "It seems truncated; export or copy it again." if is_truncated else "Fix it there."
        position = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is not valid JSON: {error.msg} ({position}). {fix}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a COCO file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None


def read_coco_file(path: Path) -> CocoFile:
    """Parse a COCO file. Its annotations are decoded one at a time, where the file allows it."""
    data = read_bytes(path, MAX_FILE_BYTES)
    with contextlib.suppress(ValueError, RecursionError):
        lazy = msgspec.json.decode(data, type=_Lazy)
        return CocoFile(
            lazy.images, lazy.categories, _decode_each(lazy.annotations, path), lazy.info
        )

    content = _parse(data, path)
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(
            f"{path} is not a COCO data set, which is an object with 'images', 'annotations' and "
            "'categories', nor of another format that detkit reads. Export your labels as COCO."
        )
    parts = {name: content.get(name) or [] for name in ("images", "categories", "annotations")}
    for name, part in parts.items():
        if not isinstance(part, list):
            raise InputError(f"{path}: '{name}' must be a list.")
    return CocoFile(**parts, info=content.get("info"))


def _decode_each(entries: list[msgspec.Raw], path: Path) -> Iterator[Any]:
    decode = msgspec.json.Decoder().decode
    for entry in entries:
        try:
            yield decode(entry)
        except (ValueError, RecursionError):
            yield _parse(bytes(entry), path)


@shared
@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Disable the garbage collector inside the block.

    Parsing creates millions of objects and no cycles, so searching for cycles only costs time.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def as_number(value: Any) -> float:
    """Return a number, or a number as text, as a float. Anything else gives NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_id(value: Any) -> int | str | None:
    """Return an id in canonical form, so that 7, 7.0 and "7" are equal. None if it is unusable."""
    if isinstance(value, str):
        value = value.strip()
        if value.removeprefix("-").isdecimal() and len(value) < 40:
            return int(value)
        number = as_number(value) if value.endswith(".0") else math.nan
        return int(number) if number.is_integer() else value
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return int(value) if isinstance(value, int) else None
