"""Finds each split's label files under `data.root`, whichever tool laid the folder out."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detkit.config.schema import DataSettings
from detkit.data.formats.archives import unpacked
from detkit.data.formats.base import Listing, Tree
from detkit.data.formats.coco_files import choose_coco_file, find_coco_files, is_surely_coco
from detkit.data.formats.registry import FORMATS, detect_format
from detkit.data.formats.roles import ROLES, role_of
from detkit.errors import InputError, abridge, suggest
from detkit.utils.files import user_path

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
    listing: Listing | None = None  # for the other formats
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
        own, others = (source.listing and source.listing[:3] for source in (self, other))
        return self.annotations == other.annotations and own == others


class _Labels(NamedTuple):
    """All label files in a folder or file that a config key names."""

    tree: Tree
    format: str
    coco_files: list[Path]
    listings: list[Listing]


class Layout:
    """The splits of the data set that `settings` describe. Each root is searched only once."""

    def __init__(
        self, settings: DataSettings, with_keypoints: bool = False, reads_keypoints: bool = False
    ) -> None:
        """`with_keypoints` prefers a file of keypoints, and `reads_keypoints` only reads them."""
        self.settings, self._reads_keypoints = settings, with_keypoints or reads_keypoints
        places = [user_path(root).resolve() for root in settings.roots]
        if len(set(places)) < len(places):
            raise InputError(f"data.root lists {max(places, key=places.count)} twice.")
        for role in ROLES if len(places) > 1 else ():
            own = getattr(settings, role)
            if (own.images and not own.annotations) or (own.annotations and role == "train"):
                key = f"data.{role}.{'annotations' if own.annotations else 'images'}"
                raise InputError(f"{key} cannot hold for several roots. Remove it, or name one.")
        self.roots = [
            RootLayout(dataclasses.replace(settings, root=root), with_keypoints)
            for root in settings.roots
        ] or [RootLayout(settings, with_keypoints)]

    def sources(self, role: str) -> list[Source]:
        """Return the sources that make up the split `role`: none if there is no such split."""
        # For labels that the user named, the first root is searched for the images.
        roots = self.roots[:1] if getattr(self.settings, role).annotations else self.roots
        found = [
            source._replace(with_keypoints=self._reads_keypoints)
            for root in roots
            for source in root.sources(role)
        ]
        if role != "train" or len(roots) == 1:
            return found
        # A root with one split is trained on whatever that is called, unless others can be.
        others = [*self.sources("val"), *self.sources("test")]
        return [own for own in found if not any(map(own.has_labels_of, others))] or found


class RootLayout:
    """The splits under one root, which is all that `settings` name."""

    def __init__(self, settings: DataSettings, with_keypoints: bool) -> None:
        self.settings, self._with_keypoints = settings, with_keypoints
        self._sources: dict[str, list[Source]] = {}

    @functools.cached_property
    def _root(self) -> Path | None:
        return _existing(str(self.settings.root), "data.root") if self.settings.root else None

    @functools.cached_property
    def _labels(self) -> _Labels:
        assert self._root is not None
        return _find_labels(self._root, self.settings.format, "data.root")

    def sources(self, role: str) -> list[Source]:
        """Return the sources of the split `role`. Labels with no role are the training split."""
        if role not in self._sources:
            self._sources[role] = self._find_sources(role)
        return self._sources[role]

    def _find_sources(self, role: str) -> list[Source]:
        own, key = getattr(self.settings, role), f"data.{role}.annotations"
        images = _existing(own.images, f"data.{role}.images") if own.images else None
        root, is_named = self._root, bool(own.annotations)
        if is_named:
            labels = _find_labels(_existing(own.annotations, key), self.settings.format, key)
        elif root is None:
            return []
        else:
            labels = self._labels
        is_coco = labels.format == "coco"
        path = self._choose_coco_file(labels, role, is_named) if is_coco else labels.tree.root
        if path is None:
            return []
        if root is None or root.is_file():
            root = _folder_around(path)
        source = Source(role, path, images, root, self._with_keypoints, self.settings)
        if is_coco:
            return [source]
        tree = labels.tree if labels.tree.root == (images or root) else Tree(images or root)
        return [
            source._replace(annotations=own.path, format=labels.format, listing=own, tree=tree)
            for own in _choose_listings(labels.listings, role, is_named)
        ]

    def _choose_coco_file(self, labels: _Labels, role: str, is_named: bool) -> Path | None:
        files, root = labels.coco_files, labels.tree.root
        if root.is_file() or (is_named and len(files) == 1):
            return files[0] if is_named or role == "train" else None
        file = choose_coco_file(files, root, role, self.settings, self._with_keypoints)
        if is_named and file is None:
            raise InputError(f"data.{role}.annotations={root} has no {role} split. Name the file.")
        return file

    def other_labels(self, role: str, without_role: bool = False) -> list[Path]:
        """Return the label files under the root that are not the split `role`'s.

        With `without_role`, return only those whose path names no split.
        """
        labels, sources = self._labels, self.sources(role)
        roles = {own.path: own.role for own in labels.listings}
        roles |= {file: role_of(file.relative_to(labels.tree.root)) for file in labels.coco_files}
        read = {source.annotations for source in sources}
        return [path for path in roles if path not in read and not (without_role and roles[path])]


def find_other_splits(source: Source) -> Iterator[Source]:
    """Yield the sources of its root's other splits, as far as they are unambiguous."""
    layout = RootLayout(source.settings, source.with_keypoints)
    for role in ROLES:
        others = []
        with contextlib.suppress(InputError):
            if role != source.role:
                others = layout.sources(role)
        yield from (own for own in others if not own.annotations.samefile(source.annotations))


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
    zips = tree.files(".zip")
    raise InputError(
        f"{key}={path} holds no COCO annotation file (*.json) within 3 levels, and no labels of "
        f"another format: {', '.join(FORMATS)}. Name the folder that your labelling tool saved, "
        "or the labels with data.train.annotations and their images with data.train.images."
        + (f" A zip is read if you name it: {abridge(zips, 3)}." if zips else "")
    )


def _choose_listings(listings: list[Listing], role: str, is_named: bool) -> list[Listing]:
    found = [listing for listing in listings if listing.role == role]
    if found or not (is_named or role == "train"):
        return found
    is_one_split = len({listing.role for listing in listings}) == 1
    return listings if is_one_split else [listing for listing in listings if not listing.role]


def _folder_around(labels: Path) -> Path:
    """Return the folder in which to look for the images of a label file or folder."""
    if labels.is_dir():  # such as `labels`, or `labels/train`
        folder = labels.resolve()
        folder = folder.parent if role_of(Path(folder.name)) else folder
        return folder.parent if folder.name.lower() in (*_LABEL_FOLDERS, "masks") else labels
    in_subfolder = labels.resolve().parent.name.lower() in _LABEL_FOLDERS
    return labels.resolve().parent.parent if in_subfolder else labels.parent


def _existing(text: str, key: str) -> Path:
    path = user_path(text)
    if os.path.exists(path):  # noqa: PTH110 (unlike pathlib, it accepts overlong names)
        return unpacked(path)
    has_siblings = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)  # noqa: PTH112
    siblings = sorted(str(entry) for entry in path.parent.iterdir()) if has_siblings else []
    hint = suggest(str(path), siblings) if siblings else ""
    raise InputError(f"{key}={text}: there is no such file or folder. {hint}".strip())
