"""Label images, in which each number or colour is an object, as Cellpose and StarDist save them."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.checks.habits import nearly_all
from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, LabelBuilder, Request
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.label_pixels import WHITE, Runs, read_numbers
from detkit.data.formats.mask_pairs import Pair, find, pair_masks
from detkit.errors import InputError
from detkit.images.decoding import DamagedImage, Header, read_header
from detkit.images.parts import ImagePart
from detkit.utils.console import track

_CLASS = "object"
_VOTERS = 100  # label images that decide whether a set is binary
_MAX_PIECES = 3  # for each number, on average: more suggest classes
_WHITES = (WHITE, 0xFFFF)

_MISFIT = declare(
    "mask_misfit", "warning", "label images do not fit their image; both are left out"
)
_DAMAGED = declare("mask_damaged", "error", "label images cannot be read. Restore or remove them")
_CUT = declare(
    "mask_cut",
    "warning",
    "masks are binary, so each connected piece is an object, and objects that touch are one. "
    "data.mask_values=objects keeps each mask whole",
)
_SCATTERED = declare(
    "mask_scattered",
    "warning",
    "label images have numbers that lie in many pieces, yet each is read as one object. If the "
    "numbers are classes, set data.mask_values=classes",
)
_FILLED = declare(
    "mask_filled",
    "warning",
    "label images have an object that fills most of them. Only 0, or black, is background",
)


def read(request: Request) -> CocoFile:
    """Read each image's objects from its label images."""
    return _Reader(request).read()


class _Reader:
    def __init__(self, request: Request) -> None:
        self._listing, self._tree, self._problems, settings = request
        self._mode = settings.mask_values
        self._builder = LabelBuilder([] if self._mode == "classes" else [_CLASS])

    def _report(self, kind: str, cases: Sequence[object]) -> None:
        self._problems.add(self._listing.path, kind, map(str, cases), len(cases))

    def read(self) -> CocoFile:
        pairs = pair_masks(self._listing, self._tree, self._report)
        for pair in track(pairs, "Reading label images"):
            try:
                self._add_image(pair)
            except DamagedImage as error:
                self._report(_DAMAGED, [str(error).rstrip(".")])
        if not (content := self._builder.finish()).images:
            self._problems.announce()
            raise InputError(f"None of the label images in {self._listing.path} fits its image.")
        return content

    def _add_image(self, pair: Pair) -> None:
        """Add an image, or each frame of a stack, with the objects of its label images."""
        path, headers = self._tree.folder / pair.image, [read_header(mask) for mask in pair.masks]
        size, frames = headers[0].size, headers[0].frames
        with contextlib.suppress(DamagedImage):  # the checks of the images report it
            image = read_header(path)
            for mask, own in zip(pair.masks, headers, strict=True):
                if (own.size, own.frames) != (size, frames) or not _fits(own, image):
                    self._report(_MISFIT, [f"{mask} is {_shape(own)}, its image {_shape(image)}"])
                    return
        for frame in range(frames) if frames > 1 else [None]:
            name = Path(str(ImagePart(pair.image, frame))).as_posix()
            id = self._builder.add_image(name, size, str(ImagePart(path, frame)))
            for mask in pair.masks:
                self._add_objects(id, ImagePart(mask, frame), pair.are_objects)

    def _add_objects(self, image: int, part: ImagePart, is_object: bool) -> None:
        runs = Runs.of(read_numbers(part, lambda kind: self._report(kind, [part])))
        (height, width), objects = runs.size, runs.numbers if is_object else self._group(runs, part)
        for number, box, rle in runs.masks(objects):
            where = f"{part}, value {number} at {box[0]}, {box[1]}"
            name = str(number) if self._mode == "classes" else _CLASS
            self._builder.add_object(image, name, where, box, rle=rle)
            spans_image = box == [0, 0, width, height]
            if spans_image and 2 * coco_mask.area(rle) > height * width:
                self._report(_FILLED, [part])

    def _group(self, runs: Runs, part: ImagePart) -> np.ndarray:
        """Return the object of each run, as [R]: its number, or its connected piece."""
        if self._mode != "auto":
            return runs.pieces() if self._mode == "classes" else runs.numbers
        values, pieces = np.unique(runs.numbers), runs.pieces()
        if len(values) == 1 and (values[0] in _WHITES or self._is_binary_set):
            self._report(_CUT, [part])
            return pieces
        if len(np.unique(pieces)) > _MAX_PIECES * len(values):
            self._report(_SCATTERED, [part])
        return runs.numbers

    @functools.cached_property
    def _is_binary_set(self) -> bool:
        """Whether the label images have one value each. Else one value means one object."""
        counts = [count for count in self._count_values() if count]
        return nearly_all(counts.count(1), len(counts))

    def _count_values(self) -> Iterator[int]:
        """Yield the number of values in each of a sample of all splits' label images."""
        masks = self._listing.detail or self._listing.files
        masks = masks[:: math.ceil(len(masks) / _VOTERS)]
        for mask in masks:
            with contextlib.suppress(DamagedImage):  # reading its split reports it
                frames = read_header(mask).frames
                for frame in range(0, frames, math.ceil(frames * len(masks) / _VOTERS)):
                    numbers = read_numbers(ImagePart(mask, frame), lambda kind: None)
                    yield len(np.unique(Runs.of(numbers).numbers))


def _fits(mask: Header, image: Header) -> bool:
    """Return whether a label image has its image's frames, and its shape at some scale."""
    sizes = [image.size, image.size[::-1]] if image.orientation >= 5 else [image.size]
    is_scaled = any(
        abs(mask.size[0] * width - mask.size[1] * height) < min(height, width) / 2
        for height, width in sizes
    )
    return is_scaled and mask.frames in (1, image.frames)


def _shape(header: Header) -> str:
    return "{1}x{0}".format(*header.size) + f" in {header.frames} frames" * (header.frames > 1)


FORMAT = Format(find, read)
