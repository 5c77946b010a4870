"""Checks the image files against the annotation file: existence, size and EXIF orientation."""

import logging
from pathlib import Path

import numpy as np

from detkit.data.checks.frames import choose_frames
from detkit.data.checks.problems import Problems
from detkit.data.checks.repairs import RawSplit
from detkit.images.decoding import DamagedImage, read_header, verify
from detkit.images.plain_headers import plain_size
from detkit.utils.console import track

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 2000  # in a larger set, the other headers are read only if these show a problem


def inspect_images(
    raw: RawSplit, decode: bool, rotation: str, problems: Problems
) -> dict[int, str]:
    """Correct `raw.split.sizes`, and return the error of each unusable image by index.

    With `decode`, every image is decoded, which is the only way to detect a truncated file.
    `rotation` is `data.exif_rotation`.
    """
    split = raw.split
    is_found = split.paths != ""
    unusable = {int(n): f"{split.names[n]} was not found" for n in np.flatnonzero(~is_found)}
    sampled = np.arange(len(split)) % (1 if decode else max(1, len(split) // _SAMPLE_SIZE)) == 0
    if not sampled.all():
        sampled |= (split.sizes[:, 0] == 0) | (raw.count_misfits(split.sizes) > 0)
    shown, orientations = np.zeros_like(split.sizes), np.ones(len(split), np.int64)
    for chosen in (sampled & is_found, ~sampled & is_found):
        for image in track(np.flatnonzero(chosen).tolist(), "Checking images"):
            if raw.in_fractions and not decode and (size := plain_size(split.paths[image])):
                shown[image] = size
                continue
            path = Path(split.paths[image])
            try:
                header = read_header(path)
                if decode:
                    verify(path)
                shown[image], orientations[image] = header.size, header.orientation
            except DamagedImage as error:
                unusable[image] = str(error).rstrip(".")
        is_sound = (shown == split.sizes).all(1) | ((split.sizes[:, 0] == 0) & (shown[:, 0] > 0))
        if (rest := is_found & ~sampled).any() and (is_sound & (orientations == 1))[chosen].all():
            if not shown[rest].any():
                text = "%s: %d images are as listed, so the other %d are not checked in advance."
                log.info(text, split.file, chosen.sum(), rest.sum())
            break
    choose_frames(raw, shown, orientations, rotation, problems)
    return unusable


def skip_budget(images: int) -> int:
    """Return how many of `images` training images may be skipped as missing or damaged."""
    return min(max(3, images // 50), images // 3)
