"""Reads a COCO annotation file into a `Split`, and records what it repairs."""

import array
import dataclasses
import json
import math
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.attributes import AttributeCollector
from detkit.data.checks.problems import Problems
from detkit.data.checks.repairs import RawSplit
from detkit.data.classes import Key, as_text, make_class_table
from detkit.data.formats.coco_keypoints import KeypointReader
from detkit.data.formats.json_file import CocoFile, as_id, as_number, gc_paused, read_coco_file
from detkit.data.masks import SegmentationsBuilder
from detkit.data.split import OBJECT, Split, string_array
from detkit.errors import InputError
from detkit.images.decoding import MAX_PIXELS

WRITER = "detkit"  # as `info.contributor`: the file means what it says
# Entries of one file name are different images if any of these differs.
_IDENTITY = ("coco_url", "path", "folder", "video_id", "frame_id")


class _Images(NamedTuple):
    listings: dict[Any, int]  # by id: an index into `rows`
    rows: list[int]  # the image of each distinct id
    merged: dict[Any, Any]  # as `Split.merged_ids`
    ids: list[str]
    names: list[str]
    aliases: list[str]
    paths: list[str]
    sizes: list[tuple[int, int]]


def read_annotations(
    file: Path, problems: Problems, with_keypoints: bool = False, with_attributes: bool = False
) -> RawSplit:
    """Parse a COCO file. `RawSplit.finish` repairs the geometry once image sizes are known."""
    with gc_paused():
        return to_raw_split(read_coco_file(file), file, problems, with_keypoints, with_attributes)


def to_raw_split(
    content: CocoFile,
    file: Path,
    problems: Problems,
    with_keypoints: bool = False,
    with_attributes: bool = False,
    format: str = "coco",
) -> RawSplit:
    """Turn a COCO file's content into arrays, or what the reader of another `format` built."""
    is_coco = format == "coco"
    info = content.info if isinstance(content.info, dict) else {}
    has_habits = is_coco and info.get("contributor") != WRITER
    with gc_paused():
        images = _read_images(content.images, file, problems, is_coco)
        attributes = AttributeCollector() if with_attributes else None
        reader = _ObjectReader(images.listings, file, problems, attributes, is_coco, has_habits)
        points = KeypointReader() if with_keypoints else None
        reader.read(points.watch(content.annotations) if points else content.annotations)
    numbers = np.frombuffer(reader.numbers, np.float64).reshape(-1, 8)
    listings, keys = numbers[:, 4:6].T.astype(np.int64)
    uses = dict(zip(reader.keys, np.bincount(keys).tolist(), strict=True))
    classes, labels = make_class_table(content.categories, uses, file, problems)

    objects = np.zeros(len(reader.ids), OBJECT)
    objects["bbox"], objects["area"] = numbers[:, :4], numbers[:, 6]
    objects["image"] = np.array([*images.rows, -1])[listings]
    by_key = np.array([labels.get(key, -1) for key in reader.keys], np.int32)
    objects["label"] = by_key[keys]
    objects["crowd"], objects["row"] = numbers[:, 7] > 0, np.arange(len(objects))
    folder = info.get("image_folder")
    split = Split(
        file,
        classes,
        ids=string_array(images.ids),
        names=string_array(images.names),
        aliases=string_array(images.aliases),
        paths=string_array(images.paths),
        sizes=np.array(images.sizes, np.int64).reshape(-1, 2),
        objects=objects,
        shapes=reader.shapes.finish(),
        image_folder=folder if isinstance(folder, str) else "",
        attributes=attributes.finish() if attributes else {},
        annotation_ids=_as_json(reader.ids, is_coco) if with_attributes else None,
        merged_ids=images.merged,
        format=format,
        has_class_ids=format in ("coco", "yolo"),
    )
    raw = RawSplit(split, reader.ids, problems)
    raw.has_habits = has_habits
    raw.in_fractions = format == "yolo"
    raw.listings = listings if images.merged else None
    raw.from_label_studio = str(info.get("contributor")).casefold() == "label studio"
    raw.loose_keypoints = _loose_keypoints(content.categories, labels, raw) if is_coco else None
    raw.report("iscrowd_missing", np.isnan(numbers[:, 7]))
    if points:
        found = points.finish(
            content.categories, classes, labels, objects["label"], file, raw.report, problems
        )
        raw.split = dataclasses.replace(split, keypoints=found)
    elif raw.loose_keypoints is None:  # those have a message of their own
        posed = (own for own in content.categories if own.get("keypoints"))
        raw.unread_keypoints = [as_text(own.get("name", own.get("id"))) for own in posed]
    return raw


def _as_json(ids: list[Any], is_coco: bool) -> np.ndarray:
    usable = (id if is_coco and type(id) in (int, str) else None for id in ids)
    return string_array([json.dumps(id) for id in usable])


def _loose_keypoints(categories: list[Any], labels: dict[Key, int], raw: RawSplit) -> int | None:
    """Return the label of Label Studio's class for keypoints, unless they are all there is."""
    for entry in categories:
        is_theirs = raw.from_label_studio or entry.get("supercategory") == "default"
        if is_theirs and entry.get("name") == "default" and entry.get("keypoints"):
            label, used = labels.get(as_id(entry["id"])), raw.split.objects["label"]
            has_hosts = ((used >= 0) & (used != label)).any()
            return label if has_hosts or not (used == label).any() else None
    return None


def _by_id(numbered: tuple[int, Any]) -> tuple[int, Any]:
    """Return an image's sort key, so that score ties break by image id as in pycocotools."""
    written = numbered[1].get("id") if isinstance(numbered[1], dict) else None
    if isinstance(written, int | str):
        return isinstance(written, str), written
    return 2, numbered[0]


def _read_images(entries: list[Any], file: Path, problems: Problems, is_coco: bool) -> _Images:
    if not entries:
        raise InputError(f"{file} lists no images.")
    images = _Images({}, [], {}, [], [], [], [], [])
    by_file: dict[tuple[Any, ...], tuple[int, Any]] = {}  # the image, and its first id
    for position, entry in sorted(enumerate(entries), key=_by_id):
        if not isinstance(entry, dict):
            raise InputError(
                f"{file}: image {position} must be an object with 'id' and 'file_name'."
            )
        alias = as_text(entry.get("coco_url") or "")
        name = as_text(
            entry.get("file_name") or entry.get("filename") or entry.get("path") or alias
        )
        written = entry.get("id")
        if (key := as_id(written)) is None:
            key = written = position
            problems.add(file, "image_id_missing", [name])
        if key in images.listings:
            if _plain(first := images.names[images.rows[images.listings[key]]]) != _plain(name):
                raise InputError(
                    f"{file}: image id {key} is used for both {first} and {name}, so their labels "
                    "are ambiguous. Give each image its own id."
                )
            problems.add(file, "image_listed_twice", [name])
            continue
        height, width = as_number(entry.get("height")), as_number(entry.get("width"))
        if not (height >= 1 and width >= 1):
            height = width = 0
            problems.add(file, "size_missing", [name], int(is_coco))
        elif height * width > MAX_PIXELS:
            raise InputError(
                f"{file}: {name} has a listed size over the limit of {MAX_PIXELS:,} pixels."
            )
        path = "" if is_coco else entry.get("found_at", "")  # only a reader may say so
        marks = [str(entry.get(field)) for field in _IDENTITY] if is_coco else [path]
        identity = (_plain(name), height, width, *marks)
        row, first_id = by_file.setdefault(identity if name else (key,), (len(images.ids), key))
        images.listings[key] = len(images.rows)
        images.rows.append(row)
        if first_id != key:
            images.merged[key] = first_id
            problems.add(file, "image_ids_merged", [f"{name}: ids {first_id} and {key}"])
            continue
        images.ids.append(json.dumps(written) if isinstance(written, str) else str(key))
        images.names.append(name)
        images.aliases.append(alias.rpartition("/")[2])
        images.paths.append(path)
        images.sizes.append((round(height), round(width)))
    return images


def _plain(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


class _ObjectReader:
    """Parses annotations into flat arrays.

    Its loop runs a million times on a large set, so each field's common case comes first.
    """

    def __init__(
        self,
        images: dict[Any, int],
        file: Path,
        problems: Problems,
        attributes: AttributeCollector | None,
        is_coco: bool,
        has_habits: bool,
    ) -> None:
        self._attributes, self._is_coco, self._has_habits = attributes, is_coco, has_habits
        self._images, self._file, self._problems = images, file, problems
        self.ids: list[Any] = []
        self.keys: dict[Key, int] = {}  # the category ids in use, numbered as they appear
        self.numbers = array.array("d")  # box, image, category, area and crowd of each
        self.shapes = SegmentationsBuilder()

    def read(self, entries: Iterable[Any]) -> None:
        keys, report = self.keys, self._report
        for entry in entries:
            if type(entry) is not dict:
                raise InputError(f"{self._file}: annotation {len(self.ids)} must be an object.")
            get = entry.get
            self.ids.append(get("id"))
            image, key, box = get("image_id"), get("category_id"), get("bbox")
            area, crowd = get("area", math.nan), get("iscrowd", math.nan)
            image = self._images.get(image if type(image) is int else as_id(image), -1)
            key = keys.setdefault(key if type(key) is int else as_id(key), len(keys))
            if type(box) is not list or len(box) != 4:
                box = [math.nan] * 4
            extra = get("attributes")
            if type(extra) is dict and "occluded" in extra and self._has_habits:
                box, crowd = self._repair_cvat(entry, box, crowd)
            if self._attributes and extra and not self._attributes.add(len(self.ids) - 1, extra):
                report("attribute_invalid")
            if get("ignore") in (1, "1") and crowd != 1:
                report("ignore_unread")
            row = [*box, image, key, area, crowd]
            try:
                self.numbers.fromlist(row)
            except (TypeError, OverflowError):
                if any(isinstance(value, str) for value in row):
                    report("numbers_as_text")
                row[7] = {"true": 1, "false": 0}.get(str(crowd).lower(), crowd)
                self.numbers.fromlist([as_number(value) for value in row])
            self.shapes.add(get("segmentation"), report)

    def _repair_cvat(self, entry: dict[str, Any], box: list[Any], crowd: Any) -> tuple[Any, Any]:
        """Return the box and crowd flag that a CVAT annotation means.

        CVAT flags every painted mask as a crowd, and stores a box's rotation as an attribute.
        """
        if crowd == 1 and isinstance(entry.get("segmentation"), dict):
            self._report("all_crowds")
            crowd = 0
        angle = as_number(entry["attributes"].get("rotation"))
        if angle % 180 > 0 and not entry.get("segmentation"):
            self._report("box_rotated")
            x, y, width, height = map(as_number, box)
            cos, sin = (abs(function(math.radians(angle))) for function in (math.cos, math.sin))
            outer_w, outer_h = width * cos + height * sin, width * sin + height * cos
            box = [x + (width - outer_w) / 2, y + (height - outer_h) / 2, outer_w, outer_h]
        return box, crowd

    def _report(self, kind: str) -> None:
        place = RawSplit.name_annotation(self.ids, len(self.ids) - 1, self._is_coco)
        self._problems.add(self._file, kind, [place])
