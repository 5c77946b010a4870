"""The user's cache, for what has to be a file but is not one in the data, such as a zip's files."""

import hashlib
import os
from pathlib import Path

from detkit.errors import InputError
from detkit.utils.files import user_path


def _root() -> Path:
    home = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.abspath(home), "detkit", "data")  # noqa: PTH100 (it keeps links)


def is_cached(path: str | Path) -> bool:
    """Return whether `path` lies in the cache, as the files of a zip do."""
    return os.path.abspath(path).startswith(f"{_root()}{os.sep}")  # noqa: PTH100


def cache_folder(key: str) -> Path:
    """Return the folder for `key` under `XDG_CACHE_HOME` or `~/.cache`, and create it.

    `key` stands for the content, such as its hash, so that an entry never goes stale.
    """
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:24]
    folder = _root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The cache {folder} cannot be created: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return folder
