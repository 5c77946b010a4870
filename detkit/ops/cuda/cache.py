"""Disk cache of compiled kernels and self-test verdicts. If it is unusable, only time is lost."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import filelock

from detkit.utils.files import replace_atomically

_LOCK_SECONDS = 300


def folder() -> Path:
    """Return the cache's folder: `detkit/cuda` under `XDG_CACHE_HOME` or `~/.cache`."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "detkit", "cuda")


def entry(kind: str, *key: object) -> Path:
    """Return the path of the entry for `key`, with `kind` as its suffix."""
    return folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"


def get_or_create(path: Path, make: Callable[[], bytes], refresh: bool = False) -> bytes:
    """Return the cached content of `path`, or call `make` and cache its result.

    `refresh` ignores an existing entry. If `make` raises, nothing is cached. Of several processes
    that start together, one creates the entry while the others wait.
    """
    if not refresh and (content := _read(path)) is not None:
        return content
    with contextlib.ExitStack() as stack:
        # Some file systems have no locks. Then each process creates the entry, which is safe.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS))
        if refresh or (content := _read(path)) is None:
            content = make()
            _write(path, content)
    return content


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read(path: Path) -> bytes | None:
    """Return the entry, or None if it is absent or corrupt: the driver does not validate code."""
    try:
        digest, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if digest == _digest(content) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError), replace_atomically(path, own_folder=True) as partial:
        partial.write_bytes(_digest(content) + b"\n" + content)
