"""Reads what describes a YOLO set: a `data.yaml`, Darknet's `obj.data`, or a list of classes."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from detkit.config.schema.keypoints import COCO_SIGMAS, KeypointHeadSettings, numbered_points
from detkit.data.classes import as_text
from detkit.data.formats.base import Tree
from detkit.data.formats.cache import is_cached
from detkit.data.formats.coco_keypoints import MAX_POINTS
from detkit.data.formats.json_file import as_number
from detkit.data.formats.roles import ROLES, role_of
from detkit.errors import InputError, abridge, first_line
from detkit.utils.files import decode_text, read_bytes

MAX_DESCRIPTION_BYTES = 1 << 20
_SUFFIXES = (".yaml", ".yml", ".data")
_USUAL_STEMS = ("data", "dataset", "obj")
# A model's YAML has `nc` too, and a run's has `val: true`.
_HAS_NAMES = re.compile(r"""(^|[{,]) *["']?names["']?\s*[:=]""", re.MULTILINE | re.IGNORECASE)
_HAS_TRAIN = re.compile(r"""^ *["']?train["']?[ \t]*[:=].*[/\\]""", re.MULTILINE | re.IGNORECASE)
_LINE = re.compile(r"^[ \t]*\d+(\.0*)?([ \t]+[-+.,\deE]+){4,}[ \t]*(#.*)?$", re.MULTILINE)
_NAMES_FILE = re.compile(
    r".*\.(names|labels)|(.*classes|class.?(names|list)|labels|label.?map|names)\.txt",
    re.IGNORECASE,
)


class Pose(NamedTuple):
    """The keypoints that follow the box in each line."""

    points: int
    values: int  # for each point: x and y, and with 3 its visibility
    names: Mapping[int, list[str]] = {}  # by class index
    flips: list[int] | None = None  # each point's mirror image

    def fields_of(self, index: int) -> dict[str, Any]:
        """Return the fields of the COCO category for the class `index`."""
        is_person = self.flips == KeypointHeadSettings().flip_indices  # as in COCO
        default = list(COCO_SIGMAS) if is_person else numbered_points(self.points)
        names = self.names.get(index, default)
        if self.flips is None:
            return {"keypoints": names}
        pairs = [[names[a], names[b]] for a, b in enumerate(self.flips) if a < b]
        return {"keypoints": names, "flip_pairs": pairs}


class Description(NamedTuple):
    """What is known of a YOLO set besides its label files."""

    folder: Path  # absolute; where its paths start
    file: Path | None = None
    splits: Mapping[str, list[str]] = {}  # by role: folders, images and lists of them, as written
    prefix: str = ""  # what `path` puts before them
    names: Mapping[int, str] | None = None
    pose: Pose | None = None


def absolute(path: Path) -> Path:
    """Return `path` from the top and without `..`, but with its links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def read_text(file: Path, max_bytes: int = MAX_DESCRIPTION_BYTES) -> str:
    """Return a text file's content."""
    return decode_text(read_bytes(file, max_bytes), file)


def find_descriptions(tree: Tree) -> list[Path]:
    """Return the file that describes each YOLO set in `tree`, but none inside another's folder."""
    found: list[Path] = []
    for folder, names in tree.names(*_SUFFIXES).items():  # parents come first
        if any(folder.is_relative_to(file.parent) for file in found):
            continue
        files = [folder / name for name in names if _is_description(folder / name)]
        files = [file for file in files if file.suffix.lower() != ".data"] or files
        files = [file for file in files if file.stem.lower() in _USUAL_STEMS] or files
        if len(files) > 1 and not _agree(files):
            raise InputError(
                f"{folder} describes several YOLO sets: {abridge(file.name for file in files)}. "
                f"Choose one, as with data.root={files[0]}."
            )
        found += files[:1]
    return found


def _agree(files: list[Path]) -> bool:
    first, *others = (read_description(file)._replace(file=None) for file in files)
    return all(other == first for other in others)


def description_around(folder: Path) -> Description:
    """Describe a part of a set, such as `train/labels`, with the classes of the whole."""
    whole, description = folder, Description(folder)
    while not description.names and (role_of(Path(whole.name)) or whole.name.lower() == "labels"):
        whole = whole.parent
        names = [name for name in _listed(whole) if name.lower() in ("data.yaml", "dataset.yaml")]
        if names:
            return read_description(whole / names[0])._replace(folder=folder, splits={}, prefix="")
        description = Description(folder, names=find_names([folder, whole]))
    return description


def _is_description(file: Path) -> bool:
    text = head_of(file, MAX_DESCRIPTION_BYTES)
    return bool(_HAS_NAMES.search(text) or _HAS_TRAIN.search(text))


def read_description(file: Path) -> Description:
    """Parse Ultralytics' YAML, or Darknet's lines of `key = value`."""
    text, folder = read_text(file), absolute(file.parent)
    if file.suffix.lower() == ".data":
        content = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    else:
        content = _parse_yaml(text, file)
    fields = {key.strip().lower(): value for key, value in content.items()}
    splits = {
        role: entries
        for role in ROLES
        if (entries := [e for key in ROLES[role][:3] for e in _entries(fields.get(key))])
    }
    prefix = "".join(_entries(fields.get("path"))[:1])
    description = Description(folder, file, splits, prefix)
    names = _names(fields.get("names"), description)
    return description._replace(names=names, pose=_pose(fields, names or {}, file))


def _parse_yaml(text: str, file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(text, yaml.BaseLoader)  # all as text: a class may be `no` or `007`
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_escape = "escape" in str(error.problem)
        hint = " Put a path with backslashes in single quotes." if is_escape else ""
        raise InputError(f"{file}, line {line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{file} is not valid YAML: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold keys with values, such as 'names: [cat, dog]'.")
    return content


def _entries(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = (item.strip() for item in items if isinstance(item, str))
    return [text for text in texts if text.lower() not in ("", "~", "null", "none")]


def _names(value: Any, description: Description) -> dict[int, str] | None:
    if not value:
        return None
    if isinstance(value, str):
        file = locate(value.strip(), description)
        if file and file.is_file():
            return read_names(file)
        if "." in value:  # a file of names may lie elsewhere
            return None
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    names = {str(index).strip(): name for index, name in pairs}
    if isinstance(value, str) or not all(
        index.isdecimal() and len(index) < 10 and isinstance(name, str)
        for index, name in names.items()
    ):
        raise InputError(
            f"{description.file}: 'names' must be a list, as in [cat, dog], or lines such as "
            "'0: cat', with a space after the colon."
        )
    return {int(index): as_text(name).strip() for index, name in names.items()}


def _integers(value: Any) -> list[int]:
    items = value if isinstance(value, list) else []
    is_valid = all(isinstance(item, str) and item.isdecimal() and len(item) < 10 for item in items)
    return [int(item) for item in items] if is_valid else []


def _pose(fields: dict[str, Any], classes: Mapping[int, str], file: Path) -> Pose | None:
    if not fields.get("kpt_shape"):
        return None
    shape = _integers(fields["kpt_shape"])
    if len(shape) != 2 or shape[1] not in (2, 3) or not 1 <= shape[0] <= MAX_POINTS:
        raise InputError(
            f"{file}: kpt_shape must be [N, 2] or [N, 3], for up to {MAX_POINTS:,} points."
        )
    count, flips = shape[0], _integers(fields.get("flip_idx"))
    if fields.get("flip_idx") and sorted(flips) != list(range(count)):
        raise InputError(f"{file}: flip_idx must list each of 0 to {count - 1} once.")
    if any(flips[other] != point for point, other in enumerate(flips)):
        raise InputError(f"{file}: flip_idx must swap points in pairs, as a mirror does.")
    listed = fields.get("kpt_names")
    names = {}
    for index, name in classes.items():
        own = listed.get(str(index), listed.get(name)) if isinstance(listed, dict) else listed
        if own and len(set(points := _entries(own))) == len(points) == count:
            names[index] = points
        elif own:
            raise InputError(f"{file}: kpt_names must give '{name}' {count} different names.")
    return Pose(count, shape[1], names, flips or None)


def head_of(file: Path, size: int = 4096) -> str:
    """Return the ASCII of a text file's start, to tell what it is; "" if it cannot be read."""
    try:
        with file.open("rb") as stream:
            head = stream.read(size)
    except OSError:
        return ""
    return head.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n").strip()


def has_labels(file: Path, as_fractions: bool = False) -> bool:
    """Return whether a text file has an index and four numbers in one of its first lines."""
    lines = (found[0].replace(",", ".").split() for found in _LINE.finditer(head_of(file)))
    return any(not as_fractions or all(0 <= as_number(n) <= 1 for n in own[1:5]) for own in lines)


def is_names_file(folder: Path, name: str) -> bool:
    """Return whether a file lists class names, and is not the labels of a `classes.jpg`."""
    return _NAMES_FILE.fullmatch(name) is not None and not has_labels(folder / name)


def read_names(file: Path) -> dict[int, str]:
    """Read a class name from each line that is not blank."""
    return dict(enumerate(filter(None, map(str.strip, read_text(file).splitlines()))))


def find_names(folders: list[Path]) -> dict[int, str] | None:
    """Read the file of class names in the first of `folders` that has one."""
    for folder in folders:
        files = [folder / name for name in _listed(folder) if is_names_file(folder, name)]
        files = [file for file in files if file.is_file()]
        # labelImg saves its classes.txt with the labels, so that is the one that they follow.
        files = [file for file in files if file.name.lower() == "classes.txt"] or files
        tables = [names for file in files if (names := read_names(file))]
        if any(names != tables[0] for names in tables):
            raise InputError(
                f"{folder} has different lists of classes: {abridge(file.name for file in files)}. "
                "Name the right one in a data.yaml there, as in 'names: obj.names'."
            )
        if tables:
            return tables[0]
    return None


def _listed(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name[0] != ".")  # noqa: PTH208 (pathlib is slow)
    except OSError:
        return []


def locate(written: str, description: Description, is_named: bool = False) -> Path | None:
    """Return what a path in a YOLO set stands for, although it may be another computer's.

    That is its longest ending that lies in the set's folder, or else the path as written. If the
    user named the description itself, the path as written comes first.
    """
    folder = description.folder
    parts = Path(description.prefix.replace("\\", "/"), written.replace("\\", "/"))
    literal = absolute(folder / os.path.expanduser(parts))  # noqa: PTH111 (it never raises)
    may_leave = not is_cached(folder) or is_cached(literal)  # a zip names its own files only
    exists = may_leave and "\0" not in str(literal) and os.path.exists(literal)  # noqa: PTH110
    if exists and (is_named or literal.is_relative_to(folder)):
        return literal
    found = (_below(folder, ending) for ending in _endings(parts))
    return next(filter(None, found), literal if exists else None)


def _endings(path: Path) -> Iterator[tuple[str, ...]]:
    """Yield the endings of `path` that name the same split: `test/images` is not `images`."""
    parts = tuple(part for part in path.parts if part not in ("..", path.anchor))
    role = role_of(Path(*parts[-2:]))
    for start in range(len(parts)):
        if role_of(Path(*parts[start:][-2:])) == role:
            yield parts[start:]


def _below(folder: Path, parts: tuple[str, ...]) -> Path | None:
    """Follow `parts` down from `folder`, in any letter case."""
    for part in parts:
        if not os.path.exists(folder / part):  # noqa: PTH110 (it accepts overlong names)
            part = next((n for n in _listed(folder) if n.casefold() == part.casefold()), "")
        if not part:
            return None
        folder = folder / part
    return folder
