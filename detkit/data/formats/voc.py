"""Reads Pascal VOC's XML, one file an image, as labelImg, CVAT and Roboflow write it too."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.drawings import UNLABELLED, UNREAD, Drawings
from detkit.data.formats.image_finder import ImageFinder
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.label_files import (
    FOREIGN,
    files_beside_matches,
    is_true,
    number,
    numbers,
    parse_each,
    size_of,
)
from detkit.data.formats.roles import role_of
from detkit.data.formats.shapes import Box, Shape, as_points, rectangle
from detkit.data.formats.voc_masks import Masks
from detkit.data.formats.voc_sets import Gaps, child, entries, read_list, split_by_lists
from detkit.data.formats.xml_file import Element, read_xml
from detkit.structures import Size

_FROM_ONE = declare("pixels_from_one", "repair", "boxes count pixels from 1; moved to count from 0")
_DIFFICULT = declare("object_difficult", "repair", "objects are difficult; not learnt or scored")
_UNKNOWN = declare("list_entry_unknown", "warning", "entries of the list have no label file")
_UNLISTED = declare("file_unlisted", "warning", "label files are in no split's list; not read")

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>]")
_OWN_TAG = re.compile(rb"<(\w+:)?(filename|size|object)[\s>]")
_COORDINATE = re.compile(r"([xy])(\d*|_\w+)")
# What is taken off xmin, ymin, xmax and ymax. VOC's own last pixel is inside the box.
_PASCAL, _ROBOFLOW, _FROM_ZERO = (1, 1, 0, 0), (1, 1, 1, 1), (0, 0, 0, 0)


class _Labels(NamedTuple):
    """What one file says."""

    image: str
    size: Size | None
    shapes: list[Shape]
    origin: tuple[int, ...] | None  # None if the file does not tell which tool wrote it


def _is_voc(ends: bytes) -> bool:
    return bool(_ROOT_TAG.search(ends) and _OWN_TAG.search(ends)) and b"<annotations" not in ends


def _set_root(folder: Path) -> Path:
    """Return the folder that holds `Annotations`, `ImageSets` and the like, for a label folder."""
    if folder.parent.name.lower() == "annotations":
        return folder.parent.parent
    return folder if child(folder, "imagesets") else folder.parent


def find(tree: Tree) -> list[Listing]:
    """Return the VOC files of each split. `tree` may be one list of `ImageSets`."""
    if tree.root.is_file() and tree.root.suffix.lower() == ".txt":
        root = tree.root.absolute().parent.parent.parent
        files = entries(child(root, "annotations"), ".xml")
        is_list = files and tree.root.absolute().parent.parent.name.lower() == "imagesets"
        return [read_list(tree.root, files, None)] if is_list else []
    sets, set_root = collections.defaultdict(list), functools.cache(_set_root)
    for file in files_beside_matches(tree.files(".xml"), _is_voc):
        sets[set_root(file.parent)].append(file)
    for folder in tree.names(".png"):  # masks may stand for the XML files
        is_alone = folder.name.lower() == "segmentationobject" and folder.parent not in sets
        if is_alone and (masks := Masks(folder.parent)).has_classes:
            sets[folder.parent] = list(masks.objects.values())
    listings, rest = [], []
    for root, files in sorted(sets.items()):
        # Lists outside the tree are not followed: its files were asked for by name.
        has_lists = tree.root.is_dir() and root.is_relative_to(tree.root)
        if has_lists and (found := split_by_lists(root, files)):
            # A folder such as `test/` may hold a whole set, whose one list has any name.
            role = role_of(root.relative_to(tree.root)) if len(found) == 1 else None
            listings += [own._replace(role=role or own.role) for own in found]
        else:
            rest += files
    return listings + tree.by_role(rest)


def read(request: Request) -> CocoFile:
    """Read one split's VOC files, with their instance masks."""
    listing, drawings = request.listing, Drawings(request)
    parsed = parse_each(listing.files, lambda file: _parse(file, drawings))
    labels = {file: own for file, own in parsed if own}
    usual = _usual_origin(labels.values())
    set_root, masks_of = functools.cache(_set_root), functools.cache(Masks)
    tree = request.tree if request.tree.images() else Tree(set_root(listing.files[0].parent))
    finder, images = ImageFinder(request, tree.files(listing.files[0].suffix.lower()), tree), []
    for file, (name, size, shapes, origin) in labels.items():
        shapes = [_from_zero(shape, origin or usual, drawings) for shape in shapes]
        shapes, mask_size = masks_of(set_root(file.parent)).add_to(shapes, file.stem)
        if size and mask_size and mask_size != size:
            drawings.report("mask_invalid", f"the instance mask of {file.name}")
            shapes = [own for own in shapes if isinstance(own.geometry, Box | np.ndarray)]
        images.append(finder.pair(file, name))
        drawings.add_image(file, images[-1], size, shapes)
    gaps = listing.detail or Gaps([], [])
    unread = {
        _UNKNOWN: gaps.unknown,
        _UNLISTED: gaps.unlisted,
        UNLABELLED: finder.unlabelled(images),
    }
    for kind, names in unread.items():
        request.problems.add(listing.path, kind, names, len(names))
    return drawings.finish()


def _parse(file: Path, drawings: Drawings) -> _Labels | None:
    if file.suffix.lower() == ".png":  # a set that is nothing but masks
        return _Labels("", None, [], _FROM_ZERO)
    root = read_xml(file)
    if root.tag != "annotation":
        drawings.report(FOREIGN, file.name)
        return None
    shapes: list[Shape] = []
    for element in root.all("object") + root.all("objects", "object"):
        where = f"{file.name}, line {element.line}"
        for part in element.all("part"):
            drawings.report(UNREAD, f"{file.name}, line {part.line}: part '{part.text_of('name')}'")
        if is_true(element.text_of("deleted")):
            drawings.report(UNREAD, f"{where}: marked as deleted")
            continue
        with drawings.reading(where):
            shapes.append(shape := _shape(element, where))
            if shape.is_crowd:
                drawings.report(_DIFFICULT, where)
    size = size_of(root.text_of("size", "height"), root.text_of("size", "width"))
    return _Labels(root.text_of("filename") or root.text_of("path"), size, shapes, _origin(root))


def _shape(element: Element, where: str) -> Shape:
    attributes: dict[str, str | bool] = {
        name: is_true(text) for name in ("truncated", "occluded") if (text := element.text_of(name))
    }
    if element.text_of("pose").lower() not in ("", "unspecified"):
        attributes["pose"] = element.text_of("pose")
    for own in element.all("attributes", "attribute"):
        attributes[own.text_of("name")] = own.text_of("value")
    for action in (own for actions in element.all("actions") for own in actions.children):
        attributes[action.tag] = is_true(action.text)
    is_difficult = is_true(element.text_of("difficult"))
    geometry = _geometry(element, attributes)
    return Shape(element.text_of("name"), where, geometry, None, attributes, is_difficult)


def _geometry(element: Element, attributes: dict[str, str | bool]) -> Box | np.ndarray:
    for outline in element.all("polygon") + element.all("robndbox"):
        if outline.all("cx"):  # roLabelImg's
            x, y, width, height, angle = numbers(outline.text_of, "cx cy w h angle")
            box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            return rectangle(box, angle)
        xs, ys = (list(_coordinates(outline, axis)) for axis in "xy")
        if len(xs) != len(ys):
            raise ValueError(f"it has {len(xs)} x and {len(ys)} y")
        if xs:
            return as_points(list(zip(xs, ys, strict=True)), 3)
    if not (boxes := element.all("bndbox")):
        raise ValueError("it has no <bndbox>")
    angle = np.radians(number(attributes.get("rotation") or 0, "rotation"))  # CVAT's
    return rectangle(Box(*numbers(boxes[0].text_of, "xmin ymin xmax ymax")), angle)


def _coordinates(outline: Element, axis: str) -> Iterator[str]:
    """Yield an outline's x or y, whether tagged `x1`, `x_left_top`, or `x` inside `pt`."""
    for element in (own for point in outline.children for own in point.children or [point]):
        if (match := _COORDINATE.fullmatch(element.tag)) and match[1] == axis:
            yield element.text


def _origin(root: Element) -> tuple[int, ...] | None:
    source = " ".join(own.text for parent in root.all("source") for own in parent.children).lower()
    if "roboflow" in source:
        return _ROBOFLOW
    if "voc" in source or "pascal" in source:
        return _PASCAL
    is_from_tool = "unknown" in source or root.all("path")  # labelImg, CVAT, makesense.ai
    return _FROM_ZERO if is_from_tool else None


def _usual_origin(labels: Iterable[_Labels]) -> tuple[int, ...]:
    """Return VOC's own origin, unless the files of no known tool have a 0 or a fraction."""
    drawn = (shape.geometry for own in labels if own.origin is None for shape in own.shapes)
    values = np.array([box for box in drawn if isinstance(box, Box)])
    return _FROM_ZERO if ((values < 1) | (values % 1 > 0)).any() else _PASCAL


def _from_zero(shape: Shape, origin: tuple[int, ...], drawings: Drawings) -> Shape:
    if origin == _FROM_ZERO or not isinstance(shape.geometry, Box):
        return shape
    drawings.report(_FROM_ONE, shape.where)
    moved = (value - by * (value >= 1) for value, by in zip(shape.geometry, origin, strict=True))
    return shape._replace(geometry=Box(*moved))


FORMAT = Format(find, read)
