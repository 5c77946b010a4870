"""Results kept on disk between runs. A cache that cannot be used costs time and nothing else."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import filelock

from detkit.utils.files import replace_atomically

_LOCK_SECONDS = 300


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "detkit", "cuda")


def entry(kind: str, *key: object) -> Path:
    return folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"


def remembered(path: Path, make: Callable[[], bytes], renew: bool = False) -> bytes:
    """What `make` returned for this entry before, or returns now. If it raises, nothing is kept.

    Of several processes that start together, one makes the entry while the others wait.
    """
    if not renew and (content := _read(path)) is not None:
        return content
    with contextlib.ExitStack() as stack:
        # Some file systems have no locks. Then each process makes the entry, which is still safe.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS))
        if renew or (content := _read(path)) is None:
            content = make()
            _write(path, content)
    return content


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read(path: Path) -> bytes | None:
    """The driver trusts the code that it is given, so a damaged entry counts as none."""
    try:
        digest, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if digest == _digest(content) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError), replace_atomically(path, own_folder=True) as partial:
        partial.write_bytes(_digest(content) + b"\n" + content)
