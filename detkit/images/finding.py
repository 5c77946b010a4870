"""Finds the image files that `input` names."""

import glob
import logging
import os
from pathlib import Path

from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES
from detkit.utils.files import walk

log = logging.getLogger(__name__)

_DEPTH = 20
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".svs", ".exr")


def find_images(text: str, skip: Path) -> tuple[Path, list[Path]]:
    """The images that a file, a folder or a pattern means, and the folder that holds them all."""
    path = Path(text).expanduser()
    skip = skip.resolve()  # or a second run would predict on the first run's pictures
    if path.resolve().is_relative_to(skip):
        raise InputError(f"input={text} lies where the pictures go. Choose another output_dir.")
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent, [path]
    # Brackets in the name of a folder that exists are no pattern.
    root = next(filter(os.path.isdir, [path, *path.parents]))
    if root == path:
        files = [folder / name for folder, names in walk(path, _DEPTH) for name in names]
    else:
        pattern = str(path.relative_to(root))
        files = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if others := [file for file in files if file.suffix.lower() in _UNREADABLE]:
        log.warning("These are in a format that detkit cannot read: %s.", abridge(others))
    files = [
        f for f in files if f.suffix.lower() in SUFFIXES and not f.resolve().is_relative_to(skip)
    ]
    if not files:
        raise InputError(
            f"input={text} {'holds no images' if root == path else 'names no image or folder'}."
        )
    return root, files
