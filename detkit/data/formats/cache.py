"""The user's cache, for what has to be a file but is not one in the data, such as a zip's files."""

import hashlib
import os
from pathlib import Path

from detkit.errors import InputError


def cache_folder(key: str) -> Path:
    """Return the folder for `key` under `XDG_CACHE_HOME` or `~/.cache`, and create it.

    `key` stands for the content, such as its hash, so that an entry never goes stale.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:24]
    folder = root / "detkit" / "data" / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The cache {folder} cannot be created: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return folder
