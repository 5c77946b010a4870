"""File helpers: reading with clear errors, detecting text encodings, and atomic writes."""

import codecs
import contextlib
import csv
import json
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from detkit.errors import InputError

log = logging.getLogger(__name__)

PARTIAL = ".detkit-*.partial"  # short and unique, whatever the final name and however many write


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded. As in a shell, `~name` stays if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises then)


def natural_order(name: str) -> str:
    """Return a key that sorts names by the values of their numbers: 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def stamp(path: Path) -> str:
    """Return a text that changes when the file does, and is empty if there is none."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's content. Raises InputError if it is unreadable or exceeds `max_bytes`."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is needed.")
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 20:,} MB.")
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def decode_text(data: bytes, path: str | Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a BOM. Raises InputError otherwise."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Guessing a legacy code page could silently change names.
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: byte {error.start:,} is not Unicode text. "
            "If the file is not corrupt, save it again as UTF-8."
        ) from None


def make_folder(path: Path) -> Path:
    """Create `path` and its parents, and return it. Raises InputError if that fails."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be created: {error.strerror}. Choose another output_dir."
        ) from None
    return path


def check_writable(folder: Path) -> None:
    """Raise InputError unless files can be written into `folder`, which is not created here."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"Nothing can be written into {folder}: {error.strerror}. Choose another output_dir."
        ) from None


@contextlib.contextmanager
def replace_atomically(path: Path, own_folder: bool = False, mark: str = "") -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and replaces `path` when the block ends.

    With `own_folder` it has the final name, in a temporary folder: for a library that stores the
    name in the file. `mark` starts the random part of the name. Raises OSError.
    """
    with contextlib.ExitStack() as stack:
        partial = path.with_name(PARTIAL.replace("*", mark + secrets.token_hex(6)))
        if own_folder:
            prefix, suffix = PARTIAL.split("*")
            folder = tempfile.TemporaryDirectory(suffix, prefix + mark, path.parent)
            partial = Path(stack.enter_context(folder), path.name)
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing. It keeps its old content until the new content is complete."""
    if path.match(PARTIAL):  # the caller is already replacing a file, and explains the errors
        with path.open("wb") as file:
            yield file
        return
    with (
        explain_write_errors(path),
        replace_atomically(path) as partial,
        partial.open("wb") as file,
    ):
        yield file


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an OS error from writing `path` inside the block into an InputError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save wraps the disk's error in one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"{path} could not be written: {cause.strerror or cause}. "
            "What was saved before is intact."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write `content` to `path` atomically, as JSON. NaN and infinity raise ValueError."""
    # ASCII, because pycocotools opens files in the locale's encoding.
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def write_json_stream(path: Path, content: Mapping[str, Any]) -> None:
    """Do as `write_json` does, with each value that is an iterator written as a list, in turn."""
    encode = json.JSONEncoder(allow_nan=False).encode
    with write_atomically(path) as file:
        for number, (key, value) in enumerate(content.items()):
            file.write(f"{', ' if number else '{'}{encode(key)}: ".encode())
            if not isinstance(value, Iterator):
                file.write(encode(value).encode())
                continue
            file.write(b"[")
            file.writelines(
                (", " * (at > 0) + encode(own)).encode() for at, own in enumerate(value)
            )
            file.write(b"]")
        file.write(b"}\n")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows` atomically as CSV, in which a spreadsheet takes no text for a formula."""
    with (
        write_atomically(path) as file,
        tempfile.TemporaryFile("w+", -1, "utf-8", "", errors="replace", dir=path.parent) as text,
    ):
        csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
        text.seek(0)
        # Without a byte-order mark, Excel misreads letters outside ASCII.
        file.write(b"" if all(map(str.isascii, text)) else codecs.BOM_UTF8)
        text.seek(0)
        file.writelines(line.encode() for line in text)


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str) or cell.removeprefix("-").replace(".", "", 1).isdecimal():
        return cell
    is_formula = cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell
