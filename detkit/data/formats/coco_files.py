"""Finds the COCO files under a folder, and the one among them that holds a split."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from detkit.config.schema import DataSettings
from detkit.data.formats.roles import ROLES, role_of, words_of
from detkit.errors import InputError, abridge
from detkit.utils.files import user_path
from detkit.utils.folders import walk

_MAX_DEPTH = 3  # folders below the root
_SNIFF_BYTES = 1 << 16  # bytes read from each end of a file to tell what it is
_OTHER_TASKS = {"captions", "panoptic", "stuff"}


def find_coco_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` that are COCO files, or may be damaged ones."""
    for folder, names in walk(root, _MAX_DEPTH):
        for name in names:
            if name.lower().endswith(".json") and not _OTHER_TASKS & set(words_of(Path(name))):
                file = folder / name
                if _looks_like_coco(file):
                    yield file


def choose_coco_file(
    files: list[Path], root: Path, role: str, settings: DataSettings, with_keypoints: bool
) -> Path | None:
    """Return the one of the COCO `files` under `root` that is the split `role`, if any."""
    roles = {file: role_of(file.relative_to(root)) for file in files}
    found = [file for file in files if roles[file] == role]
    if role == "train" and not found:
        named = [getattr(settings, other).annotations for other in ("val", "test")]
        taken = {user_path(name).resolve() for name in named if name}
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


def is_surely_coco(file: Path) -> bool:
    """Return whether `file` has keys that only COCO has; another tool's may be `train.json` too."""
    text = _ends_of(file) or b""
    if b'"FeatureCollection"' in text and b'"images"' not in text:  # its properties have any names
        return False
    return text.startswith(b"{") and bool(re.search(rb'"images"\s*:\s*\[|"category_id"\s*:', text))


def _ends_of(file: Path) -> bytes | None:
    try:
        with file.open("rb") as stream:
            head = stream.read(_SNIFF_BYTES)
            stream.seek(max(stream.seek(0, os.SEEK_END) - _SNIFF_BYTES, 0))
            tail = stream.read()
    except OSError:
        return None
    return (head + tail).replace(b"\0", b"").strip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def _looks_like_coco(file: Path) -> bool:
    if (text := _ends_of(file)) is None:
        return True  # reading it will report the error
    # A split that is truncated or damaged must be reported, not skipped.
    if file.stem.lower() in (name for names in ROLES.values() for name in names):
        return True
    if file.name.lower() == "notes.json":  # Label Studio lists a YOLO set's categories there
        return b'"images"' in text
    if not text.endswith((b"}", b"]")):
        return role_of(Path(*file.parts[-2:])) is not None or b'"images"' in text
    return text.startswith(b"{") and bool(
        re.search(rb'"(images|annotations|categories)"\s*:\s*\[', text)
    )
