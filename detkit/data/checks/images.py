"""Checks the image files against the annotation file: existence, size and EXIF orientation."""

from pathlib import Path

import numpy as np

from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.images.decoding import DamagedImage, Header, read_header, read_image
from detkit.structures import Size
from detkit.utils.console import track

_SAMPLE_SIZE = 2000  # in a larger set, the other headers are read only if these show a problem


def inspect_images(
    split: Split, label_extents: np.ndarray, decode: bool, problems: Problems
) -> dict[int, str]:
    """Correct `split.sizes` in place, and return the error of each unusable image by index.

    `label_extents` [N, 2] is the largest y and x of each image's labels. With `decode`, every image
    is decoded, which is the only way to detect a truncated file.
    """
    is_found = split.paths != ""
    unusable = {int(n): f"{split.names[n]} was not found" for n in np.flatnonzero(~is_found)}
    sampled = np.arange(len(split)) % (1 if decode else max(1, len(split) // _SAMPLE_SIZE)) == 0
    sampled |= split.sizes[:, 0] == 0
    for chosen in (sampled, ~sampled):
        is_clean = True
        for image in track(np.flatnonzero(chosen & is_found).tolist(), "Checking images"):
            path = Path(split.paths[image])
            try:
                header = read_header(path)
                if decode:
                    read_image(path, None, min_size=(32, 32))
            except DamagedImage as error:
                unusable[image], is_clean = str(error).rstrip("."), False
                continue
            listed = split.size_of(image)
            split.sizes[image], kind = choose_frame(header, listed, label_extents[image])
            if kind:
                is_clean = False
                sizes = "listed as {1}x{0}, is {3}x{2}".format(*listed, *header.size)
                problems.add(split.file, kind, [f"{split.names[image]}: {sizes}"])
        if is_clean:
            break
    return unusable


def choose_frame(
    header: Header, listed: Size, label_extents: np.ndarray
) -> tuple[Size, str | None]:
    """Return the image size that the labels refer to, and the problem kind, if any.

    `listed` is the size in the annotation file, or (0, 0) if it gives none.
    """

    def fits(size: Size) -> bool:
        return bool((label_extents <= 1.02 * np.array(size) + 1).all())

    displayed, stored = header.size, header.size[::-1]
    is_rotated = header.orientation >= 5 and displayed != stored
    unsure = "exif_unsure" if header.orientation != 1 else None
    if listed == (0, 0):
        if is_rotated and fits(displayed) != fits(stored):
            return (displayed, None) if fits(displayed) else (stored, "exif_ignored")
        return displayed, unsure
    if listed == displayed:
        return listed, None if is_rotated else unsure
    if listed == stored and is_rotated and (fits(listed) or not fits(displayed)):
        return listed, "exif_ignored"
    if fits(displayed) and (listed == stored or not fits(listed)):
        return displayed, "size_wrong"
    return listed, "size_scaled"


def skip_budget(images: int) -> int:
    """Return how many of `images` training images may be skipped as missing or damaged."""
    return min(max(3, images // 50), images // 3)
