"""Downloads published weights into torch.hub's cache, which torchvision uses too."""

import http.client
import logging
import os
import socket
from pathlib import Path

import filelock
import torch

from detkit.checkpoint.zoo.published import PublishedWeights, file_digest
from detkit.errors import InputError, first_line
from detkit.utils.console import shows_progress_bars
from detkit.utils.files import replace_atomically

log = logging.getLogger(__name__)

MIRROR = "DETKIT_WEIGHTS_MIRROR"
_OFFLINE = "HF_HUB_OFFLINE"  # which stops the backbones' downloads too
_TIMEOUT_SECONDS = 10  # without receiving any data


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
                    _download(url, path, weights)
    except (OSError, ValueError, http.client.HTTPException) as error:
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


def _download(url: str, path: Path, weights: PublishedWeights) -> None:
    log.info("Downloading %s from %s. Licence: %s.", weights.name, url, weights.licence)
    with replace_atomically(path) as partial:
        # torch's downloader takes no timeout, and a firewall that drops packets would hang a run.
        previous = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_TIMEOUT_SECONDS)
        try:
            torch.hub.download_url_to_file(url, str(partial), progress=shows_progress_bars())
        finally:
            socket.setdefaulttimeout(previous)
        # torch's own hash check supports only SHA-256, and detectron2 publishes MD5.
        if not weights.matches(digest := file_digest(partial, weights.algorithm)):
            raise ValueError(
                f"the file is truncated or modified: its {weights.algorithm} starts with "
                f"{digest[: len(weights.digest)]}, not {weights.digest}"
            )
