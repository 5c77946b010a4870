"""Reads one shape of CVAT's XML, and fills in those between the keyframes of a track."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from detkit.data.formats.json_file import as_number
from detkit.data.formats.label_files import is_true, number, numbers
from detkit.data.formats.shapes import (
    Box,
    Geometry,
    Point,
    Shape,
    Skeleton,
    Unread,
    as_points,
    check_mask_size,
    ellipse,
    rectangle,
)
from detkit.data.formats.xml_file import Element
from detkit.ops.masks import MaskPatch

_MOVING = ("xtl", "ytl", "xbr", "ybr", "cx", "cy", "rx", "ry")


def read_shapes(
    element: Element, owner: Element, where: str, numeric: Container[str]
) -> list[Shape]:
    """Return what `element` draws: one shape, or one for each of its points.

    `owner` has the label and the group: the track, or `element` itself. The attributes that
    `numeric` names are numbers. Raises ValueError if the shape is damaged.
    """
    attributes: dict[str, Any] = {"occluded": is_true(element.get("occluded"))}
    for own in owner.all("attribute") + element.all("attribute"):
        name = own.get("name")
        attributes[name] = as_number(own.text) if name in numeric else own.text
    group = (owner.get("group_id") or element.get("group_id")).lstrip("0") or None
    label = owner.get("label")
    if element.tag != "points":
        return [Shape(label, where, _geometry(element), group, attributes)]
    points = _points(element).tolist()
    if group is None and len(points) > 1:  # nothing says whose they are
        return [Shape(label, where, Unread("points"))]
    return [Shape(label, where, Point(x, y, _visibility(element)), group) for x, y in points]


def _points(element: Element, at_least: int = 1) -> np.ndarray:
    pairs = [pair.split(",") for pair in element.get("points").split(";") if pair.strip()]
    return as_points(pairs, at_least)


def _visibility(element: Element) -> int:
    return 1 if is_true(element.get("occluded")) else 2


def _geometry(element: Element) -> Geometry:
    angle = math.radians(number(element.get("rotation") or 0, "rotation"))
    if element.tag == "box":
        return rectangle(Box(*numbers(element.get, "xtl ytl xbr ybr")), angle)
    if element.tag == "polygon":
        return _points(element, 3)
    if element.tag == "ellipse":
        x, y, rx, ry = numbers(element.get, "cx cy rx ry")
        return ellipse(x, y, rx, ry, angle)
    if element.tag == "mask":
        return _mask(element)
    if element.tag != "skeleton":
        return Unread(element.tag)
    points = {}
    for own in element.all("points"):
        if not is_true(own.get("outside")):
            x, y = _points(own)[0].tolist()
            points[own.get("label")] = Point(x, y, _visibility(own))
    return Skeleton(points) if points else Unread("skeleton without a point in view")


def _mask(element: Element) -> MaskPatch:
    """Decode a painted mask: runs along the rows of its box, background first."""
    left, top, width, height = map(int, numbers(element.get, "left top width height"))
    check_mask_size(height, width)
    texts = element.get("rle").replace(",", " ").split()
    runs = [int(text) for text in texts if text.isdecimal() and len(text) < 12]
    if len(runs) < len(texts) or sum(runs) != height * width:
        raise ValueError("its runs do not add up to its width and height")
    return MaskPatch(
        np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(height, width), top, left
    )


def frame_of(element: Element) -> int:
    """Return the frame's number of an image, or of a track's shape. Raises ValueError without."""
    name = "id" if element.tag == "image" else "frame"
    if not (element.get(name).isdecimal() and len(element.get(name)) < 12):
        raise ValueError(f"its {name} is not the number of a frame")
    return int(element.get(name))


def in_view(keys: dict[int, Element], frames: list[int]) -> Iterator[tuple[int, Element]]:
    """Yield a track's shape in each frame in which it is not `outside`.

    CVAT writes them all. Of a file with only keyframes, the sorted `frames` between are filled in.
    """
    order = sorted(keys)
    for start, stop in itertools.pairwise(order + order[-1:]):
        if not is_true(keys[start].get("outside")):
            yield start, keys[start]
            for frame in frames[bisect.bisect(frames, start) : bisect.bisect_left(frames, stop)]:
                yield frame, _between(keys[start], keys[stop], (frame - start) / (stop - start))


def _between(first: Element, last: Element, share: float) -> Element:
    """Return the shape `share` of the way to `last`. One that cannot be blended stays as it is."""

    def blend(a: str, b: str) -> str:
        return str(as_number(a) + share * (as_number(b) - as_number(a)))

    own = dict(first.attributes)
    own |= {key: blend(own[key], last.get(key)) for key in _MOVING if key in own}
    start, stop = (as_number(end.get("rotation") or 0) for end in (first, last))
    own["rotation"] = str(start + share * ((stop - start + 180) % 360 - 180))
    a, b = (end.get("points").replace(";", ",").split(",") for end in (first, last))
    if len(a) == len(b) > 1:
        values = list(map(blend, a, b))
        own["points"] = ";".join(map(",".join, zip(values[::2], values[1::2], strict=False)))
    ends = {point.get("label"): point for point in last.all("points")}
    children = [
        _between(child, ends.get(child.get("label"), child), share)
        if child.tag == "points" and first.tag == "skeleton"
        else child
        for child in first.children
    ]
    return dataclasses.replace(first, attributes=own, children=children)
