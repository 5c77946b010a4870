"""Downloads published weights into torch.hub's cache, which torchvision uses too."""

import contextlib
import http.client
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from detkit.checkpoint.zoo.published import PublishedWeights, file_digest
from detkit.errors import InputError, first_line
from detkit.utils.console import shows_progress_bars
from detkit.utils.files import replace_atomically
from detkit.utils.shared import shared

log = logging.getLogger(__name__)

MIRROR = "DETKIT_WEIGHTS_MIRROR"
_OFFLINE = "HF_HUB_OFFLINE"  # which stops the backbones' downloads too
_TIMEOUT_SECONDS = 10  # without receiving any data
_RETRY_SECONDS = (1, 3)
_FAILURES = (OSError, ValueError, http.client.HTTPException)


class DownloadError(InputError):
    """Published weights could not be downloaded."""


def fetch(weights: PublishedWeights) -> Path:
    """Return the cached file of `weights`. Download it first if it is missing or fails its hash."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / weights.file_name
    try:
        if not _is_cached(path, weights):
            url = _download_url(weights)
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"):
                if not _is_cached(path, weights):  # another process may have downloaded it
                    _download_with_retries(url, path, weights)
    except _FAILURES as error:
        raise DownloadError(
            f"The weights {weights.name} could not be downloaded: "
            f"{first_line(error).rstrip('.')}.\n"
            f"Download {weights.url} yourself, and either pass its path instead of the name or "
            f"save it as {path}."
        ) from None
    return path


def _is_cached(path: Path, weights: PublishedWeights) -> bool:
    return path.is_file() and weights.matches(file_digest(path, weights.algorithm))


def _download_url(weights: PublishedWeights) -> str:
    if mirror := os.environ.get(MIRROR):
        return f"{mirror.rstrip('/')}/{weights.file_name}"
    if os.environ.get(_OFFLINE, "").lower() in ("1", "true", "yes", "on"):
        raise ValueError(f"{_OFFLINE} forbids downloads")
    return weights.url


def _download_with_retries(url: str, path: Path, weights: PublishedWeights) -> None:
    log.info("Downloading %s from %s. Licence: %s.", weights.name, url, weights.licence)
    for wait in _RETRY_SECONDS:
        try:
            return _download(url, path, weights)
        except _FAILURES as error:
            log.info("That failed (%s). Trying again in %g s.", first_line(error), wait)
            time.sleep(wait)
    return _download(url, path, weights)


@shared
@contextlib.contextmanager
def _socket_timeout() -> Iterator[None]:
    # torch's downloader takes no timeout, and a firewall that drops packets would hang a run.
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous)


def _download(url: str, path: Path, weights: PublishedWeights) -> None:
    with replace_atomically(path) as partial:
        with _socket_timeout():
            torch.hub.download_url_to_file(url, str(partial), progress=shows_progress_bars())
        # torch's own hash check supports only SHA-256, and detectron2 publishes MD5.
        if not weights.matches(digest := file_digest(partial, weights.algorithm)):
            raise ValueError(
                f"the file is truncated or modified: its {weights.algorithm} starts with "
                f"{digest[: len(weights.digest)]}, not {weights.digest}"
            )
