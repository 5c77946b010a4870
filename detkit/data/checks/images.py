"""Compares the images on disk with what the annotation file says of them."""

from pathlib import Path

import numpy as np

from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.images.decoding import DamagedImage, Header, read_header, read_image
from detkit.structures import Size
from detkit.utils.console import track

_SAMPLE = 2000  # of a larger set, the other headers are read only if one of these is at fault


def inspect_images(
    split: Split, reach: np.ndarray, decode: bool, problems: Problems
) -> dict[int, str]:
    """Corrects `split.sizes`, and returns what is wrong with each image that cannot be used.

    `reach` [N, 2] is how far down and right each image's labels go. With `decode`, every image
    is decoded, which alone reveals a file that is cut off.
    """
    is_found = split.paths != ""
    unusable = {int(n): f"{split.names[n]} was not found" for n in np.flatnonzero(~is_found)}
    first = np.arange(len(split)) % (1 if decode else max(1, len(split) // _SAMPLE)) == 0
    first |= split.sizes[:, 0] == 0
    for chosen in (first, ~first):
        is_clean = True
        for image in track(np.flatnonzero(chosen & is_found).tolist(), "Checking images"):
            path = Path(split.paths[image])
            try:
                header = read_header(path)
                if decode:
                    read_image(path, None, enough=(32, 32))
            except DamagedImage as error:
                unusable[image], is_clean = str(error).rstrip("."), False
                continue
            listed = split.size_of(image)
            split.sizes[image], kind = choose_frame(header, listed, reach[image])
            if kind:
                is_clean = False
                sizes = "listed as {1}x{0}, is {3}x{2}".format(*listed, *header.size)
                problems.add(split.file, kind, [f"{split.names[image]}: {sizes}"])
        if is_clean:
            break
    return unusable


def choose_frame(header: Header, listed: Size, reach: np.ndarray) -> tuple[Size, str | None]:
    """The size that an image's labels refer to, and the kind of problem if there is one."""

    def fits(size: Size) -> bool:
        return bool((reach <= 1.02 * np.array(size) + 1).all())

    shown, stored = header.size, header.size[::-1]
    is_turned = header.orientation >= 5 and shown != stored
    unsure = "exif_unsure" if header.orientation != 1 else None
    if listed == (0, 0):
        if is_turned and fits(shown) != fits(stored):
            return (shown, None) if fits(shown) else (stored, "exif_ignored")
        return shown, unsure
    if listed == shown:
        return listed, None if is_turned else unsure
    if listed == stored and is_turned and (fits(listed) or not fits(shown)):
        return listed, "exif_ignored"
    if fits(shown) and (listed == stored or not fits(listed)):
        return shown, "size_wrong"
    return listed, "size_scaled"


def skip_budget(images: int) -> int:
    """How many training images may be missing or damaged before the set itself is in doubt."""
    return min(max(3, images // 50), images // 3)
