"""Finds each split's annotation file under `data.root`, whichever tool laid the folder out."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detkit.config.schema import DataSettings
from detkit.data.formats.roles import ROLES, role_of, words_of
from detkit.errors import InputError, abridge, suggest
from detkit.utils.folders import walk

_MAX_DEPTH = 3  # folders below the root
_SNIFF_BYTES = 1 << 16  # bytes read from each end of a file to tell what it is
_LABEL_FOLDERS = ("annotations", "labels")
_OTHER_TASKS = {"captions", "panoptic", "stuff"}


class Source(NamedTuple):
    """Where one split's annotations and images are."""

    role: str  # "train", "val" or "test"
    annotations: Path
    images: Path | None  # the folder that the user named
    root: Path  # under which images are searched for otherwise
    with_keypoints: bool = False  # whether to read keypoints
    settings: DataSettings = DataSettings()

    @property
    def export(self) -> Path:
        """The folder that the labelling tool saved this file in, with its images."""
        beside = self.annotations.parent
        return beside.parent if beside.name.lower() in _LABEL_FOLDERS else beside


def find_source(settings: DataSettings, role: str, with_keypoints: bool = False) -> Source | None:
    """Return the source of the split `role`, or None if the data set has no such split.

    A single file with no role in its name is the training split.
    """
    split_settings = getattr(settings, role)
    images = (
        _existing(split_settings.images, f"data.{role}.images") if split_settings.images else None
    )
    root = _existing(settings.root, "data.root") if settings.root else None
    if split_settings.annotations:
        file = _existing(split_settings.annotations, f"data.{role}.annotations")
    elif root is None or (file := _find_file(root, role, settings, with_keypoints)) is None:  # type: ignore[assignment]
        return None
    if root is None or root.is_file():
        in_subfolder = file.resolve().parent.name.lower() in _LABEL_FOLDERS
        root = file.resolve().parent.parent if in_subfolder else file.parent
    return Source(role, file, images, root, with_keypoints, settings)


def find_other_splits(source: Source) -> Iterator[Source]:
    """Yield the sources of the data set's other splits, as far as they are unambiguous."""
    for role in ROLES:
        other = None
        with contextlib.suppress(InputError):
            if role != source.role:
                other = find_source(source.settings, role, source.with_keypoints)
        if other and not other.annotations.samefile(source.annotations):
            yield other


def find_other_annotation_files(source: Source, without_role: bool = False) -> list[Path]:
    """Return the other COCO files under the source's root.

    With `without_role`, return only those whose path names no split.
    """
    files = [file for file in _coco_files(source.root) if file != source.annotations]
    return [file for file in files if not (without_role and role_of(file.relative_to(source.root)))]


def _existing(text: str, key: str) -> Path:
    path = Path(text).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (unlike pathlib, it accepts overlong names)
        return path
    has_siblings = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)  # noqa: PTH112
    siblings = sorted(str(entry) for entry in path.parent.iterdir()) if has_siblings else []
    hint = suggest(str(path), siblings) if siblings else ""
    raise InputError(f"{key}={text}: there is no such file or folder. {hint}".strip())


def _find_file(root: Path, role: str, settings: DataSettings, with_keypoints: bool) -> Path | None:
    if root.is_file():
        return root if role == "train" else None
    files = list(_coco_files(root))
    if not files:
        raise InputError(
            f"data.root={root} holds no COCO annotation file (*.json) within {_MAX_DEPTH} levels. "
            "Export your labels in the COCO format and unpack them there, or name the file with "
            f"data.{role}.annotations."
        )
    roles = {file: role_of(file.relative_to(root)) for file in files}
    found = [file for file in files if roles[file] == role]
    if role == "train" and not found:
        named = [getattr(settings, other).annotations for other in ("val", "test")]
        taken = {Path(name).expanduser().resolve() for name in named if name}
        rest = [file for file in files if file.resolve() not in taken]
        found = [file for file in rest if roles[file] is None] or (rest if len(files) == 1 else [])
    # COCO keeps the same objects a second time, with keypoints.
    found = [file for file in found if ("keypoints" in file.name) == with_keypoints] or found
    if len(found) > 1:
        raise InputError(
            f"data.root={root} holds several files that could be the {role} split: "
            f"{abridge(found, 10)}. Choose one with data.{role}.annotations=FILE."
        )
    return found[0] if found else None


def _coco_files(root: Path) -> Iterator[Path]:
    for folder, names in walk(root, _MAX_DEPTH):
        for name in names:
            if name.lower().endswith(".json") and not _OTHER_TASKS & set(words_of(Path(name))):
                file = folder / name
                if _looks_like_coco(file):
                    yield file


def _looks_like_coco(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            head = stream.read(_SNIFF_BYTES)
            stream.seek(max(stream.seek(0, os.SEEK_END) - _SNIFF_BYTES, 0))
            tail = stream.read()
    except OSError:
        return True  # reading it will report the error
    text = (head + tail).replace(b"\0", b"").strip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    # A split that is truncated or damaged must be reported, not skipped.
    if file.stem.lower() in (name for names in ROLES.values() for name in names):
        return True
    if not text.endswith((b"}", b"]")):
        return role_of(Path(*file.parts[-2:])) is not None or b'"images"' in text
    return text.startswith(b"{") and bool(
        re.search(rb'"(images|annotations|categories)"\s*:\s*\[', text)
    )
