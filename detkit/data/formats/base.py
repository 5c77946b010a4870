"""What a label format provides: `find` says which files are its own, and `read` parses them.

A reader turns its files into COCO's terms with a `LabelBuilder`. The checks and repairs come after.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.schema import DataSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.roles import role_of
from detkit.images.decoding import SUFFIXES
from detkit.structures import Size
from detkit.utils.folders import walk

_MAX_DEPTH = 5  # folders below the root


class Tree:
    """The files under `root`, or that one file, listed once for all formats."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def _by_suffix(self) -> dict[str, dict[Path, list[str]]]:
        found: dict[str, dict[Path, list[str]]] = collections.defaultdict(dict)
        is_file = self.root.is_file()
        for folder, names in (
            [(self.folder, [self.root.name])] if is_file else walk(self.root, _MAX_DEPTH)
        ):
            for suffix, group in itertools.groupby(sorted(names, key=_suffix), _suffix):
                found[suffix][folder] = list(group)
        return dict(found)

    @functools.cached_property
    def folder(self) -> Path:
        """The root, or the folder of a root that is a file."""
        return self.root.parent if self.root.is_file() else self.root

    def names(self, *suffixes: str) -> dict[Path, list[str]]:
        """Return the sorted names of the files with any of the lower-case `suffixes`, by folder.

        For many files this is much faster than `files`.
        """
        found: dict[Path, list[str]] = collections.defaultdict(list)
        for suffix in suffixes:
            for folder, names in self._by_suffix.get(suffix, {}).items():
                found[folder] += names
        return {folder: sorted(found[folder]) for folder in sorted(found)}

    def files(self, *suffixes: str) -> list[Path]:
        """Return the files with any of the lower-case `suffixes`, such as ".xml"."""
        by_folder = (item for s in suffixes for item in self._by_suffix.get(s, {}).items())
        return [folder / name for folder, names in by_folder for name in names]

    def images(self) -> list[Path]:
        """Return the image files, sorted."""
        return sorted(self.files(*SUFFIXES))

    def by_role(self, files: Iterable[Path]) -> list["Listing"]:
        """Group label files into splits, by the names of the folders that they lie in."""
        groups = collections.defaultdict(list)
        role = functools.cache(lambda folder: role_of(folder.relative_to(self.folder)))
        for file in files:
            groups[role(file.parent)].append(file)
        return [Listing(own, _common_path(group), group) for own, group in groups.items()]


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _common_path(files: list[Path]) -> Path:
    return Path(os.path.commonpath(files))


class Listing(NamedTuple):
    """The label files of one split."""

    role: str | None  # "train", "val" or "test"; None if the layout does not say
    path: Path  # the file or folder that stands for them in messages
    files: Sequence[Path]
    detail: Any = None  # what else `find` has learnt for `read`, such as the class names


class Request(NamedTuple):
    """What a reader is asked for."""

    listing: Listing
    tree: Tree  # of the images: `data.ROLE.images` if that is set, or else the root
    problems: Problems
    settings: DataSettings = DataSettings()


class Format(NamedTuple):
    """A label format, as a module of this folder defines it under the name `FORMAT`."""

    find: Callable[[Tree], list[Listing]]  # empty if no file is of this format; cheap
    read: Callable[[Request], CocoFile]


class LabelBuilder:
    """Collects a split's classes, images and objects, in pixels, as the content of a COCO file.

    Classes get ids from 1 in the order of `class_names`. Those that only objects name follow,
    sorted, so that the order of the files does not matter.
    """

    def __init__(self, class_names: Iterable[str] = ()) -> None:
        self._categories: dict[str, dict[str, Any]] = {name: {} for name in class_names}
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_class(self, name: str, **fields: Any) -> None:
        """Declare a class. `fields` are COCO's, such as `keypoints` and `skeleton`."""
        self._categories.setdefault(name, {}).update(fields)

    def add_image(self, name: str, size: Size | None, path: str | Path | None = None) -> int:
        """Add an image of `size`, if that is known, and return its id.

        `name` identifies it in results and held-out lists, so it is relative and unique. Without
        a `path` it is searched for by that name, as a COCO file's images are.
        """
        entry: dict[str, Any] = {"id": len(self._images) + 1, "file_name": name}
        entry |= {"height": size[0], "width": size[1]} if size else {}
        self._images.append(entry | ({"found_at": str(path)} if path else {}))
        return entry["id"]

    def add_object(
        self,
        image: int,
        class_name: str,
        where: str,
        box: Sequence[float] | None = None,
        polygons: Sequence[Sequence[float]] | None = None,
        rle: Mapping[str, Any] | None = None,
        keypoints: Sequence[float] | None = None,
        is_crowd: bool = False,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Add an object.

        Args:
            image: What `add_image` returned.
            class_name: Its class.
            where: Its place in the user's files, for messages: "a.txt, line 3".
            box: x1, y1, x2, y2. By default that of the mask.
            polygons: Rings of x, y, x, y, ..., whose union is the mask.
            rle: The mask as COCO's RLE, in place of `polygons`.
            keypoints: COCO's flat list of x, y and visibility.
            is_crowd: It is neither learnt nor scored.
            attributes: Plain values by name.
        """
        entry: dict[str, Any] = {"id": where, "image_id": image, "category_id": class_name}
        entry["iscrowd"] = int(is_crowd)
        if rle is not None:
            counts = rle["counts"]
            text = counts.decode("ascii") if isinstance(counts, bytes) else counts
            entry["segmentation"] = {"size": list(rle["size"]), "counts": text}
        elif polygons:
            entry["segmentation"] = [list(ring) for ring in polygons]
        if box is None and polygons:
            points = np.concatenate([np.reshape(ring, (-1, 2)) for ring in polygons])
            box = [*points.min(0).tolist(), *points.max(0).tolist()]
        if box is not None:
            entry["bbox"] = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
        elif rle is not None and isinstance(rle["counts"], bytes):
            entry["bbox"] = coco_mask.toBbox(dict(rle)).tolist()
        entry |= {"keypoints": list(keypoints)} if keypoints else {}
        entry |= {"attributes": dict(attributes)} if attributes else {}
        self._annotations.append(entry)

    def finish(self) -> CocoFile:
        """Return all that was added."""
        for name in sorted({entry["category_id"] for entry in self._annotations}):
            self.add_class(name)
        ids = {name: id for id, name in enumerate(self._categories, 1)}
        categories = [{"id": ids[n], "name": n, **own} for n, own in self._categories.items()]
        for entry in self._annotations:
            entry["category_id"] = ids[entry["category_id"]]
        return CocoFile(self._images, categories, self._annotations, None)
