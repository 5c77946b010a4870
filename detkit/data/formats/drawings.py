"""Turns the shapes drawn on each image into objects, in the same way for every labelling tool.

Grouped areas are joined, points become keypoints, and all else is reported.
"""

import collections
import contextlib
import dataclasses
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data import rasterizing
from detkit.data.checks.problems import declare
from detkit.data.classes import normalize_name
from detkit.data.formats.base import LabelBuilder, Request
from detkit.data.formats.image_finder import Found
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.shapes import (
    Box,
    Point,
    Shape,
    Skeleton,
    Unread,
    corners_of,
    enclosing_box,
)
from detkit.errors import InputError
from detkit.images.decoding import MAX_PIXELS, DamagedImage, read_header
from detkit.ops.masks import MaskPatch, MaskRuns, decode_rle
from detkit.structures import Size

UNREAD = declare("shape_unread", "warning", "shapes are not objects with an area; not read")
DAMAGED = declare("shape_damaged", "warning", "shapes are damaged; dropped")
UNLABELLED = declare("image_unlabelled", "warning", "images were never labelled; not read")
_CLASSLESS = declare("shape_classless", "warning", "shapes have no class; dropped")
_ONLY_CLASS = declare("shape_of_only_class", "warning", "shapes have no class; given the only one")
_JOINED = declare(
    "shapes_joined", "repair", "shapes share a group and a class with another; joined"
)
_PLACED = declare(
    "points_placed",
    "warning",
    "points are in no group; read as keypoints of the object around them",
)
_REPEATED = declare("labels_repeated", "repair", "images have the same labels twice; read once")
_RELABELLED = declare("labels_replaced", "warning", "images are labelled twice; the last is read")
_ALIKE = declare("category_alike", "warning", "class names differ in case or spacing; kept apart")


@dataclasses.dataclass
class _Object:
    first: Shape
    box: Box
    rings: list[list[float]] = dataclasses.field(default_factory=list)
    rle: dict[str, Any] | None = None
    points: dict[str, Point] = dataclasses.field(default_factory=dict)


class Drawings:
    """Collects one split's images with their shapes, and reports what is not read."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._classes: dict[str, dict[str, Any]] = {}
        self._images: dict[str, tuple[Found, Size | None, Path, list[_Object]]] = {}

    def report(self, kind: str, example: str) -> None:
        """Record one case of a problem."""
        self._request.problems.add(self._request.listing.path, kind, [example])

    @contextlib.contextmanager
    def reading(self, where: str) -> Iterator[None]:
        """Report the shape at `where` as damaged if the block raises ValueError."""
        try:
            yield
        except InputError:
            raise
        except ValueError as error:
            self.report(DAMAGED, f"{where}: {error}")

    def add_class(
        self, name: str, keypoints: Sequence[str] = (), skeleton: Sequence[list[str]] = ()
    ) -> None:
        """Declare a class, with its keypoints and the pairs of them that are joined."""
        self._classes.setdefault(_composed(name), {"keypoints": keypoints, "skeleton": skeleton})

    def add_image(self, file: Path, image: Found, size: Size | None, shapes: list[Shape]) -> None:
        """Add an image with the `shapes` that the label `file` gives it."""
        if size is None and any(isinstance(shape.geometry, MaskPatch) for shape in shapes):
            with contextlib.suppress(DamagedImage):  # which the checks report
                size = read_header(image.path).size if image.path else None
        if size and size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"{file}: {image.name} is listed with over {MAX_PIXELS:,} pixels.")
        objects = self._objects([own._replace(label=_composed(own.label)) for own in shapes], size)
        _, _, other, earlier = self._images.get(image.name, (image, size, file, []))
        if earlier and objects:
            is_same = _summary(earlier) == _summary(objects)
            if other != file and not is_same:
                raise InputError(
                    f"{other} and {file} label {image.name} differently. Remove one, or choose "
                    f"with data.{self._request.listing.role or 'train'}.annotations=FILE."
                )
            self.report(_REPEATED if is_same else _RELABELLED, f"{image.name} in {file.name}")
        if objects or not earlier:
            self._images[image.name] = image, size, file, objects

    def _objects(self, shapes: list[Shape], size: Size | None) -> list[_Object]:
        groups: dict[Hashable, list[Shape]] = collections.defaultdict(list)
        for at, shape in enumerate(shapes):
            if isinstance(shape.geometry, Unread):
                self.report(UNREAD, f"{shape.where}: {shape.geometry.kind}")
            elif not isinstance(shape.geometry, Point | Skeleton):
                groups[at if shape.group is None else (shape.group, shape.label)].append(shape)
        objects = []
        for members in groups.values():
            with self.reading(members[0].where):
                objects.append(_join(members, size))
                for where in list(dict.fromkeys(shape.where for shape in members))[1:]:
                    self.report(_JOINED, where)
        self._add_keypoints(objects, shapes)
        return objects

    def _add_keypoints(self, objects: list[_Object], shapes: list[Shape]) -> None:
        """Give points to their group's largest object, or else to the smallest around them."""
        by_size = sorted(objects, key=lambda own: _area(own.box))
        hosts = {own.first.group: own for own in by_size if own.first.group is not None}
        boxes = np.array([own.box for own in by_size]).reshape(-1, 4)
        for shape in sorted(shapes, key=lambda shape: shape.group not in hosts):
            drawn, host = shape.geometry, hosts.get(shape.group)
            if isinstance(drawn, Skeleton) and host and not host.points:
                host.points = dict(drawn.points)
            elif isinstance(drawn, Skeleton):
                x1, y1, x2, y2 = enclosing_box(np.array(list(drawn.points.values()))[:, :2])
                box = Box(x1, y1, max(x2, x1 + 1), max(y2, y1 + 1))
                objects.append(_Object(shape, box, points=dict(drawn.points)))
                self.report("box_from_keypoints", shape.where)
            elif isinstance(drawn, Point):
                name = shape.label or "point"
                if host is None:
                    holds = ((boxes[:, :2] <= drawn[:2]) & (drawn[:2] <= boxes[:, 2:])).all(1)
                    around = (by_size[at] for at in np.flatnonzero(holds))
                    host = next((own for own in around if name not in own.points), None)
                    self.report(_PLACED if host else UNREAD, f"{shape.where}: point")
                if host:
                    is_taken = name in host.points
                    host.points[f"{name} {len(host.points) + 1}" if is_taken else name] = drawn

    def finish(self) -> CocoFile:
        """Return all that was added."""
        objects = [own for *_, listed in self._images.values() for own in listed]
        labels = sorted({own.first.label for own in objects} - {""} | set(self._classes))
        self._report_alike(labels)
        # One that has no class at all is a set of one class.
        fallback = "" if len(labels) > 1 else labels[0] if labels else "object"
        if objects and not labels:
            self.report("category_unnamed", fallback)
        names = self._keypoint_names(objects, fallback)
        builder = LabelBuilder([*self._classes, *labels])
        for label, listed in names.items():
            edges = self._classes.get(label, {}).get("skeleton", [])
            pairs = [[listed.index(end) + 1 for end in edge] for edge in edges]
            builder.add_class(label, keypoints=listed, skeleton=pairs)
        for image, size, _, listed_objects in self._images.values():
            id = builder.add_image(image.name, size, image.path)
            for own in listed_objects:
                shape, label = own.first, own.first.label or fallback
                if labels and not shape.label:
                    self.report(_ONLY_CLASS if label else _CLASSLESS, shape.where)
                if label:
                    points = (own.points.get(name, (0, 0, 0)) for name in names.get(label, ()))
                    flat = [value for point in points for value in point] if own.points else None
                    mask = own.rings, own.rle
                    builder.add_object(
                        id,
                        label,
                        shape.where,
                        own.box,
                        *mask,
                        flat,
                        shape.is_crowd,
                        shape.attributes,
                    )
        return builder.finish()

    def _keypoint_names(self, objects: list[_Object], fallback: str) -> dict[str, list[str]]:
        """Return the keypoints of each class that has any: those declared, then those drawn."""
        found = {label: dict.fromkeys(own["keypoints"]) for label, own in self._classes.items()}
        for own in sorted(objects, key=lambda own: -len(own.points)):  # a full set has the order
            found.setdefault(own.first.label or fallback, {}).update(dict.fromkeys(own.points))
        return {label: list(names) for label, names in found.items() if label and names}

    def _report_alike(self, labels: Iterable[str]) -> None:
        first: dict[str, str] = {}
        for label in labels:
            if (other := first.setdefault(normalize_name(label), label)) != label:
                self.report(_ALIKE, f"'{other}' and '{label}'")


def _composed(name: str) -> str:
    """Return `name` in the Unicode form that most systems type; macOS may use another."""
    return unicodedata.normalize("NFC", name)


def _summary(objects: list[_Object]) -> list[tuple[str, Box, list[list[float]]]]:
    return sorted((own.first.label, own.box, own.rings) for own in objects)


def _area(box: Box) -> float:
    return abs((box.x2 - box.x1) * (box.y2 - box.y1))


def _overlap(a: Box, b: Box) -> bool:
    return a.x1 < b.x2 and b.x1 < a.x2 and a.y1 < b.y2 and b.y1 < a.y2


def _join(members: list[Shape], size: Size | None) -> _Object:
    """Return the object that the areas `members` make up. Raises ValueError if it has no pixel."""
    drawn = [shape.geometry for shape in members]
    attributes = {key: value for own in members[::-1] for key, value in own.attributes.items()}
    first = members[0]._replace(attributes=attributes, is_crowd=any(s.is_crowd for s in members))
    if len(drawn) == 1 and isinstance(drawn[0], Box):
        return _Object(first, drawn[0])
    boxes = [own for own in drawn if isinstance(own, Box)]
    rings = [own for own in drawn if isinstance(own, np.ndarray)]
    patches = [own for own in drawn if isinstance(own, MaskPatch)]
    extents = [enclosing_box(ring) for ring in rings]
    runs = []
    for patch in patches:
        if size is None:
            raise ValueError("its mask needs the image's size, which is not listed")
        patch = _crop(patch, size)
        if patch.pixels.any():
            runs.append(patch.to_runs(size[0]))
            x, y, width, height = coco_mask.toBbox(runs[-1].to_rle(*size)).tolist()
            extents.append(Box(x, y, x + width, y + height))
    if not (boxes or extents):
        raise ValueError("its mask is empty")
    if extents:  # a box over the mask is the object's box, and one apart from it is a piece
        rings += [corners_of(box) for box in boxes if not any(_overlap(box, e) for e in extents)]
    box = enclosing_box(np.reshape([*boxes, *extents], (-1, 2)))
    if not (runs and size):
        return _Object(first, box, [ring.ravel().tolist() for ring in rings])
    if rings:
        filled = rasterizing.encode(rasterizing.to_polygon(rings, *size), *size)
        lengths = decode_rle(filled["counts"].decode("ascii"))
        changes = lengths.cumsum()[: len(lengths) // 2 * 2]
        runs.append(MaskRuns(changes[0::2], changes[1::2]))
    return _Object(first, box, rle=MaskRuns.union(runs).to_rle(*size))


def _crop(patch: MaskPatch, size: Size) -> MaskPatch:
    """Return the part of `patch` that is inside an image of `size`."""
    top, left = max(patch.top, 0), max(patch.left, 0)
    pixels = patch.pixels[top - patch.top :, left - patch.left :]
    return MaskPatch(pixels[: max(size[0] - top, 0), : max(size[1] - left, 0)], top, left)
