"""Finds the image files that `input` names."""

import glob
import logging
import os
from pathlib import Path

from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES
from detkit.utils.files import walk

log = logging.getLogger(__name__)

_MAX_DEPTH = 20
_UNSUPPORTED_SUFFIXES = (
    ".heic",
    ".heif",
    ".jxl",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".dcm",
    ".svs",
    ".exr",
)


def find_images(text: str, skip: Path) -> tuple[Path, list[Path]]:
    """Return the common root folder and the images of a file, folder or glob pattern.

    Images under `skip`, where the drawn predictions are written, are left out.
    """
    path = Path(text).expanduser()
    skip = skip.resolve()  # or a second run would predict on the first run's pictures
    if path.resolve().is_relative_to(skip):
        raise InputError(
            f"input={text} is in the folder for output pictures. Choose another output_dir."
        )
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent, [path]
    # Brackets in the name of an existing folder are not a glob pattern.
    root = next(filter(os.path.isdir, [path, *path.parents]))
    if root == path:
        files = [folder / name for folder, names in walk(path, _MAX_DEPTH) for name in names]
    else:
        pattern = str(path.relative_to(root))
        files = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if others := [file for file in files if file.suffix.lower() in _UNSUPPORTED_SUFFIXES]:
        log.warning("Skipping images in a format that detkit cannot read: %s.", abridge(others))
    files = [
        f for f in files if f.suffix.lower() in SUFFIXES and not f.resolve().is_relative_to(skip)
    ]
    if not files:
        raise InputError(
            f"input={text} {'holds no images' if root == path else 'names no image or folder'}."
        )
    return root, files
