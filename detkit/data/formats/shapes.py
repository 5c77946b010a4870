"""The shapes that labelling tools draw, in pixels, and their geometry.

Angles are in radians, and clockwise on the screen. A function raises ValueError for a bad shape.
"""

import base64
import io
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from detkit.data.formats.label_files import number
from detkit.images.decoding import MAX_PIXELS
from detkit.images.size_guard import load_unguarded, open_unguarded
from detkit.ops.masks import MaskPatch

_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_ELLIPSE_POINTS = 64  # its polygon then has 99.8% of its area


class Box(NamedTuple):
    """An axis-aligned box. It says where an object is, but is no mask."""

    x1: float
    y1: float
    x2: float
    y2: float


class Point(NamedTuple):
    """A keypoint, with COCO's visibility."""

    x: float
    y: float
    visibility: int = 2


class Skeleton(NamedTuple):
    """An object that is drawn as its keypoints."""

    points: dict[str, Point]


class Unread(NamedTuple):
    """A shape that is no object, such as a line."""

    kind: str


Geometry = Box | np.ndarray | MaskPatch | Point | Skeleton | Unread  # an array is a ring [P, 2]


class Shape(NamedTuple):
    """One shape on an image."""

    label: str  # its class, or a keypoint's name; empty if it has none
    where: str  # its place in the user's files
    geometry: Geometry
    group: Hashable = None  # shapes of one group and label are one object
    attributes: Mapping[str, Any] = {}
    is_crowd: bool = False


def as_points(pairs: Any, at_least: int = 1) -> np.ndarray:
    """Return a list of x, y pairs as an array [P, 2]."""
    is_list = isinstance(pairs, list)
    if not (is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        raise ValueError("its points are not pairs of x and y")
    if len(pairs) < at_least:
        raise ValueError(f"it has {len(pairs)} points, and needs {at_least}")
    return np.array([(number(x), number(y)) for x, y in pairs])


def enclosing_box(points: np.ndarray) -> Box:
    """Return the box of `points` [P, 2]."""
    return Box(*points.min(0).tolist(), *points.max(0).tolist())


def _rotate(points: np.ndarray, angle: float, pivot: Sequence[float]) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return ((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot).round(6)


def rectangle(box: Box, angle: float = 0, pivot: Sequence[float] = ()) -> Box | np.ndarray:
    """Return `box` turned about `pivot`, by default its centre: a ring, unless it stays upright."""
    if not angle:
        return box
    corners = corners_of(box)
    ring = _rotate(corners, angle, pivot or corners.mean(0))
    return enclosing_box(ring) if abs(math.sin(2 * angle)) < 1e-6 else ring


def corners_of(box: Box) -> np.ndarray:
    """Return a box as a ring [4, 2]."""
    return np.where(_CORNERS, box[2:], box[:2])


def ellipse(x: float, y: float, rx: float, ry: float, angle: float = 0) -> np.ndarray:
    """Return the ring of an ellipse with the centre `x`, `y` and the radii `rx`, `ry`."""
    turn = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    return _rotate(np.stack([x + rx * np.cos(turn), y + ry * np.sin(turn)], 1), angle, (x, y))


def check_mask_size(height: float, width: float) -> None:
    """Refuse a mask of a size that no image has, before memory is taken for it."""
    if not (min(height, width) >= 1 and height * width <= MAX_PIXELS):
        raise ValueError(f"its mask is {width:.0f} x {height:.0f} pixels")


def from_base64(text: Any) -> bytes:
    """Decode base64, which may be written as a `data:` URL."""
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==")
    except (AttributeError, ValueError):
        raise ValueError("its pixels are not valid base64") from None


def png_mask(text: Any) -> np.ndarray:
    """Return bool [h, w] of a PNG in base64: its opaque pixels, or if all are, the non-black."""
    data = from_base64(text)
    try:
        image = open_unguarded(io.BytesIO(data), ("PNG",))
        check_mask_size(image.height, image.width)
        load_unguarded(image)
    except (OSError, SyntaxError):
        raise ValueError("its mask is not a PNG image") from None
    pixels = np.atleast_3d(np.asarray(image))
    if image.mode.endswith("A") and not pixels[..., -1].all():
        return pixels[..., -1] > 0
    return pixels[..., : -1 if image.mode.endswith("A") else None].max(2) > 0
