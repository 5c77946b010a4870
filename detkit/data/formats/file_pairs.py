"""Pairs label files with their images by name, despite words such as `_mask` in names and folders.

All paths are relative: to the root, or to the folder that the user named.
"""

import collections
import enum
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Listing
from detkit.data.formats.roles import role_of

UNPAIRED_IMAGE = declare(
    "image_unpaired",
    "warning",
    "images have no label file; left out. An empty one makes an image a background",
)

Key = tuple[str, ...]  # the words of a name that tell it from others


def _with_plurals(words: str) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", "s"))


MASK_WORDS = _with_plurals(
    "mask msk label lbl labeled labelled gt gtfine groundtruth truth seg segm segmentation "
    "segmented annotation anno annot ann manual instance inst target"
)
IMAGE_WORDS = _with_plurals("image img im raw rgb photo picture input original orig volume imagery")
# Tools save several label images for one image. The objects' own is read, and never a prediction.
_BETTER = _with_plurals("instance inst object")
_WORSE = _with_plurals("class semantic color colour binary cp pred prediction")
_FILLERS = _with_plurals("id ground ome png jpg jpeg jpegimage tif tiff bmp geojson")
_IGNORED = MASK_WORDS | IMAGE_WORDS | _BETTER | _WORSE | _FILLERS

_WORD = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")


class Likeness(enum.IntEnum):
    """How a label file names its image, from the surest way."""

    NAME = 0  # a_mask.png
    FOLDER = 1  # a/masks/7.png
    PREFIX = 2  # a_7.png
    REST = 3  # man_seg007.tif and t007.tif: without what all names in each folder share


class Match(NamedTuple):
    """The image of a label file."""

    images: list[Path]  # more than one if they fit equally well
    likeness: Likeness
    distance: int = 0  # the words in which the two folders differ


def relative(files: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """Return `files`, which lie under `folder`, by their path from there."""
    depth = len(folder.parts)
    return {Path(*file.parts[depth:]): file for file in files}


def label_names(listing: Listing, images: Path) -> dict[Path, Path]:
    """Return a split's label files by their path from the folder `images`, or from their own."""
    own = listing.path if listing.path.is_dir() else listing.path.parent
    return relative(listing.files, images if own.is_relative_to(images) else own)


def words_in(name: str) -> list[str]:
    """Return the lower-case words and numbers in `name`, splitting camelCase too."""
    name = unicodedata.normalize("NFC", name)
    return [word.casefold() for word in _WORD.findall(name)]


@functools.lru_cache(1024)
def _key(name: str) -> Key:
    words = (word.lstrip("0") or "0" for word in words_in(name) if word not in _IGNORED)
    # Joined again, since `MyCell` and `mycell` are one name.
    return tuple(re.findall(r"\d+|[^\d ]+", "".join(f" {w} " if w.isdigit() else w for w in words)))


def key_of(file: Path) -> Key:
    """Return what is left of a file's name without case, punctuation and words such as `mask`."""
    return _key(file.stem)


def preference(label: Path) -> int:
    """Rank one of several label images of an image; the lowest is read."""
    for part in reversed(label.parts):
        words = set(words_in(part))
        if rank := bool(words & _WORSE) - bool(words & _BETTER):
            return rank
    return 0


class _Folder(NamedTuple):
    key: Key
    words: frozenset[str]
    role: str | None

    @classmethod
    def of(cls, path: Path) -> "_Folder":
        key = tuple(word for part in path.parts for word in _key(part))
        return cls(key, frozenset(key), role_of(path))

    def distance(self, other: "_Folder") -> int | None:
        """Count the words that only one of two folders has; None if they are different splits."""
        is_apart = self.role and other.role and self.role != other.role
        return None if is_apart else len(self.words ^ other.words)


class _Images:
    """Images, indexed by the keys of their names and folders."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.folder = functools.cache(_Folder.of)
        self._by_name = collections.defaultdict(list)
        self._by_place = collections.defaultdict(list)
        self._by_owner = collections.defaultdict(list)  # what a folder of its masks is called
        for image in images:
            folder, name = self.folder(image.parent).key, key_of(image)
            self._by_name[name].append(image)
            self._by_place[folder, name].append(image)
            repeats_folder = name and folder[-len(name) :] == name
            self._by_owner[folder if repeats_folder else folder + name].append(image)
        self._folders = {folder for folder, _ in self._by_place}

    def match(self, label: Path) -> Match | None:
        folder, name = self.folder(label.parent), key_of(label)
        if found := self._by_place.get((folder.key, name)):
            return Match(_best_spelt(found, label), Likeness.NAME)
        if found := self._by_owner.get(folder.key):
            return Match(found, Likeness.FOLDER)
        for length in range(len(name), 0, -1):
            likeness = Likeness.NAME if length == len(name) else Likeness.PREFIX
            found = self._by_place.get((folder.key, name[:length]), [])
            # Where there is a folder of its own images, a namesake elsewhere is another image.
            if not (folder.key and folder.key in self._folders):
                found = found or self._by_name.get(name[:length], [])
            distances = [folder.distance(self.folder(image.parent)) for image in found]
            if (least := min((d for d in distances if d is not None), default=None)) is not None:
                nearest = [image for image, d in zip(found, distances, strict=True) if d == least]
                return Match(_best_spelt(nearest, label), likeness, least)
        return None


def _best_spelt(images: list[Path], label: Path) -> list[Path]:
    """Return those of `images` whose name stands in the label's letter for letter, if any does."""
    lengths = [len(image.stem) * (image.stem in label.stem) for image in images]
    return [image for image, length in zip(images, lengths, strict=True) if length == max(lengths)]


def pair_files(labels: Sequence[Path], images: Sequence[Path]) -> dict[Path, Match]:
    """Return the image of each of `labels` that has one."""
    index = _Images(images)
    matches = {label: match for label in labels if (match := index.match(label))}
    taken = {image.parent for match in matches.values() for image in match.images}
    free = {f: _by_rest(own) for f, own in by_folder(images).items() if f not in taken}
    for path, own in by_folder(labels).items():
        if any(label in matches for label in own):
            continue
        rests = _by_rest(own)
        fitting = [
            (distance, other)
            for other, theirs in free.items()
            if (distance := index.folder(path).distance(index.folder(other))) is not None
            and 2 * len(rests.keys() & theirs.keys()) > len(rests)
        ]
        least = min(fitting, default=(0,))[0]
        for rest, files in rests.items():
            found = [
                file for d, other in fitting if d == least for file in free[other].get(rest, ())
            ]
            matches |= dict.fromkeys(files if found else (), Match(found, Likeness.REST, least))
    return matches


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """Group files by their folder."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[file.parent].append(file)
    return groups


def _by_rest(files: list[Path]) -> dict[Key, list[Path]]:
    """Group a folder's files by their keys, without the first and last words that all share."""
    keys = [key_of(file) for file in files]
    first = _count_shared(keys)
    last = _count_shared([key[first:][::-1] for key in keys])
    groups = collections.defaultdict(list)
    for file, key in zip(files, keys, strict=True):
        groups[key[first : len(key) - last]].append(file)
    return groups


def _count_shared(keys: list[Key]) -> int:
    """Return the number of first words that all `keys` share."""
    columns = zip(*keys, strict=False)
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, columns)))


def find_masks(images: Iterable[Path]) -> set[Path]:
    """Return those of `images` whose name or folder says that they are label images."""
    names = {folder: [file.name for file in files] for folder, files in by_folder(images).items()}
    return {folder / name for folder, own in names.items() for name in masks_among(own, folder)}


def masks_among(names: list[str], folder: Path) -> list[str]:
    """Do as `find_masks` does for the `names` of one folder's images."""
    text = " ".join(names).casefold()  # one search settles most folders
    suspects = names if any(word in text for word in MASK_WORDS) else []
    named = [name for name in suspects if not MASK_WORDS.isdisjoint(words_in(name))]
    others = {key_of(Path(name)) for name in set(names) - set(named)} if named else set()
    lie_beside_images = any(key_of(Path(name)) in others for name in named)
    holds_masks = None if lie_beside_images else _holds_masks(folder)
    return named if holds_masks is None else names if holds_masks else []


def _holds_masks(folder: Path) -> bool | None:
    """Tell from the nearest name that says so whether a folder holds label images, or images."""
    for height, part in enumerate(reversed(folder.parts)):
        words = set(words_in(part))
        # Further up, `cell_segmentation` is the name of the whole data set.
        if height and _key(part) and not role_of(Path(part)):
            continue
        if words & MASK_WORDS or words == {"y"}:  # StarDist's folders are X and Y
            return True
        if words & IMAGE_WORDS:
            return False
    return None
