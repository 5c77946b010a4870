"""Reads LabelMe's JSON, one file an image, as X-AnyLabeling and AnyLabeling write it too."""

import math
import re
from pathlib import Path
from typing import Any

from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.drawings import UNLABELLED, Drawings
from detkit.data.formats.image_finder import ImageFinder
from detkit.data.formats.json_file import CocoFile, read_json
from detkit.data.formats.label_files import (
    FOREIGN,
    fields_of,
    files_beside_matches,
    is_true,
    parse_each,
    size_of,
    text_of,
)
from detkit.data.formats.shapes import (
    Geometry,
    Point,
    Shape,
    Unread,
    as_points,
    ellipse,
    enclosing_box,
    png_mask,
)
from detkit.errors import InputError
from detkit.ops.masks import MaskPatch

_KEYS = re.compile(rb'"(shapes|shape_type|fill_color|imagepath|imagedata|imageheight)"\s*:')
_POLYGONS = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_NO_CLASSES = ("__ignore__", "_background_")
_CROWD_FLAGS = ("iscrowd", "difficult")


def _is_labelme(ends: bytes) -> bool:
    keys = set(_KEYS.findall(ends))
    return ends.startswith(b"{") and len(keys) >= 2 and keys != {b"imagepath", b"imageheight"}


def find(tree: Tree) -> list[Listing]:
    """Return the LabelMe files of each split."""
    return tree.by_role(files_beside_matches(tree.files(".json"), _is_labelme))


def read(request: Request) -> CocoFile:
    """Read one split's LabelMe files."""
    drawings, images = Drawings(request), []
    finder = ImageFinder(request, request.tree.files(".json"))
    for file, content in parse_each(request.listing.files, _parse):
        if "shapes" not in content:
            drawings.report(FOREIGN, file.name)
            continue
        shapes = []
        for at, entry in enumerate(content["shapes"] or (), 1):
            with drawings.reading(where := f"{file.name}, shape {at}"):
                shapes.append(_shape(fields_of(entry), where))
        image = finder.pair(file, text_of(content.get("imagepath")), content.get("imagedata"))
        size = size_of(content.get("imageheight"), content.get("imagewidth"))
        drawings.add_image(file, image, size, shapes)
        images.append(image)
    for name in finder.unlabelled(images):
        drawings.report(UNLABELLED, name)
    return drawings.finish()


def _parse(file: Path) -> dict[str, Any]:
    content = fields_of(read_json(file))
    if not isinstance(content.get("shapes"), list | None):
        raise InputError(f"{file}: 'shapes' must be a list.")
    return content


def _shape(entry: dict[str, Any], where: str) -> Shape:
    label = text_of(entry.get("label"))
    tables = [own for key in ("flags", "attributes") if isinstance(own := entry.get(key), dict)]
    attributes = {key: value for table in tables for key, value in table.items()}
    flags = entry | fields_of(attributes)
    is_crowd = any(is_true(flags.get(name)) for name in _CROWD_FLAGS)
    attributes.pop("iscrowd", None)
    geometry = Unread(label) if label in _NO_CLASSES else _geometry(entry)
    group = text_of(entry.get("group_id")) or None
    return Shape(label, where, geometry, group, attributes, is_crowd)


def _geometry(entry: dict[str, Any]) -> Geometry:
    kind, points = text_of(entry.get("shape_type")).lower() or "polygon", entry.get("points")
    if kind in _POLYGONS:
        return as_points(points, 3)
    if kind == "rectangle":  # two corners, or X-AnyLabeling's four
        return enclosing_box(as_points(points, 2))
    if kind == "circle":
        centre, edge, *_ = as_points(points, 2).tolist()
        radius = math.dist(centre, edge)
        return ellipse(centre[0], centre[1], radius, radius)
    if kind == "mask":
        box = enclosing_box(as_points(points))
        return MaskPatch(png_mask(entry.get("mask")), int(box.y1), int(box.x1))
    if kind == "point":
        x, y = as_points(points)[0].tolist()
        return Point(x, y, 1 if is_true(entry.get("difficult")) else 2)
    return Unread(kind)


FORMAT = Format(find, read)
