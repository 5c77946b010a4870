"""Reads the VGG Image Annotator's files, versions 1 and 2: JSON and CSV exports, and projects."""

import collections
import csv
import io
import json
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.checks.problems import declare
from detkit.data.classes import normalize_name
from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.drawings import Drawings
from detkit.data.formats.image_finder import ImageFinder
from detkit.data.formats.json_file import MAX_FILE_BYTES, CocoFile, read_json
from detkit.data.formats.label_files import (
    fields_of,
    is_true,
    items_of,
    listings_by_name,
    matching_files,
    number,
    numbers,
    parse_each,
    text_of,
)
from detkit.data.formats.shapes import Box, Geometry, Point, Shape, Unread, as_points, ellipse
from detkit.errors import InputError, abridge, suggest
from detkit.utils.files import decode_text, read_bytes

_CLASS_FROM = declare(
    "class_from_attribute",
    "repair",
    "regions take their class from an attribute; data.class_attribute chooses another",
)
_CLOSED = declare("polyline_closed", "warning", "polylines end where they start; read as polygons")

_KEYS = re.compile(rb'"(_via_img_metadata|_via_settings|shape_attributes|file_attributes)"\s*:')
_HEADER = re.compile(rb"\bregion_shape_attributes\b")
# Attribute names that say "class": those that surely do, and those that often do.
_CLASS_NAMES = (
    ("class", "classes", "class name", "label", "labels", "category"),
    ("name", "names", "object", "objects", "object name", "type"),
)
_PARTS = ("shape_attributes", "region_attributes")
_MAX_GAP = 0.02  # between a closed polyline's ends, as a share of its length


class _Region(NamedTuple):
    where: str
    shape: dict[str, Any]
    attributes: dict[str, Any]


class _Image(NamedTuple):
    name: str
    regions: list[_Region]
    pixels: Any = None  # VIA 1 may hold them, in base64


def _via_files(tree: Tree) -> list[Path]:
    return matching_files(tree.files(".json"), _is_via) + matching_files(
        tree.files(".csv"), _HEADER.search
    )


def _is_via(ends: bytes) -> bool:
    return ends.startswith((b"{", b"[")) and bool(_KEYS.search(ends))


def find(tree: Tree) -> list[Listing]:
    """Return the VIA files of each split."""
    return listings_by_name(tree, _via_files(tree))


def read(request: Request) -> CocoFile:
    """Read one split's VIA files."""
    drawings, finder = Drawings(request), ImageFinder(request, _via_files(request.tree))
    files = dict(parse_each(request.listing.files, lambda file: list(_parse(file))))
    regions = [own for images in files.values() for image in images for own in image.regions]
    key = _class_attribute(regions, request)
    for file, images in files.items():
        for name, regions, pixels in images:
            shapes = []
            for where, shape, attributes in regions:
                with drawings.reading(where):
                    geometry = _geometry(shape, where, drawings)
                    values = {normalize_name(own): value for own, value in attributes.items()}
                    label = "+".join(_chosen(values.get(key)))
                    shapes.append(Shape(label, where, geometry, None, _plain(attributes, key)))
            if "://" in name:
                name = urllib.parse.unquote(name.partition("?")[0].rpartition("/")[2])
            drawings.add_image(file, finder.find(file, name, pixels=pixels), None, shapes)
    return drawings.finish()


def _parse(file: Path) -> Iterator[_Image]:
    if file.suffix.lower() == ".csv":
        yield from _parse_csv(file)
        return
    content = read_json(file)
    content = fields_of(content).get("_via_img_metadata", content)
    entries = content.items() if isinstance(content, dict) else enumerate(items_of(content), 1)
    for key, entry in entries:
        fields = fields_of(entry)
        if not (name := text_of(fields.get("filename"))):
            raise InputError(f"{file}: entry {key!r:.80} has no 'filename', as VIA's images do.")
        regions = fields.get("regions") or []
        listed = regions.values() if isinstance(regions, dict) else items_of(regions)  # 1, or 2
        own = [
            _region(f"{file.name}, {name}, region {at}", *map(fields_of(region).get, _PARTS))
            for at, region in enumerate(listed, 1)
        ]
        yield _Image(name, own, fields.get("base64_img_data"))


def _region(where: str, shape: Any, attributes: Any) -> _Region:
    return _Region(where, fields_of(shape), attributes if isinstance(attributes, dict) else {})


def _parse_csv(file: Path) -> Iterator[_Image]:
    """Yield the images of a CSV export, which has a row for each region, with JSON in its cells."""
    text = decode_text(read_bytes(file, MAX_FILE_BYTES), file)
    delimiter = re.search(r"(?:filename|region_id)\"?\s*?([,;\t])", text, re.IGNORECASE)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter[1] if delimiter else ",")
    images: dict[str, list[_Region]] = collections.defaultdict(list)
    names: list[str] = []
    try:
        for row in filter(lambda row: "".join(row).strip(), rows):
            if "region_shape_attributes" not in names:
                names = [name.strip("# ").lower() for name in row]
                continue
            cells = dict(zip(names, row, strict=False))
            regions = images[cells["filename"].strip()]
            shape, attributes = (
                json.loads(cells[name].strip() or "{}")
                for name in ("region_shape_attributes", "region_attributes")
            )
            if shape or attributes:
                regions.append(_region(f"{file.name}, line {rows.line_num}", shape, attributes))
    except (csv.Error, ValueError, KeyError, RecursionError):
        raise InputError(
            f"{file}, line {rows.line_num}: the row is cut short or too long, or its "
            "attributes are not JSON. Export the file again."
        ) from None
    yield from (_Image(name, regions) for name, regions in images.items())


def _chosen(value: Any) -> list[str]:
    """Return an attribute's text, or its ticked checkboxes."""
    if isinstance(value, dict):
        return sorted(text_of(name) for name, is_ticked in value.items() if is_true(is_ticked))
    return [text for own in items_of(value) if (text := text_of(own))]


def _plain(attributes: dict[str, Any], class_key: str) -> dict[str, Any]:
    """Return the attributes other than the class, with a flag `NAME.OPTION` for each checkbox."""
    plain: dict[str, Any] = {}
    for name, value in attributes.items():
        if normalize_name(name) != class_key:
            is_ticks = isinstance(value, dict)
            plain |= {f"{name}.{o}": on for o, on in value.items()} if is_ticks else {name: value}
    return plain


def _class_attribute(regions: list[_Region], request: Request) -> str:
    """Return the normalised name of the class's attribute, or "" if no attribute has a value."""
    values = collections.defaultdict(list)
    for region in regions:
        for name, value in region.attributes.items():
            if chosen := _chosen(value):
                values[normalize_name(name)].append("+".join(chosen))
    path, asked = request.listing.path, request.settings.class_attribute
    if asked and regions and normalize_name(asked) not in values:
        hint = suggest(asked, values) if values else "They have no attributes."
        raise InputError(f"data.class_attribute={asked}: no region of {path} has it. {hint}")
    if asked or not values:
        return normalize_name(asked or "")
    ranked = ([name for name in values if name in names] for names in _CLASS_NAMES)
    candidates = next(filter(None, ranked), list(values))
    if len(candidates) > 1:
        choices = (f"{name} ({abridge(sorted(set(values[name])), 3)})" for name in candidates)
        raise InputError(
            f"{path}: the class could be any of the region attributes {abridge(choices, 10)}. "
            "Choose one with data.class_attribute=NAME."
        )
    key = candidates[0]
    request.problems.add(
        path, _CLASS_FROM, (f"{key}={own}" for own in sorted(set(values[key]))), len(values[key])
    )
    return key


def _geometry(shape: dict[str, Any], where: str, drawings: Drawings) -> Geometry:
    kind = text_of(shape.get("name")).lower()
    if kind == "rect":
        x, y, width, height = numbers(shape.get, "x y width height")
        return Box(x, y, x + width, y + height)
    if kind == "circle":
        return ellipse(*numbers(shape.get, "cx cy r r"))
    if kind == "ellipse":
        x, y, rx, ry = numbers(shape.get, "cx cy rx ry")
        return ellipse(x, y, rx, ry, number(shape.get("theta") or 0, "theta"))
    if kind == "point":
        return Point(number(shape.get("cx"), "cx"), number(shape.get("cy"), "cy"))
    if kind not in ("polygon", "polyline"):
        if not kind:
            raise ValueError("its shape has no name")
        return Unread(kind)
    xs, ys = items_of(shape.get("all_points_x")), items_of(shape.get("all_points_y"))
    if len(xs) != len(ys):
        raise ValueError(f"it has {len(xs)} x and {len(ys)} y")
    points = as_points(list(zip(xs, ys, strict=True)), 3 if kind == "polygon" else 1)
    if kind == "polyline":
        length = np.hypot(*np.diff(points, axis=0).T).sum()
        if len(points) < 4 or np.hypot(*points[0] - points[-1]) > _MAX_GAP * length:
            return Unread(kind)
        drawings.report(_CLOSED, where)
    return points


FORMAT = Format(find, read)
