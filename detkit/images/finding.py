"""Finds the image files that `input` names."""

import collections
import contextlib
import functools
import glob
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES, DamagedImage, read_header, require_page_meaning
from detkit.images.parts import ImagePart
from detkit.utils.files import user_path
from detkit.utils.folders import OnSkip, walk
from detkit.utils.outputs import recorded_files

log = logging.getLogger(__name__)

_MAX_DEPTH = 20
_NOT_IMAGES = "files that are not images"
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


def find_images(
    text: str, skip: Collection[Path] = (), also: Collection[str] = ()
) -> tuple[Path, list[Path]]:
    """Return the common root folder and the images of a file, folder or glob pattern.

    Pictures that detkit drew are left out: those on record, and those in `skip`. `also` are
    further suffixes to take.
    """
    path = user_path(text)
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent, [path]
    # Brackets in the name of an existing folder are not a glob pattern.
    root = next(filter(os.path.isdir, [path, *path.parents]))
    skipped = collections.defaultdict(list)
    pattern = path.relative_to(root).parts or ("**",)
    matches = _glob(root, pattern, lambda folder, why: skipped[f"folders {why}"].append(folder))
    real_folder = functools.cache(Path.resolve)
    drawn, recorded = {file.resolve() for file in skip}, functools.cache(recorded_files)
    seen, files = set(), []
    for file in sorted(set(matches), key=lambda f: (f.parent, f.name) if root == path else f):
        if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            skipped["images in a format that detkit cannot read"].append(file)
        elif file.suffix.lower() not in SUFFIXES and file.suffix.lower() not in also:
            skipped[_NOT_IMAGES] += [file] if os.path.isfile(file) else []  # noqa: PTH113
        elif real_folder(file.parent) / file.name in drawn or any(
            file in recorded(folder) for folder in file.parents if folder.is_relative_to(root)
        ):
            skipped["pictures that detkit drew"].append(file)
        elif (real := real_folder(file.parent) / file.name) in seen:
            skipped["images that links lead to again"].append(file)
        else:
            seen.add(real)
            files.append(file)
    for what, paths in skipped.items():
        level = logging.INFO if what == _NOT_IMAGES else logging.WARNING
        if paths:
            log.log(level, "Skipping %d %s: %s.", len(paths), what, abridge(paths, 3))
    if not files:
        raise InputError(
            f"input={text} {'holds no images' if root == path else 'names no image or folder'}."
        )
    return root, files


def with_frames(files: Iterable[Path], pages: str | None) -> Iterator[Path]:
    """Yield `files`, with each TIFF stack replaced by its frames. `pages` is `preprocess.pages`."""
    for file in files:
        frames = 1
        if file.suffix.lower() in (".tif", ".tiff"):
            with contextlib.suppress(DamagedImage):  # reported when it is read
                require_page_meaning(file, header := read_header(file, pages))
                frames = header.frames
        yield from (Path(str(ImagePart(file, n))) if frames > 1 else file for n in range(frames))


def _glob(root: Path, pattern: tuple[str, ...], on_skip: OnSkip) -> Iterator[Path]:
    """Yield the paths under `root` that match the parts of a glob pattern.

    `**` is expanded by `walk`, because `glob` would follow a loop of links.
    """
    first, rest = pattern[0], pattern[1:]
    if first == "**":
        for folder, names in walk(root, _MAX_DEPTH, on_skip):
            yield from _glob(folder, rest, on_skip) if rest else map(folder.joinpath, names)
        return
    for path in map(root.joinpath, glob.glob(first, root_dir=root)):  # noqa: PTH207
        if not rest:
            yield path
        elif os.path.isdir(path):  # noqa: PTH112
            yield from _glob(path, rest, on_skip)
