"""Reading text as people save it, and writing files that are whole or not there."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from detkit.errors import InputError

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"


def read_bytes(path: Path, most: int) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is needed.")
        if path.stat().st_size > most:
            raise InputError(f"{path} is larger than the limit of {most >> 20:,} MB.")
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def decode_text(data: bytes, path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Any guess at a legacy code page could change names without notice.
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: byte {error.start:,} is not Unicode text. "
            "If the file is whole, save it again as UTF-8."
        ) from None


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be made: {error.strerror}. Choose another output_dir."
        ) from None
    return path


@contextlib.contextmanager
def replace_atomically(path: Path, own_folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has ended and it is on the disk.

    With `own_folder` it has the final name, in a temporary folder: for a library that stores the
    name in the file, or for writers that no lock keeps apart. Raises OSError.
    """
    with contextlib.ExitStack() as stack:
        partial = path.with_name(path.name + PARTIAL_SUFFIX)
        if own_folder:
            folder = tempfile.TemporaryDirectory(PARTIAL_SUFFIX, dir=path.parent)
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
    with (
        explain_write_errors(path),
        replace_atomically(path) as partial,
        partial.open("wb") as file,
    ):
        yield file


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save wraps the disk's error in one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"{path} could not be written: {cause.strerror or cause}. "
            "What was saved before is whole."
        ) from error


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    # ASCII, because pycocotools opens files in the locale's encoding.
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def walk(root: Path, depth: int) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, in order, without hidden ones and without detkit's own runs."""
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        is_run = folder != root and "log.jsonl" in files and "config.yaml" in files
        deeper = not is_run and len(folder.parts) - len(root.parts) < depth
        folders[:] = sorted(f for f in folders if deeper and not f.startswith((".", "__MACOSX")))
        if not is_run:
            yield folder, sorted(file for file in files if not file.startswith("."))
