"""Resolves each `file_name` to an image on disk, even if it was written on another computer."""

import collections
import functools
import os
import unicodedata
import urllib.parse
from pathlib import Path

from detkit.data.checks.problems import Problems
from detkit.data.formats.layouts import Source, words_of
from detkit.data.split import Split
from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES
from detkit.utils.files import walk

_MAX_DEPTH = 6
_MAX_FILES = 5_000_000
_SAMPLE_SIZE = 50


def locate_images(split: Split, source: Source, problems: Problems) -> None:
    """Fill `split.paths` in place. An image that is not found gets an empty path."""
    key = f"data.{source.role}.images"
    folder = source.images or _best_folder(split, source)
    names = split.names.tolist()
    paths = [os.path.join(folder, name) for name in names]  # noqa: PTH118 (pathlib is slow)
    paths = [path if os.path.isfile(path) else "" for path in paths]  # noqa: PTH113
    # If most names resolve, a file of the same name outside this folder is a different image.
    # So is a file that another entry already owns.
    is_settled = source.images or 2 * paths.count("") <= len(paths)
    finder = _Finder(folder if is_settled else source.root, source.annotations, key)
    owners = {path: name for path, name in zip(paths, names, strict=True) if path}
    for image, name in enumerate(names):
        if not paths[image]:
            found = finder.find(name) or finder.find(split.aliases[image])
            if found and _parts(owners.setdefault(found, name)) == _parts(name):
                paths[image] = found
                problems.add(split.file, "path_repaired", [f"{name} is {found}"])
    split.paths[:] = paths


def _best_folder(split: Split, source: Source) -> Path:
    """Return the folder in which most file names resolve as written; on a tie, the nearest."""
    beside, root = source.annotations.parent, source.root
    split_name = source.annotations.stem.rpartition("_")[2]  # instances_train2017 -> train2017
    folders = [
        beside / split_name,
        beside / "images" / split_name,
        root / split_name,
        root / "images" / split_name,
    ]
    folders += [beside, beside / "images", beside / "data", root / "images", root]
    folders.append(beside / split.image_folder)
    sample = split.names[:: max(1, len(split) // _SAMPLE_SIZE)].tolist()
    return max(folders, key=lambda f: sum(os.path.isfile(f / name) for name in sample))  # noqa: PTH113


def _parts(name: str) -> list[str]:
    name = unicodedata.normalize("NFKC", urllib.parse.unquote(name)).casefold().strip("\0")
    return name.replace("\\", "/").replace("?d=", "/").strip().split("/")


class _Finder:
    """Searches a folder tree for the image whose path ends most like a given name."""

    def __init__(self, root: Path, annotations: Path, key: str) -> None:
        self._root, self._annotations, self._key = root, annotations, key
        self._words = set(words_of(Path(*annotations.parts[-2:]))) - {"json"}

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        files = collections.defaultdict(list)
        for folder, names in walk(self._root, _MAX_DEPTH):
            for name in names:
                if (path := folder / name).suffix.lower() in SUFFIXES:
                    files[_parts(path.stem)[-1]].append(path)
            if len(files) > _MAX_FILES:
                raise InputError(f"{self._root} holds too many images to search. Set {self._key}.")
        return files

    def find(self, name: str) -> str:
        target = _parts(name)
        stem, dot, _ = target[-1].rpartition(".")
        # Label Studio puts a hash before an uploaded file's name.
        prefix, _, plain = stem.partition("-")
        is_hash = len(prefix) == 8 and all(digit in "0123456789abcdef" for digit in prefix)
        for key in (stem if dot else "", target[-1], plain if is_hash else ""):
            found = self._by_stem.get(key, []) if key else []
            # A file of another image format may be a mask or a visualisation.
            found = [path for path in found if not dot or _format(path.name) == _format(target[-1])]
            if found:
                return str(self._choose(found, target, name))
        return ""

    def _choose(self, paths: list[Path], target: list[str], name: str) -> Path:
        def similarity(path: Path) -> tuple[int, ...]:
            pairs = zip(reversed(_parts(str(path))), reversed(target), strict=False)
            shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(target))
            is_beside = path.is_relative_to(self._annotations.parent)
            return shared, is_beside, len(self._words & set(words_of(path.parent)))

        best = max(map(similarity, paths))
        paths = [path for path in paths if similarity(path) == best]
        if len({path.resolve() for path in paths}) > 1:
            raise InputError(
                f"{self._annotations}: {name} could be any of {abridge(paths)}. "
                f"Name the right folder with {self._key}=FOLDER."
            )
        return paths[0]


def _format(name: str) -> str:
    suffix = name.lower().rpartition(".")[2]
    return {"jpeg": "jpg", "jfif": "jpg", "tiff": "tif"}.get(suffix, suffix)
