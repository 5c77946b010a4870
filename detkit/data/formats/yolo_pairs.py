"""Pairs YOLO's label files with their images: by the name of the file, in the matching folder.

A set may have a million files, so they are strings here, and not `Path`s.
"""

import collections
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from detkit.data.formats.base import Tree
from detkit.data.formats.roles import role_of
from detkit.data.formats.yolo_description import absolute, has_labels, head_of, is_names_file
from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LABEL_FOLDERS = ("labels", "label", "annotations", "txt")
_SAMPLE_SIZE = 20  # files looked into, to tell that a folder holds no labels

Folders = Mapping[Path, list[str]]  # file names by absolute folder


class Sample(NamedTuple):
    """An image and its label file, of which one may be missing and so empty."""

    image: str
    label: str


def holds_labels(folder: Path, names: list[str], as_fractions: bool = False) -> bool:
    """Return whether a sample of the text files `names` has a line of YOLO's."""
    sample = names[:: max(1, len(names) // _SAMPLE_SIZE)]
    return any(has_labels(folder / name, as_fractions) for name in sample)


def find_texts(tree: Tree) -> Folders:
    """Return the files that may be labels: all text files but the lists of classes."""
    return {
        absolute(folder): own
        for folder, names in tree.names(".txt").items()
        if (own := [n for n in names if not is_names_file(folder, n)])
    }


def find_images(tree: Tree) -> Folders:
    """Return the image files."""
    return {absolute(folder): names for folder, names in tree.names(*SUFFIXES).items()}


def fold(name: str) -> str:
    """Return a file's name in one letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def stem_of(name: str) -> str:
    """Return a file's name without its suffix."""
    return name.rpartition(".")[0]


def _place(folder: Path) -> tuple[str, ...]:
    """Return what `images/train` and `labels/train`, or `train/labels`, have in common."""
    parts = map(fold, folder.parts)
    return tuple(part for part in parts if part not in IMAGE_FOLDERS + _LABEL_FOLDERS)


def pair_files(texts: Folders, images: Folders, top: Path) -> list[Sample]:
    """Return a sample for each of `images`, and for each label file that has none.

    A folder of labels goes with the folder of images in its place, which may be itself. The files
    of any other are matched by name alone. Folders below `top` may name a split.
    """
    places = collections.defaultdict(list)
    for folder, names in texts.items():
        is_named = fold(folder.name) in _LABEL_FOLDERS or fold(folder.parent.name) == "labels"
        heads = (head_of(folder / name) for name in names[:_SAMPLE_SIZE])
        if is_named or holds_labels(folder, names) or not any(heads):
            places[_place(folder)].append(folder)
    unused = {folder: set(texts[folder]) for own in places.values() for folder in own}
    samples: list[Sample] = []
    strays: dict[Path, list[str]] = {}
    for folder, names in images.items():
        rivals = sorted(places[_place(folder)], key=lambda own: fold(own.name) != "labels")
        options = ((own, _match(names, texts[own])) for own in rivals)
        partner, labels = next((own for own in options if any(own[1])), (None, []))
        if partner is None:
            strays[folder] = names
            continue
        unused[partner].difference_update(labels)
        here, there = f"{folder}{os.sep}", f"{partner}{os.sep}"
        pairs = zip(names, labels, strict=True)
        samples += [Sample(here + name, label and there + label) for name, label in pairs]
    free = {f: texts[f] for f, rest in unused.items() if len(rest) == len(texts[f])}
    for sample in _pair_by_name(free, strays, top):
        samples.append(sample)
        if sample.label:
            unused[Path(sample.label).parent].discard(os.path.basename(sample.label))  # noqa: PTH119
    orphans = (folder / name for folder, names in unused.items() for name in sorted(names))
    return samples + [Sample("", str(file)) for file in orphans if has_labels(file)]


def _match(images: list[str], labels: list[str]) -> list[str]:
    """Return each image's label file, `a.txt` or `a.jpg.txt` in any letter case, or ""."""
    exact = {name[:-4]: name for name in labels}
    found = [exact.get(stem_of(name), "") for name in images]
    rest = {fold(name[:-4]): name for name in sorted(set(labels).difference(found))}
    if not rest:
        return found
    return [
        label or rest.get(fold(stem_of(name))) or rest.get(fold(name), "")
        for name, label in zip(images, found, strict=True)
    ]


def split_of(folder: Path, top: Path) -> str | None:
    """Return the split that a folder names, by the part of its path below `top`."""
    return role_of(folder.relative_to(top) if folder.is_relative_to(top) else Path(folder.name))


def _pair_by_name(labels: Folders, images: Folders, top: Path) -> list[Sample]:
    """Give each of `images` the label file of its name, unless that is another split's."""
    roles = {folder: split_of(folder, top) for folder in (*labels, *images)}
    by_stem = collections.defaultdict(list)
    for folder, names in labels.items() if images else ():
        for name in names:
            by_stem[fold(name[:-4])].append((folder, name))
    samples, owners = [], dict[str, Path]()
    for folder, names in images.items():
        for name in names:
            found = by_stem.get(fold(stem_of(name))) or by_stem.get(fold(name), [])
            found = [own for own in found if len({roles[own[0]], roles[folder]} - {None}) < 2]
            if len(found) > 1:  # as in images/clip1 and boxes/clip1
                found = [own for own in found if fold(own[0].name) == fold(folder.name)] or found
            files = [f"{place}{os.sep}{label}" for place, label in found]
            if len(files) > 1 or (files and owners.setdefault(files[0], folder) != folder):
                rivals = files if len(files) > 1 else [owners[files[0]], folder]
                raise InputError(
                    f"{folder / name} and its labels cannot be paired: there are namesakes in "
                    f"{abridge(rivals)}. Name the two folders with data.train.images and "
                    "data.train.annotations."
                )
            samples.append(Sample(f"{folder}{os.sep}{name}", "".join(files)))
    return samples
