"""Divides a YOLO set's images into splits: as its description says, or else by their folders."""

import collections
import functools
import os
from pathlib import Path
from typing import NamedTuple

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Tree
from detkit.data.formats.json_file import MAX_FILE_BYTES
from detkit.data.formats.roles import role_of
from detkit.data.formats.yolo_description import Description, absolute, head_of, locate, read_text
from detkit.data.formats.yolo_pairs import (
    IMAGE_FOLDERS,
    Sample,
    find_images,
    find_texts,
    fold,
    pair_files,
    split_of,
    stem_of,
)
from detkit.images.decoding import SUFFIXES

_PATH_UNKNOWN = declare(
    "split_path_unknown", "warning", "paths of splits lead nowhere; folders' names are used instead"
)
_NOT_READ = declare("images_unlabelled", "repair", "images lie in folders without labels; not read")
_UNLISTED = declare("labels_unlisted", "warning", "label files are in no listed split; not read")
_AS_TRAINING = declare(
    "val_is_train", "warning", "validation split is the training split; images are held out instead"
)

Notes = dict[str, list[str]]  # examples by kind of problem


class Splits(NamedTuple):
    """A set's samples by split, and what there is to report about them."""

    samples: dict[str | None, list[Sample]]
    notes: Notes


class Files:
    """The samples in the folders that a set has named so far."""

    def __init__(self, tree: Tree) -> None:
        self._tops: list[Path] = []
        # By the folder of the image, or of a label file that has none.
        self.by_folder: dict[Path, list[Sample]] = {}
        if tree.root.is_dir():
            self._add(tree)

    def _add(self, tree: Tree) -> None:
        self._tops.append(top := absolute(tree.root))
        groups = collections.defaultdict(list)
        for sample in pair_files(find_texts(tree), find_images(tree), top):
            groups[(sample.image or sample.label).rpartition(os.sep)[0]].append(sample)
        self.by_folder |= {Path(folder): samples for folder, samples in groups.items()}

    def cover(self, folder: Path) -> None:
        """Search the images in `folder` and the labels beside it, unless that has been done."""
        if not any(folder.is_relative_to(top) for top in self._tops):
            near = (folder, *folder.parents[:2])
            named = (own.parent for own in near if fold(own.name) in IMAGE_FOLDERS)
            self._add(Tree(next(named, folder)))

    def below(self, folder: Path) -> dict[Path, list[Sample]]:
        """Return the samples in `folder` and its subfolders."""
        self.cover(folder)
        return {own: found for own, found in self.by_folder.items() if own.is_relative_to(folder)}


def find_lists(tree: Tree, folder: Path) -> dict[str, list[str]]:
    """Return by split the files in `folder` that list images, as Darknet's `train.txt` does."""
    here = next((own for own in tree.names(".txt") if absolute(own) == folder), None)
    labelled = set(map(stem_of, tree.names(*SUFFIXES).get(here, ()))) if here else set()
    lists: dict[str, list[str]] = collections.defaultdict(list)
    for name in tree.names(".txt")[here] if here else ():
        if stem_of(name) not in labelled and (role := role_of(Path(name))):
            line = head_of(folder / name).partition("\n")[0].strip()
            lists[role] += [name] * line.lower().endswith(tuple(SUFFIXES))
    return {role: names for role, names in lists.items() if names}


def divide(files: Files, description: Description, is_named: bool) -> Splits:
    """Return the samples of each split. `is_named` says that the description is `data.root`."""
    notes: Notes = collections.defaultdict(list)
    finder = _Finder(files, description, is_named)
    splits: dict[str | None, list[Sample]] = {}
    for role, entries in description.splits.items():
        found = {entry: finder.samples_of(entry) for entry in entries}
        lost = [f"{role}: {entry}" for entry in entries if not found[entry]]
        notes[_PATH_UNKNOWN] += lost if role != "test" else []  # many sets come without theirs
        if samples := list(dict.fromkeys(sample for own in found.values() for sample in own)):
            splits[role] = samples
    if "train" in splits and set(splits.get("val", ())) == set(splits["train"]):
        notes[_AS_TRAINING] += description.splits["val"][:1]
        del splits["val"]
    is_listed = "train" in splits
    if is_listed and is_named and not notes[_PATH_UNKNOWN]:
        folders = {}  # the description may lie in any folder, such as a home
    else:
        folders = files.below(description.folder)
    taken = {sample for own in splits.values() for sample in own}
    for named, samples in _by_folder_names(folders, taken, description.folder, notes).items():
        if not (named in splits or (is_listed and named is None)):
            splits[named] = samples
    return Splits(_with_orphans(splits, files), notes)


def unlisted(files: Files, splits: list[list[Sample]]) -> Notes:
    """Return the note about the labelled images that are in none of `splits`."""
    read = {sample.label for samples in splits for sample in samples}
    known = (sample for samples in files.by_folder.values() for sample in samples)
    return {_UNLISTED: [s.label for s in known if s.image and s.label and s.label not in read]}


def _by_folder_names(
    folders: dict[Path, list[Sample]], taken: set[Sample], top: Path, notes: Notes
) -> dict[str | None, list[Sample]]:
    """Divide the samples that are not `taken` by the folder of their labels, or else their own."""
    role = functools.cache(lambda folder: split_of(Path(folder), top))
    splits = collections.defaultdict(list)
    has_images = any(own.image and own.label for found in folders.values() for own in found)
    for folder, samples in folders.items():
        # Without any image, the labels alone can still be checked.
        own = [s for s in samples if s not in taken and bool(s.image) == has_images]
        has_labels, by_image = any(sample.label for sample in samples), role(str(folder))
        if not has_labels and not (by_image and _is_plain(folder)):
            notes[_NOT_READ] += [sample.image for sample in own]
            continue
        roles = [s.label and role(s.label.rpartition(os.sep)[0]) for s in own]
        default = by_image or ("train" if "train" in roles else None)
        for sample, by_label in zip(own, roles, strict=True):
            splits[by_label or default].append(sample)
    return splits


def _is_plain(folder: Path) -> bool:
    """Whether a folder is `test/images` or `images/test`, and not one of plots or masks."""
    return any(fold(name) in IMAGE_FOLDERS for name in folder.parts[-2:])


def _with_orphans(
    splits: dict[str | None, list[Sample]], files: Files
) -> dict[str | None, list[Sample]]:
    """Add each label file without an image to the first split that reads its folder."""
    orphans = {
        str(folder): own
        for folder, samples in files.by_folder.items()
        if (own := [sample for sample in samples if not sample.image])
    }
    for samples in splits.values() if orphans else ():
        for folder in sorted({own.label.rpartition(os.sep)[0] for own in samples if own.image}):
            samples += orphans.pop(folder, [])
    return splits


class _Finder:
    """Finds the samples that an entry of a description names."""

    def __init__(self, files: Files, description: Description, is_named: bool) -> None:
        self._files, self._description, self._is_named = files, description, is_named
        self._in_folder = functools.cache(self._index_folder)

    def samples_of(self, entry: str) -> list[Sample]:
        """Return the samples of a folder, an image or a list of images; none if it is not there."""
        if entry.lower().endswith(tuple(SUFFIXES)):
            return [self._sample(entry, self._description.folder, self._description.prefix)]
        if (path := locate(entry, self._description, self._is_named)) is None:
            return []
        if path.is_dir():
            folders = list(self._files.below(path).values())
            labelled = [own for own in folders if any(sample.label for sample in own)]
            # `train` may hold masks too. Below `images`, a folder without labels is backgrounds.
            folders = folders if _is_plain(path) or not labelled else labelled
            return [sample for own in folders for sample in own if sample.image]
        lines = filter(None, map(str.strip, read_text(path, MAX_FILE_BYTES).splitlines()))
        samples = [self._sample(line, path.parent, "") for line in lines]
        return samples if any(os.path.isfile(own.image) for own in samples) else []  # noqa: PTH113

    def _sample(self, written: str, start: Path, prefix: str) -> Sample:
        folder, slash, name = written.replace("\\", "/").rpartition("/")
        known = self._in_folder(folder or slash or ".", start, prefix)
        found = known.get(name) or known.get(fold(name))
        return found or Sample(str(start / folder.lstrip("/") / name), "")  # reported as missing

    def _index_folder(self, written: str, start: Path, prefix: str) -> dict[str, Sample]:
        """Return a folder's samples by name, or all with a name of their own if it is not there."""
        files, description = self._files, self._description._replace(prefix=prefix)
        starts = (description._replace(folder=start), description)
        for folder in filter(None, (locate(written, own, self._is_named) for own in starts)):
            files.cover(folder)
            if any(own.image for own in files.by_folder.get(folder, ())):
                return _by_name(files.by_folder[folder])
        return self._anywhere

    @functools.cached_property
    def _anywhere(self) -> dict[str, Sample]:
        folders = self._files.below(self._description.folder)
        samples = [sample for own in folders.values() for sample in own]
        uses = collections.Counter(fold(_name(own)) for own in samples)
        return _by_name([own for own in samples if uses[fold(_name(own))] == 1])


def _name(sample: Sample) -> str:
    return sample.image.rpartition(os.sep)[2]


def _by_name(samples: list[Sample]) -> dict[str, Sample]:
    exact = {_name(sample): sample for sample in samples if sample.image}
    return {fold(name): sample for name, sample in exact.items()} | exact
