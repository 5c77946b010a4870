"""An index of the images under a folder, searched by the end of a path from any computer."""

import collections
import functools
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from detkit.errors import InputError
from detkit.images.decoding import SUFFIXES
from detkit.utils.folders import walk

_MAX_DEPTH = 6
_MAX_FILES = 5_000_000
# Label Studio puts a hash before a name when it uploads the file, and again when it exports it.
_HASH = re.compile(r"[0-9a-f]{8}(-|__)(?=.)")
_FORMATS = {"jpeg": "jpg", "jfif": "jpg", "tiff": "tif"}

Rank = Callable[[Path], Any]  # of a folder; the highest is preferred


def path_parts(name: str) -> list[str]:
    """Split a path from any system into parts, in one letter case and Unicode form."""
    name = unicodedata.normalize("NFKC", urllib.parse.unquote(name)).casefold().strip("\0")
    return name.replace("\\", "/").replace("?d=", "/").strip().split("/")


class Namesakes:
    """The files of one name whose last `depth` folders have the same names: a node of a trie."""

    def __init__(self, files: list[tuple[Path, list[str], str]], depth: int, rank: Rank) -> None:
        self._files, self.depth, self._rank = files, depth, rank  # folder, its parts, file name

    @functools.cached_property
    def by_folder(self) -> dict[str, "Namesakes"]:
        """These files, grouped by the name of the next folder up."""
        groups = collections.defaultdict(list)
        for file in self._files:
            if self.depth < len(parts := file[1]):
                groups[parts[-1 - self.depth]].append(file)
        return {key: Namesakes(files, self.depth + 1, self._rank) for key, files in groups.items()}

    @functools.cached_property
    def best(self) -> list[str]:
        """The paths of the distinct files in the folders of the highest rank."""
        top = max(self._rank(folder) for folder, _, _ in self._files)
        paths = [folder / name for folder, _, name in self._files if self._rank(folder) == top]
        if len(paths) > 1:
            paths = sorted({path.resolve(): path for path in reversed(paths)}.values())
        return [str(path) for path in paths]


class ImageIndex:
    """The images under `root`. A search takes the same time however many share a name."""

    def __init__(self, root: Path, rank: Rank, key: str) -> None:
        """`rank` decides between equal matches. `key` is the config key that errors advise."""
        self._rank = functools.cache(rank)
        self._nodes: dict[tuple[str, str], Namesakes] = {}
        self._files = collections.defaultdict(list)
        count = 0
        for folder, names in walk(root, _MAX_DEPTH):
            parts = path_parts(str(folder))
            for name in names:
                if name[name.rfind(".") :].lower() in SUFFIXES:
                    count += 1
                    file = (folder, parts, name)
                    for form in _forms_on_disk(path_parts(name)[-1]):
                        self._files[form].append(file)
            if count > _MAX_FILES:
                raise InputError(f"{root} holds too many images to search. Set {key}.")

    def find(self, name: str) -> Namesakes | None:
        """Return the files whose path ends most like `name`, or None if none has that name."""
        *folders, base = path_parts(name)
        form = next((form for form in _forms_as_listed(base) if form in self._files), None)
        if form is None:
            return None
        node = self._nodes.setdefault(form, Namesakes(self._files[form], 0, self._rank))
        while folders and (deeper := node.by_folder.get(folders.pop())):
            node = deeper
        return node


def _with_format(name: str) -> str:
    """Respell `a.jpeg` as `a.jpg`. A file of another format may be a mask, and is no match."""
    stem, dot, suffix = name.rpartition(".")
    return stem + dot + _FORMATS.get(suffix, suffix)


def _without_hashes(name: str) -> Iterator[str]:
    while found := _HASH.match(name):
        name = name[found.end() :]
        yield name


def _as_uploaded(name: str) -> str:
    """Return `name` as Label Studio stores it: no spaces and no brackets."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _forms_on_disk(name: str) -> Iterator[tuple[str, str]]:
    yield "exact", name
    yield "stem", name.rpartition(".")[0]
    yield "format", (name := _with_format(name))
    yield "uploaded", _as_uploaded(name)
    yield from (("hashed", plain) for plain in _without_hashes(name))


def _forms_as_listed(name: str) -> Iterator[tuple[str, str]]:
    """Yield the keys to look up, best first.

    Hashes come off one side only: `20240101-a.jpg` is not `20240102-a.jpg`.
    """
    yield "exact", name
    yield "stem", name
    yield "format", (name := _with_format(name))
    yield "hashed", name
    for plain in _without_hashes(name):
        yield from (("format", plain), ("uploaded", plain))
