"""Reads Pascal VOC's instance masks, `SegmentationObject`, and gives each to its object."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.data.formats.shapes import Box, Shape, check_mask_size
from detkit.data.formats.voc_sets import child, entries, read_lines
from detkit.errors import InputError, first_line
from detkit.images.size_guard import load_unguarded, open_unguarded
from detkit.ops.masks import MaskPatch

_VOID = 255  # the band around each object, which belongs to none
_MAX_INSTANCES = 10_000
_MIN_IOU = 0.3  # of a mask's box with its object's; an occluded object's may be much smaller


def _colour_of(index: int) -> int:
    """Return VOC's colour as 0xRRGGBB: the index's bits go to R, G and B in turn, highest first."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


_INDEX_OF = {_colour_of(index): index for index in range(256)}


class Masks:
    """The masks of the set at `root`, by their images' stems."""

    def __init__(self, root: Path) -> None:
        self.objects, self._classes = (
            {path.stem.casefold(): path for path in entries(child(root, name), ".png")}
            for name in ("segmentationobject", "segmentationclass")
        )
        self._names = _read_class_names(root) if self._classes else {}

    @property
    def has_classes(self) -> bool:
        """Whether the masks are labels on their own, without XML files."""
        return bool(self.objects and self._names)

    def add_to(self, shapes: list[Shape], stem: str) -> tuple[list[Shape], tuple[int, ...]]:
        """Return an image's `shapes` with its masks, and the size of those, if it has any.

        A mask joins the box that it fits. Any other takes its class from `SegmentationClass`.
        """
        if (path := self.objects.get(stem.casefold())) is None:
            return shapes, ()
        pixels, is_colour = _read_pixels(path)
        patches = dict(_instances(pixels, is_colour, path))
        rows = _match(shapes, patches)
        shapes = [shape._replace(group=row) for row, shape in enumerate(shapes)]
        classes = None
        if len(rows) < len(patches) and self._names and stem.casefold() in self._classes:
            classes = _read_pixels(self._classes[stem.casefold()], pixels.shape)
        for index, patch in patches.items():
            if index in rows:
                shapes.append(shapes[rows[index]]._replace(geometry=patch))
            else:
                label = self._class_of(patch, *classes) if classes else ""
                shapes.append(Shape(label, f"{path.parent.name}/{path.name}, value {index}", patch))
        return shapes, pixels.shape

    def _class_of(self, patch: MaskPatch, classes: np.ndarray, is_colour: bool) -> str:
        rows, columns = patch.pixels.nonzero()
        values, counts = np.unique(
            classes[rows + patch.top, columns + patch.left], return_counts=True
        )
        return self._names.get((is_colour, int(values[counts.argmax()])), "")


def _read_class_names(root: Path) -> dict[tuple[bool, int], str]:
    """Return the names of CVAT's or LabelMe's class table, by (False, index) and (True, colour)."""
    path = child(root, "labelmap.txt") or child(root, "class_names.txt")
    lines = [line for line in read_lines(path) if line[1] != "__ignore__"] if path else []
    names = {}
    for index, (at, line) in enumerate(lines):
        name, _, rest = line.partition(":")  # CVAT's are `name:R,G,B:parts:actions`
        rgb = rest.partition(":")[0]
        try:
            colour = int.from_bytes(bytes(map(int, rgb.split(",")))) if rgb else _colour_of(index)
        except ValueError:
            raise InputError(
                f"{path}, line {at}: '{rgb}' is not a colour such as 255,0,0."
            ) from None
        names[False, index] = names[True, colour] = name.strip()
    return names


def _read_pixels(path: Path, size: tuple[int, ...] = ()) -> tuple[np.ndarray, bool]:
    """Return a mask's values [H, W], and whether they are colours, as 0xRRGGBB."""
    try:
        with path.open("rb") as file:
            image: Image.Image = open_unguarded(file, ("PNG",))
            check_mask_size(image.height, image.width)
            load_unguarded(image)
        if size and size != image.size[::-1]:
            raise ValueError("it is not of the size of its instance mask")
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a mask: {first_line(error)}.") from None
    pixels = np.asarray(image)
    if image.mode.startswith("RGB"):
        return pixels[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32), True
    return np.atleast_3d(pixels)[..., 0], False


def _instances(pixels: np.ndarray, is_colour: bool, path: Path) -> Iterator[tuple[int, MaskPatch]]:
    """Yield each instance's index and pixels."""
    rows, columns = pixels.nonzero()
    order = pixels[rows, columns].argsort(kind="stable")
    rows, columns = rows[order], columns[order]
    values, starts = np.unique(pixels[rows, columns], return_index=True)
    if len(values) > _MAX_INSTANCES:
        raise InputError(f"{path} has over {_MAX_INSTANCES:,} colours, so it is no instance mask.")
    pieces = zip(
        values.tolist(), np.split(rows, starts[1:]), np.split(columns, starts[1:]), strict=False
    )
    for value, ys, xs in pieces:
        index = _INDEX_OF.get(value, value + 256) if is_colour else int(value)
        if index != _VOID or pixels.itemsize == 2:
            patch = np.zeros((np.ptp(ys) + 1, np.ptp(xs) + 1), bool)
            patch[ys - ys.min(), xs - xs.min()] = True
            yield index, MaskPatch(patch, int(ys.min()), int(xs.min()))


def _match(shapes: list[Shape], patches: dict[int, MaskPatch]) -> dict[int, int]:
    """Return the row of `shapes` for each mask that has one.

    In VOC, mask k is object k. Other writers number them differently, so the boxes must agree.
    """
    boxes = {row: own.geometry for row, own in enumerate(shapes) if isinstance(own.geometry, Box)}
    if not (boxes and patches):
        return {}
    indices, rows = list(patches), list(boxes)
    ious = coco_mask.iou(
        np.array([(own.left, own.top, *own.pixels.shape[::-1]) for own in patches.values()], float),
        np.array([(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes.values()], float),
        [0] * len(boxes),
    )
    in_order = np.equal.outer(indices, np.array(rows) + 1) & (ious > 0)
    scores = ious + _MIN_IOU * in_order
    matches: dict[int, int] = {}
    while scores.max() >= _MIN_IOU:
        mask, box = np.unravel_index(scores.argmax(), scores.shape)
        matches[indices[mask]] = rows[box]
        scores[mask], scores[:, box] = 0, 0
    return matches
