"""Finds each split's label files under `data.root`, whichever tool laid the folder out."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detkit.config.schema import DataSettings
from detkit.data.formats.base import Listing, Tree
from detkit.data.formats.coco_files import choose_coco_file, find_coco_files, is_surely_coco
from detkit.data.formats.registry import FORMATS, detect_format
from detkit.data.formats.roles import ROLES, role_of
from detkit.errors import InputError, suggest

_LABEL_FOLDERS = ("annotations", "labels")
_NEVER_COCO = (".yaml", ".yml", ".xml")


class Source(NamedTuple):
    """Where one split's annotations and images are."""

    role: str  # "train", "val" or "test"
    annotations: Path  # a file, or the folder of a format that has a file for each image
    images: Path | None  # the folder that the user named
    root: Path  # under which images are searched for otherwise
    with_keypoints: bool = False  # whether to read keypoints
    settings: DataSettings = DataSettings()
    format: str = "coco"
    listings: tuple[Listing, ...] = ()  # for the other formats: one, or several to be joined
    tree: Tree | None = None  # for the other formats: of `images`, or else of `root`

    @property
    def beside(self) -> Path:
        """The folder that the labels are in."""
        return self.annotations if self.annotations.is_dir() else self.annotations.parent

    @property
    def export(self) -> Path:
        """The folder that the labelling tool saved the labels in, with their images."""
        beside = self.beside
        return beside.parent if beside.name.lower() in _LABEL_FOLDERS else beside

    def has_labels_of(self, other: "Source") -> bool:
        """Return whether both sources are the same labels."""
        same_files = [own.files for own in self.listings] == [own.files for own in other.listings]
        return self.annotations == other.annotations and same_files


class _Labels(NamedTuple):
    """All label files in a folder or file that a config key names."""

    tree: Tree
    format: str
    coco_files: list[Path]
    listings: list[Listing]


class Layout:
    """The splits of the data set that `settings` describe. Its folder is searched only once."""

    def __init__(self, settings: DataSettings, with_keypoints: bool = False) -> None:
        self.settings, self._with_keypoints = settings, with_keypoints

    @functools.cached_property
    def _root(self) -> Path | None:
        return _existing(str(self.settings.root), "data.root") if self.settings.root else None

    @functools.cached_property
    def _labels(self) -> _Labels:
        assert self._root is not None
        return _find_labels(self._root, self.settings.format, "data.root")

    def source(self, role: str) -> Source | None:
        """Return the source of the split `role`, or None if the data set has no such split.

        Labels with no role in their name are the training split.
        """
        own, key = getattr(self.settings, role), f"data.{role}.annotations"
        images = _existing(own.images, f"data.{role}.images") if own.images else None
        root = self._root
        if own.annotations:
            labels = _find_labels(_existing(own.annotations, key), self.settings.format, key)
        elif root is None:
            return None
        else:
            labels = self._labels
        listings = _choose_listings(labels.listings, role, is_named=bool(own.annotations))
        if labels.format == "coco":
            path = self._choose_coco_file(labels, role, is_named=bool(own.annotations))
        else:
            path = Path(os.path.commonpath([own.path for own in listings])) if listings else None
        if path is None:
            return None
        if root is None or root.is_file():
            root = _folder_around(path if labels.format == "coco" else labels.tree.root)
        source = Source(role, path, images, root, self._with_keypoints, self.settings)
        if labels.format == "coco":
            return source
        tree = labels.tree if labels.tree.root == (images or root) else Tree(images or root)
        return source._replace(format=labels.format, listings=tuple(listings), tree=tree)

    def _choose_coco_file(self, labels: _Labels, role: str, is_named: bool) -> Path | None:
        files, root = labels.coco_files, labels.tree.root
        if root.is_file() or (is_named and len(files) == 1):
            return files[0] if is_named or role == "train" else None
        file = choose_coco_file(files, root, role, self.settings, self._with_keypoints)
        if is_named and file is None:
            raise InputError(f"data.{role}.annotations={root} has no {role} split. Name the file.")
        return file

    def other_labels(self, source: Source, without_role: bool = False) -> list[Path]:
        """Return the label files under the root that are not `source`'s.

        With `without_role`, return only those whose path names no split.
        """
        if source.format != "coco":
            others = [own for own in self._labels.listings if own not in source.listings]
            return [own.path for own in others if not (without_role and own.role)]
        files = [file for file in self._labels.coco_files if file != source.annotations]
        return [f for f in files if not (without_role and role_of(f.relative_to(source.root)))]


def find_source(settings: DataSettings, role: str, with_keypoints: bool = False) -> Source | None:
    """Return the source of the split `role`, or None if the data set has no such split."""
    return Layout(settings, with_keypoints).source(role)


def find_other_splits(source: Source) -> Iterator[Source]:
    """Yield the sources of the data set's other splits, as far as they are unambiguous."""
    layout = Layout(source.settings, source.with_keypoints)
    for role in ROLES:
        other = None
        with contextlib.suppress(InputError):
            if role != source.role:
                other = layout.source(role)
        if other and not other.annotations.samefile(source.annotations):
            yield other


def _find_labels(path: Path, asked: str, key: str) -> _Labels:
    """Tell the format of the file or folder `path`, which `key` names. A COCO file wins."""
    tree, files = Tree(path), []
    if asked in ("auto", "coco"):
        files = [path] if path.is_file() else list(find_coco_files(path))
    if asked != "coco" and not any(map(is_surely_coco, files)):
        if found := detect_format(tree, asked, key):
            return _Labels(tree, found[0], [], found[1])
        # A folder of nothing but images, named as labels.
        may_be_masks = key != "data.root" and asked in ("auto", "label_images")
        if may_be_masks and (masks := tree.images()) and (path.is_file() or not files):
            return _Labels(tree, "label_images", [], [Listing(None, path, masks)])
    if files and (asked == "coco" or path.is_dir() or path.suffix.lower() not in _NEVER_COCO):
        return _Labels(tree, "coco", files, [])
    if asked != "auto":
        raise InputError(f"{key}={path} holds no labels of data.format={asked}. Check both.")
    raise InputError(
        f"{key}={path} holds no COCO annotation file (*.json) within 3 levels, and no labels of "
        f"another format: {', '.join(FORMATS)}. Name the folder that your labelling tool saved, "
        "or the labels with data.train.annotations and their images with data.train.images."
    )


def _choose_listings(listings: list[Listing], role: str, is_named: bool) -> list[Listing]:
    found = [listing for listing in listings if listing.role == role]
    if found or not (is_named or role == "train"):
        return found
    is_one_split = len({listing.role for listing in listings}) == 1
    return listings if is_one_split else [listing for listing in listings if not listing.role]


def _folder_around(labels: Path) -> Path:
    """Return the folder in which to look for the images of a label file or folder."""
    if labels.is_dir():
        is_apart = labels.resolve().name.lower() in (*_LABEL_FOLDERS, "masks")
        return labels.resolve().parent if is_apart else labels
    in_subfolder = labels.resolve().parent.name.lower() in _LABEL_FOLDERS
    return labels.resolve().parent.parent if in_subfolder else labels.parent


def _existing(text: str, key: str) -> Path:
    path = Path(text).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (unlike pathlib, it accepts overlong names)
        return path
    has_siblings = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)  # noqa: PTH112
    siblings = sorted(str(entry) for entry in path.parent.iterdir()) if has_siblings else []
    hint = suggest(str(path), siblings) if siblings else ""
    raise InputError(f"{key}={text}: there is no such file or folder. {hint}".strip())
