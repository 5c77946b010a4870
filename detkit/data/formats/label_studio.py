"""Reads Label Studio's own exports, JSON and JSON-MIN. Their coordinates are percentages."""

import base64
import collections
import contextlib
import functools
import math
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.drawings import UNLABELLED, Drawings
from detkit.data.formats.image_finder import Found, ImageFinder, listed_path
from detkit.data.formats.image_index import ImageIndex
from detkit.data.formats.json_file import CocoFile, read_json
from detkit.data.formats.label_files import (
    fields_of,
    is_true,
    items_of,
    listings_by_name,
    matching_files,
    number,
    numbers,
    parse_each,
    size_of,
    text_of,
)
from detkit.data.formats.label_studio_brush import decode_brush
from detkit.data.formats.shapes import (
    Box,
    Geometry,
    Point,
    Shape,
    Unread,
    as_points,
    ellipse,
    png_mask,
    rectangle,
)
from detkit.errors import InputError
from detkit.images.decoding import SUFFIXES, read_header
from detkit.ops.masks import MaskPatch
from detkit.structures import Size

_SEVERAL = declare(
    "annotations_several",
    "warning",
    "tasks have several annotations; the ground truth is read, or else the latest",
)
_CANCELLED = declare("task_cancelled", "warning", "tasks were skipped by their annotator; not read")
_MANY_LABELS = declare(
    "labels_several", "warning", "regions have several labels; the first is read"
)

_KEYS = re.compile(
    rb'"(from_name|was_cancelled|original_width|annotation_id|lead_time'
    rb'|(?:rectangle|polygon|ellipse|brush|keypoint)labels)"\s*:'
)
_DRAWN = ("x", "points", "rle", "vertices", "imagedataurl", "sequence")


class _Task(NamedTuple):
    """An image's labels. JSON-MIN is brought into this form too."""

    name: str
    data: dict[str, Any]
    annotations: list[dict[str, Any]]


def _own_files(tree: Tree) -> list[Path]:
    return matching_files(tree.files(".json"), _is_label_studio)


def _is_label_studio(ends: bytes) -> bool:
    keys = set(_KEYS.findall(ends))
    is_own = len(keys) >= 2 or any(key.endswith(b"labels") for key in keys)
    return ends.startswith((b"[", b"{")) and is_own


def find(tree: Tree) -> list[Listing]:
    """Return the Label Studio exports of each split."""
    return listings_by_name(tree, _own_files(tree))


def read(request: Request) -> CocoFile:
    """Read one split's Label Studio exports."""
    drawings, finder = Drawings(request), ImageFinder(request, _own_files(request.tree))
    index = functools.cache(lambda: ImageIndex(request.tree.folder, lambda _: 0, "data.root"))
    for file, tasks in parse_each(request.listing.files, _parse):
        for task in tasks:
            if (annotation := _choose(task, drawings)) is None:
                continue
            results = [fields_of(own) for own in items_of(annotation.get("result"))]
            for url, own in _by_image(task, results, file).items():
                pixels = url if url.startswith("data:") else None
                name = f"{task.name}.png" if pixels else _file_name(url)
                image = finder.find(file, name, pixels=pixels)
                sizes = (size_of(r.get("original_height"), r.get("original_width")) for r in own)
                size = next(filter(None, sizes), None)
                if size is None and any(map(_is_drawn, own)):
                    size = _size_on_disk(image, index, task)
                shapes = _shapes(own, size, task, drawings, request.settings.class_attribute or "")
                drawings.add_image(file, image, size, list(shapes))
    return drawings.finish()


def _parse(file: Path) -> list[_Task]:
    tasks: dict[Any, _Task] = {}
    for at, entry in enumerate(items_of(read_json(file)), 1):
        if not (fields := fields_of(entry)):
            raise InputError(f"{file}: entry {at} is not a task, which is an object with 'data'.")
        if isinstance(fields.get("task"), dict):  # a storage holds each annotation with its task
            fields = fields_of(fields["task"]) | {"annotations": [fields]}
        id = text_of(fields.get("id"))
        name = f"{file.name}, task {id}" if id else f"{file.name}, entry {at}"
        if isinstance(fields.get("data"), dict):
            listed = items_of(fields.get("annotations") or fields.get("completions"))
            tasks[at] = _Task(name, fields_of(fields["data"]), [fields_of(own) for own in listed])
        else:  # JSON-MIN has a row for each annotation
            key = (id or at, *_image_urls(fields).values())
            task = tasks.setdefault(str(key), _Task(name, fields, []))
            task.annotations.extend(_from_minimal(fields))
    return list(tasks.values())


def _from_minimal(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the annotation in a row of JSON-MIN, or none if its task has none."""
    values = [fields_of(own) for cell in row.values() if isinstance(cell, list) for own in cell]
    results = []
    for value in values:
        # A shape and its labels may be two controls, each with the coordinates but no id.
        drawn = {key: own for key, own in value.items() if not key.endswith("labels")}
        if _is_drawn(result := value | {"value": value}):
            results.append(result | {"id": str(drawn)})
    return [row | {"result": results}] if results or row.get("annotation_id") else []


def _choose(task: _Task, drawings: Drawings) -> dict[str, Any] | None:
    """Return the annotation to read. A model's predictions are never labels."""
    done = [
        own
        for own in task.annotations
        if not (is_true(own.get("was_cancelled")) or is_true(own.get("skipped")))
    ]
    if not done:
        drawings.report(_CANCELLED if task.annotations else UNLABELLED, task.name)
        return None
    if len(done) > 1:
        drawings.report(_SEVERAL, task.name)

    def rank(own: dict[str, Any]) -> tuple[bool, str]:
        time = own.get("updated_at") or own.get("created_at")
        return is_true(own.get("ground_truth")), text_of(time)

    return max(reversed(done), key=rank)


def _image_urls(data: dict[str, Any]) -> dict[str, list[str]]:
    """Return the fields of a task's data that name an image, or a list of them."""
    texts = {key: [text_of(own) for own in items_of(value)] for key, value in data.items()}
    urls = {key: own for key, own in texts.items() if own and all(map(_is_image, own))}
    return urls or {key: texts[key] for key in ("image", "img") if any(texts.get(key, ()))}


def _is_image(url: str) -> bool:
    return url.startswith("data:image") or listed_path(_file_name(url)).suffix.lower() in SUFFIXES


def _by_image(
    task: _Task, results: list[dict[str, Any]], file: Path
) -> dict[str, list[dict[str, Any]]]:
    """Group an annotation's results by the URL of their image."""
    urls = _image_urls(task.data)
    if not urls:
        raise InputError(
            f"{file.parent / task.name} names no image. Of a video, label the frames as images."
        )
    usual = urls.get("image") or urls.get("img") or next(iter(urls.values()))
    images: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for result in results:
        listed, at = (
            urls.get(text_of(result.get("to_name")).lower(), usual),
            result.get("item_index"),
        )
        images[listed[at if at in range(len(listed)) and isinstance(at, int) else 0]].append(result)
    shown = usual if len(urls) == 1 or not images else []
    return {url: images[url] for url in (*shown, *images)}


def _file_name(url: str) -> str:
    """Return the path of an image that Label Studio serves, or that lies in a storage."""
    path, _, query = url.partition("?")
    fields = dict(pair.partition("=")[::2] for pair in query.split("&"))
    if "fileuri" in fields:  # a storage's address, behind Label Studio's proxy
        with contextlib.suppress(ValueError):
            path = base64.urlsafe_b64decode(urllib.parse.unquote(fields["fileuri"]) + "==").decode()
    path = fields.get("d") or fields.get("filepath") or path
    path = re.sub(r"^\w+://[^/]*", "", urllib.parse.unquote(path))
    return re.sub(r"^/?(data/)?upload/(\d+/)?", "", path).lstrip("/")


def _size_on_disk(image: Found, index: Callable[[], ImageIndex], task: _Task) -> Size:
    """Return the size of an image whose results do not list it, as imported ones may not."""
    found = None if image.path else index().find(image.name)
    if path := image.path or (found and len(found.best) == 1 and Path(found.best[0])):
        return read_header(path).size
    raise InputError(
        f"{task.name} has no original_width, and its percentages need the size of {image.name}, "
        "which was not found. Put the images beside the file, or set data.train.images=FOLDER."
    )


def _is_drawn(result: dict[str, Any]) -> bool:
    return not fields_of(result.get("value")).keys().isdisjoint(_DRAWN)


def _shapes(
    results: list[dict[str, Any]],
    size: Size | None,
    task: _Task,
    drawings: Drawings,
    class_control: str,
) -> Iterator[Shape]:
    """Yield a shape for each region. Its outline, labels and choices are results of one id."""
    regions = collections.defaultdict(list)
    for at, result in enumerate(results):
        regions[text_of(result.get("id")) or at].append(result)
    for at, (id, parts) in enumerate(regions.items(), 1):
        where = f"{task.name}, region {at}"
        drawn = next(filter(_is_drawn, parts), None)
        if not (drawn and size):
            yield Shape("", where, Unread(text_of(parts[0].get("type")) or "no shape"))
            continue
        labels, attributes = _describe(parts)
        if answer := text_of(attributes.pop(class_control, None)):
            labels = [answer]
        if len(labels) > 1:
            drawings.report(_MANY_LABELS, f"{where}: {', '.join(labels)}")
        with drawings.reading(where):
            geometry = _geometry(fields_of(drawn["value"]), size)
            parent = text_of(drawn.get("parentid")) if isinstance(geometry, Point) else ""
            yield Shape(labels[0] if labels else "", where, geometry, parent or id, attributes)


def _describe(parts: list[dict[str, Any]]) -> tuple[list[str], dict[str, Any]]:
    """Return a region's labels, and its other answers by the names of their controls."""
    labels: list[str] = []
    attributes = {}
    for part in parts:
        for key, value in fields_of(part.get("value")).items():
            texts = [
                text_of(own) or "/".join(map(text_of, items_of(own))) for own in items_of(value)
            ]
            if key.endswith("labels"):
                labels += filter(None, texts)
            elif key in ("choices", "text", "taxonomy", "number", "rating"):
                name = text_of(part.get("from_name")) or key
                attributes[name] = "+".join(texts) if isinstance(value, list) else value
    return list(dict.fromkeys(labels)), attributes


def _geometry(value: dict[str, Any], size: Size) -> Geometry:
    scale = np.array(size[::-1]) / 100

    def pixels(names: str) -> list[float]:
        return (numbers(value.get, names) * scale).round(6).tolist()

    if "sequence" in value:
        return Unread("video track")
    if "rle" in value:
        return MaskPatch(decode_brush(value["rle"], size), 0, 0)
    if "imagedataurl" in value:
        if (mask := png_mask(value["imagedataurl"])).shape != size:
            raise ValueError("its mask is not of the image's size")
        return MaskPatch(mask, 0, 0)
    if "vertices" in value:
        pairs = [numbers(fields_of(own).get, "x y") for own in items_of(value["vertices"])]
        return (
            as_points(pairs, 3) * scale if is_true(value.get("closed")) else Unread("open vector")
        )
    if "points" in value:
        return (as_points(value["points"], 3) * scale).round(6)
    (x, y), angle = pixels("x y"), math.radians(number(value.get("rotation") or 0, "rotation"))
    if "radiusx" in value:
        rx, ry = pixels("radiusx radiusy")
        return ellipse(x, y, rx, ry, angle)
    if "keypointlabels" in value or not {"height", "rectanglelabels"} & value.keys():
        return Point(x, y)
    width, height = pixels("width height")
    return rectangle(Box(x, y, x + width, y + height), angle, (x, y))


FORMAT = Format(find, read)
