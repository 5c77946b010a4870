"""Finds the image that a labelling tool's file is about, on disk or inside that file."""

import collections
import functools
import hashlib
import itertools
import operator
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Request, Tree
from detkit.data.formats.cache import cache_folder
from detkit.data.formats.roles import role_of
from detkit.data.formats.shapes import from_base64
from detkit.errors import InputError
from detkit.images.decoding import SUFFIXES
from detkit.utils.files import write_atomically

_RENAMED = declare(
    "image_renamed", "repair", "label files name another image; paired by their own name instead"
)
_VOC_MASKS = re.compile(r"segmentation(class|object)")
_MASKS = re.compile(r"mask|label|annot|segm|visual|^gt$")  # folders that may not hold the photos


class Found(NamedTuple):
    """An image, as `LabelBuilder.add_image` takes it."""

    name: str
    path: Path | None = None  # None leaves the search to the checks


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


@functools.lru_cache(1 << 12)
def _parts(folder: Path) -> tuple[str, ...]:
    return Path(_fold(os.path.abspath(folder))).parts  # noqa: PTH100 (it keeps links)


def _nearness(first: Path, second: Path) -> tuple[int, int]:
    """Rank two folders by the names that their paths share, as `a/labels/b` and `a/images/b` do."""
    a, b = _parts(first), _parts(second)
    shared = collections.Counter(a) & collections.Counter(b)
    return shared.total(), sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def listed_path(name: str) -> PurePosixPath:
    """Return a path that was written on any system."""
    return PurePosixPath(name.replace("\\", "/"))


class ImageFinder:
    """The images of a tree, by name. A namesake that lies with other labels is never taken."""

    def __init__(
        self, request: Request, label_files: Iterable[Path], tree: Tree | None = None
    ) -> None:
        """`label_files` are those of the format in all splits. `tree` replaces the request's."""
        self._request, self._tree = request, tree or request.tree
        self._root = self._tree.folder
        files = {*label_files, *request.listing.files}
        self._label_folders = {file.parent for file in files}
        self._label_stems = collections.Counter(_fold(file.stem) for file in files)
        # By name and by stem, then by folder.
        self._images: dict[str, dict[Path, Path]] = collections.defaultdict(dict)
        self._by_folder: dict[Path, list[Path]] = collections.defaultdict(list)
        for image in sorted(self._tree.images(), key=lambda file: file.suffix.lower() == ".png"):
            if not _VOC_MASKS.match((folder := image.parent).name.lower()):
                self._by_folder[folder].append(image)
                for key in (image.name, image.stem):
                    self._images[_fold(key)].setdefault(folder, image)
        self._owners = functools.cache(self._nearest_labels)
        self._homes = functools.cache(self._nearest_images)

    def _nearest_labels(self, folder: Path) -> set[Path]:
        ranks = {other: _nearness(folder, other) for other in self._label_folders}
        best = max(ranks.values())
        return {other for other, rank in ranks.items() if rank == best}

    def _nearest_images(self, labels: Path) -> list[Path]:
        def rank(folder: Path) -> tuple[bool, tuple[int, int], int]:
            return (
                not _may_hold_masks(folder, labels),
                _nearness(folder, labels),
                -len(folder.parts),
            )

        return sorted(self._by_folder, key=rank, reverse=True)

    def _named(self, key: str, file: Path, is_unique: bool = False) -> Iterator[Path]:
        """Yield the images of the name or stem `key` that may be `file`'s, nearest first."""
        found = self._images.get(_fold(key), {})
        for folder in self._homes(file.parent) if len(found) > 1 else found:
            if folder in found and (is_unique or file.parent in self._owners(folder)):
                yield found[folder]

    def _at(self, file: Path, name: PurePosixPath, subfolder: str = "") -> Path | None:
        """Return the image that `name` leads to from the usual folders around `file`."""
        is_inside = _parts(file.parent)[: len(_parts(self._root))] == _parts(self._root)
        base = file.parent if is_inside else self._root  # `data.ROLE.images` has named the folder
        for folder in (base / "images" / subfolder, base / subfolder, base, base / "images"):
            if name.suffix.lower() in SUFFIXES and os.path.isfile(folder / name):  # noqa: PTH113
                return Path(os.path.normpath(folder / name))
        return None

    def _found(self, image: Path) -> Found:
        return Found(Path(os.path.relpath(image, self._root)).as_posix(), image)

    def absent(self, file: Path, name: PurePosixPath, may_search: bool = False) -> Found:
        """Name an image that was not found after `file`'s folder, as others may share its name."""
        folder = Path(os.path.relpath(file.parent, self._root))
        is_apart = ".." not in folder.parts and len(self._label_folders) > 1
        unique = (PurePosixPath(folder.as_posix()) / name) if is_apart else name
        has_namesake = not may_search and _fold(name.stem) in self._images
        # With a path it counts as missing, where a search would take the namesake.
        return Found(str(unique), file.parent / name if has_namesake else None)

    def pair(self, file: Path, listed: str, pixels: object = None) -> Found:
        """Return the image of a label `file` that has one, and calls it `listed`.

        People rename both files and leave `listed` as it was, so the file's own name comes first.
        `pixels` is the image in base64, if the file holds it.
        """
        name = listed_path(listed or file.stem)
        is_unique = self._label_stems[_fold(file.stem)] == 1
        is_stale = _fold(file.stem) not in (_fold(name.stem), _fold(name.name))
        # Under another suffix, a namesake may be a picture of the masks.
        alike = self._named(file.stem, file, is_unique)
        image = (
            (None if is_stale else self._at(file, name))
            or next(self._named(file.stem + name.suffix, file, is_unique), None)
            or next((own for own in alike if not _may_hold_masks(own.parent, file.parent)), None)
        )
        if image and is_stale:
            example = f"{file.name} says {name.name}"
            self._request.problems.add(self._request.listing.path, _RENAMED, [example])
        # A stale name may be that of another label file's image.
        if not image and is_stale and _fold(name.stem) not in self._label_stems:
            image = self._at(file, name) or next(self._named(name.name, file, is_unique), None)
        if image:
            return self._found(image)
        own = PurePosixPath(file.stem + name.suffix if is_stale else name.name)
        absent = self.absent(file, own)
        return absent._replace(path=_cached(pixels, own, file)) if pixels else absent

    def find(self, file: Path, listed: str, subfolder: str = "", pixels: object = None) -> Found:
        """Return the image that `file`, which labels many, calls `listed`."""
        name = listed_path(listed)
        image = self._at(file, name, subfolder)
        is_plain = len(name.parts) == 1  # the checks know better how to match the end of a path
        if not image and is_plain:
            alike = list(self._named(name.name, file))
            inside = [own for own in alike if _fold(subfolder) == _fold(own.parent.name)]
            image = next(iter(inside), None) or self._only(alike, file)
        if image:
            return self._found(image)
        is_taken = is_plain and _fold(name.name) in self._images and not alike
        absent = self.absent(file, subfolder / name, may_search=not is_taken)
        return absent._replace(path=_cached(pixels, name, file)) if pixels else absent

    @staticmethod
    def _only(images: Sequence[Path], file: Path) -> Path | None:
        """Return the first of `images` unless the second is as near: the checks then ask."""
        ranks = [_nearness(image.parent, file.parent) for image in images[:2]]
        return images[0] if images and ranks.count(ranks[0]) == 1 else None

    def folders_near(self, file: Path, subfolder: str = "") -> Iterator[list[Found]]:
        """Yield the images of each folder that may be `file`'s, likeliest first."""
        own_names, role = (_fold(subfolder), _fold(file.stem)), role_of(Path(subfolder))
        homes = (own for own in self._homes(file.parent) if file.parent in self._owners(own))
        for folder in sorted(homes, key=lambda folder: _fold(folder.name) not in own_names):
            name = _fold(folder.name)
            is_other_file = name not in own_names and name in self._label_stems
            is_other_split = role and role_of(Path(folder.name)) not in (None, role)
            if folder == file.parent or not (is_other_file or is_other_split):
                yield [self._found(image) for image in sorted(self._by_folder[folder])]

    def unlabelled(self, used: Iterable[Found]) -> list[str]:
        """Return the names of the images that lie beside those `used`, and have no label file."""
        paths = {image.path for image in used if image.path}
        return [
            self._found(image).name
            for folder in sorted({path.parent for path in paths})
            for image in self._by_folder.get(folder, ())
            if image not in paths and _fold(image.stem) not in self._label_stems
        ]


def _may_hold_masks(folder: Path, labels: Path) -> bool:
    return folder != labels and bool(_MASKS.search(folder.name.lower()))


def _cached(pixels: object, name: PurePosixPath, file: Path) -> Path:
    """Return a file in the cache with the image that the label `file` holds in base64."""
    try:
        data = from_base64(pixels)
    except ValueError as error:
        raise InputError(f"{file}: {error}. Put the image beside it, or save it again.") from None
    suffix = name.suffix if name.suffix.lower() in SUFFIXES else ".png"  # decoders go by content
    path = cache_folder(hashlib.sha256(data).hexdigest()) / f"embedded{suffix}"
    if not path.is_file():
        with write_atomically(path) as stream:
            stream.write(data)
    return path
