"""Recognises a labelling tool's files by their ends, and reads the values in them strictly."""

import collections
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from detkit.data.checks.problems import declare
from detkit.data.classes import as_text
from detkit.data.formats.base import Listing, Tree
from detkit.data.formats.json_file import as_number
from detkit.data.formats.roles import role_of
from detkit.data.masks import MAX_COORDINATE
from detkit.errors import InputError
from detkit.structures import Size

T = TypeVar("T")
Test = Callable[[bytes], object]  # takes a file's two ends, in lower case

FOREIGN = declare("file_foreign", "warning", "files among the labels are something else; not read")

_END_BYTES = 1 << 15
_SAMPLE_SIZE = 16  # files looked into, to tell that a folder holds none of a format
_MAX_ERRORS = 10
_WHOLE = re.compile(rb"[{\[<].*[}\]>]|[^{\[<].*", re.DOTALL)  # JSON or XML that ends, or other text


def _ends_of(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            head = stream.read(_END_BYTES)
            stream.seek(max(stream.seek(0, os.SEEK_END) - _END_BYTES, len(head)))
            ends = head + stream.read()
    except OSError:
        return b""
    return ends.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()


def files_beside_matches(files: Iterable[Path], test: Test) -> list[Path]:
    """Return all `files` of each folder in which a sample holds one that passes `test`.

    For a format with a file for each image, whose damaged files must be reported too.
    """
    folders = collections.defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return [
        file
        for group in folders.values()
        if any(test(_ends_of(own)) for own in group[:: max(1, len(group) // _SAMPLE_SIZE)])
        for file in group
    ]


def matching_files(files: list[Path], test: Test) -> list[Path]:
    """Return the `files` that pass `test`, and those cut short that seem to be further splits."""
    found = {file for file in files_beside_matches(files, test) if test(_ends_of(file))}
    names = {file.name for file in found}
    alike = (own for own in files if found and (own.name in names or role_of(Path(own.name))))
    cut = {own for own in alike if not _WHOLE.fullmatch(_ends_of(own).rstrip())}
    return sorted(found | cut)


def listings_by_name(tree: Tree, files: Iterable[Path]) -> list[Listing]:
    """Group files that each label many images into splits, by their own names or their folders'."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[role_of(file.relative_to(tree.folder))].append(file)
    return [Listing(role, Path(os.path.commonpath(own)), own) for role, own in groups.items()]


def parse_each(files: Iterable[Path], parse: Callable[[Path], T]) -> Iterator[tuple[Path, T]]:
    """Yield each file with its content. Then raise one `InputError` that names the damaged ones."""
    errors = []
    for file in files:
        try:
            content = parse(file)
        except InputError as error:
            errors.append(str(error))
        else:
            yield file, content
    if errors:
        rest = len(errors) - _MAX_ERRORS
        more = [f"{rest:,} more files are damaged."] if rest > 0 else []
        raise InputError("\n".join(errors[:_MAX_ERRORS] + more))


def fields_of(value: Any) -> dict[str, Any]:
    """Return a JSON object with its keys in lower case. Anything else gives an empty one."""
    return {key.lower(): own for key, own in value.items()} if isinstance(value, dict) else {}


def items_of(value: Any) -> list[Any]:
    """Return a JSON list. Null gives an empty one, and any other value a list of itself."""
    return value if isinstance(value, list) else [] if value is None else [value]


def text_of(value: Any) -> str:
    """Return a name, which may be written as a number, as text. Anything else gives ""."""
    return as_text(value).strip() if isinstance(value, str | int | float) else ""


def is_true(value: Any) -> bool:
    """Return whether a flag is set, however it is spelt."""
    return text_of(value).lower() in ("1", "1.0", "true", "yes")


def number(value: Any, name: str = "a coordinate") -> float:
    """Return a coordinate as a float. Raises ValueError, with its `name`, unless it is one."""
    if abs(result := as_number(value)) <= MAX_COORDINATE:
        return result
    if value is None or value == "":
        raise ValueError(f"{name} is missing")
    raise ValueError(f"{name} is {value!r:.40}, not a number within ±{MAX_COORDINATE:,.0f}")


def numbers(get: Callable[[str], Any], names: str) -> list[float]:
    """Return the coordinates that `get` gives for `names`, which are separated by spaces."""
    return [number(get(name), name) for name in names.split()]


def size_of(height: Any, width: Any) -> Size | None:
    """Return an image's listed size, or None if it is missing or a placeholder such as 0 x 0."""
    sides = as_number(height), as_number(width)
    is_real = all(1 <= side < 1 << 31 for side in sides) and max(sides) > 1
    return (round(sides[0]), round(sides[1])) if is_real else None
