"""Names and copies the images of a data set that is written anew."""

import collections
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import tifffile

from detkit.data.checks.problems import declare
from detkit.data.formats.image_index import path_parts
from detkit.data.split import Split
from detkit.images.decoding import read_header, read_image, read_raster
from detkit.images.orientation import StoredSize
from detkit.images.parts import ImagePart

RESAVED = declare(
    "image_resaved", "repair", "images are frames, or labelled without their EXIF rotation; resaved"
)
RENAMED = declare("image_renamed", "repair", "images share their name with another; renamed")
_MAX_STEM = 60  # characters, of up to four bytes each


def resaved_suffix(split: Split, image: int) -> str:
    """Return the suffix under which an image must be saved anew, or "" if a copy will do."""
    if not (path := split.paths[image]):
        return ""
    if ImagePart.parse(path) != ImagePart(Path(path)):
        return ".tif"
    header, size = read_header(Path(path)), split.size_of(image)
    is_swapped = (size[0] - size[1]) * (header.size[0] - header.size[1]) < 0
    is_stored = isinstance(size, StoredSize) or (is_swapped and header.orientation >= 5)
    return ".png" if header.orientation > 1 and is_stored else ""


def copy_image(split: Split, image: int, resaved_as: str, target: Path) -> None:
    """Write an image's file as its labels saw it. `resaved_as` is its `resaved_suffix`."""
    path = Path(split.paths[image])
    if resaved_as == ".tif":
        save_as_tiff(read_raster(path).values, target)
    elif resaved_as:
        read_image(path, None, StoredSize(split.size_of(image))).save(target, "PNG")  # type: ignore[union-attr]
    else:
        shutil.copyfile(path, target)


def save_as_tiff(values: np.ndarray, target: Path) -> None:
    """Write raw `values` [H, W, C] as one page."""
    kind = "rgb" if values.shape[2] == 3 else "minisblack"
    layout = "contig" if values.shape[2] > 1 else None
    pixels = values if layout else values[..., 0]
    tifffile.imwrite(target, pixels, photometric=kind, planarconfig=layout, compression="zlib")


def flat_names(split: Split, suffixes: list[str]) -> tuple[list[str], list[str]]:
    """Return the images' names in one folder, with distinct stems, and those that had to change.

    An image keeps its name if it can, and else gets its folders before it, or a number after it.
    `suffixes` are those of `resaved_suffix`.
    """
    listed = [_parse(*own) for own in zip(split.names.tolist(), split.paths.tolist(), strict=True)]
    uses = collections.Counter(_key(stem) for _, stem, _ in listed)
    taken = {key for key, count in uses.items() if count == 1}
    names, changed = [], []
    for (folders, own, suffix), new_suffix in zip(listed, suffixes, strict=True):
        stem = own
        if uses[_key(own)] > 1:
            long = "_".join([*folders, own])[-_MAX_STEM:].lstrip("._") or "image"
            options = itertools.chain([long], (f"{long}_{n}" for n in itertools.count(2)))
            stem = next(option for option in options if _key(option) not in taken)
            taken.add(_key(stem))
        names.append(stem + (new_suffix or suffix))
        changed += [f"{own}{suffix} is {names[-1]}"] * (stem != own)
    return names, changed


def _parse(name: str, path: str) -> tuple[list[str], str, str]:
    """Return an image's listed folders, and the stem and the suffix of its file."""
    folders = [re.sub(r'[<>:"|?*\0-\x1f]', "_", own) for own in re.split(r"[/\\]", name)]
    part = ImagePart.parse(path or folders[-1])
    marks = "".join(f"_{n}" for n in (part.frame, *(part.window or ())) if n is not None)
    return folders[:-1], (part.path.stem.lstrip(".") or "image") + marks, part.path.suffix


def _key(stem: str) -> str:
    return "/".join(path_parts(stem))  # some file systems ignore letter case
