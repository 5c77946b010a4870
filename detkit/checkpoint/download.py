"""Fetches published weights into PyTorch's cache, where torchvision keeps its own too."""

import http.client
import logging
import os
import urllib.request
from pathlib import Path

import filelock
import torch

from detkit.checkpoint.published import Published, file_digest, new_hash
from detkit.console import Progress
from detkit.errors import InputError, first_line
from detkit.files import write_atomically

log = logging.getLogger(__name__)

MIRROR = "DETKIT_WEIGHTS_MIRROR"
_OFFLINE = "HF_HUB_OFFLINE"  # which stops the backbones' downloads too
_TIMEOUT_SECONDS = 10  # of silence
_CHUNK = 1 << 20


class Unavailable(InputError):
    """Published weights that could not be fetched."""


def fetch(weights: Published) -> Path:
    """The file in the cache, whole and with the right hash."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / weights.file_name
    try:
        if not _is_whole(path, weights):
            url = _source(weights)
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"):
                if not _is_whole(path, weights):  # another process may have come first
                    _download(url, path, weights)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(
            f"The weights {weights.name} could not be had: {first_line(error).rstrip('.')}.\n"
            f"Fetch {weights.url} by other means, and give its path in place of the name, or "
            f"save it as {path}."
        ) from None
    return path


def _is_whole(path: Path, weights: Published) -> bool:
    return path.is_file() and weights.matches(file_digest(path, weights.algorithm))


def _source(weights: Published) -> str:
    if mirror := os.environ.get(MIRROR):
        return f"{mirror.rstrip('/')}/{weights.file_name}"
    if os.environ.get(_OFFLINE, "").lower() in ("1", "true", "yes", "on"):
        raise ValueError(f"{_OFFLINE} forbids downloads")
    return weights.url


def _download(url: str, path: Path, weights: Published) -> None:
    log.info("Downloading %s from %s. Licence: %s.", weights.name, url, weights.licence)
    digest, done = new_hash(weights.algorithm), 0
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        write_atomically(path) as file,
        Progress("Downloading") as progress,
    ):
        size = int(response.headers.get("Content-Length") or 0)
        while chunk := _read(response):
            file.write(chunk)
            digest.update(chunk)
            done += len(chunk)
            progress.update(done / size if size else 0, f"{done >> 20} MB")
        if done < size:
            raise ValueError(f"the download ended after {done:,} of {size:,} bytes")
        if not weights.matches(digest.hexdigest()):
            raise ValueError(
                f"the file's {weights.algorithm} starts with "
                f"{digest.hexdigest()[: len(weights.digest)]}, not {weights.digest}"
            )


def _read(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read(_CHUNK)
    except OSError as error:  # which would be taken for a fault of the disk
        raise ValueError(f"the download broke off ({first_line(error)})") from None
