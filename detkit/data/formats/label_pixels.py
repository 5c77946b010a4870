"""Reads a label image as a number for each pixel, and turns the numbers into objects' masks.

Masks are made from runs of equal pixels, so the cost grows with the pixels, whatever the objects.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.checks.problems import declare
from detkit.images.decoding import DamagedImage, read_raster
from detkit.images.parts import ImagePart
from detkit.images.rasters import Raster
from detkit.images.size_guard import load_unguarded, open_unguarded
from detkit.ops.masks import MaskRuns
from detkit.structures import Size

WHITE = 255  # the one value of a mask that is plainly binary

_PHOTOMETRIC, _MIN_IS_WHITE = 262, 0
_VOC_VOID = (224, 224, 192)  # the colour of palette index 255
_LOSSY = (".jpg", ".jpeg", ".jfif", ".avif")
_MIN_SOLID = 0.25  # of the pixels between black and white, or they are blur and no objects
_STRIP_PIXELS = 1 << 22

_THRESHOLDED = declare(
    "mask_thresholded", "warning", "label images are lossy or blurred; thresholded at half"
)
_VOID = declare(
    "mask_void", "warning", "label images have void, negative or NaN pixels; read as background"
)
_BACKGROUND = declare(
    "mask_background", "warning", "label images have no black; their commonest colour is background"
)

Report = Callable[[str], None]  # takes a problem kind


def read_numbers(part: ImagePart, report: Report) -> np.ndarray:
    """Return a label image as whole numbers [H, W]: 0 for the background, and one for each object.

    Raises:
        DamagedImage: It cannot be decoded, or is no label image.
    """
    raster = read_raster(Path(str(part)))
    values, is_lossy = raster.values, part.path.suffix.lower() in _LOSSY
    if values.dtype == np.uint8 and not raster.is_stack:
        values = _before_rgb(part, report, values)
    if values.shape[2] in (2, 4) and values.dtype.kind == "u" and not raster.is_stack:
        values = _without_alpha(values)
    if is_lossy or all((values[:, :, 0] == band).all() for band in np.moveaxis(values, 2, 0)[1:]):
        numbers = values.max(2) if values.shape[2] > 1 else values[:, :, 0]
    elif raster.is_stack or values.shape[2] != 3 or values.dtype not in (np.uint8, np.uint16):
        raise DamagedImage(f"{part} has {values.shape[2]} channels, but a label image has one.")
    elif not _is_blurred(numbers := values.max(2)):
        return _colour_numbers(values, report)

    if numbers.dtype.kind != "u" or raster.no_data:
        is_void = Raster(numbers, no_data=raster.no_data or None).without_data() | (numbers < 0)
        if is_void.any():
            report(_VOID)
            numbers = np.where(is_void, 0, numbers)
    top = numbers.max()
    has_fractions = numbers.dtype.kind == "f" and (numbers % 1).any()
    if has_fractions and top > WHITE:
        raise DamagedImage(f"{part} holds fractions, but a label image holds whole numbers.")
    if has_fractions or (top and is_lossy) or (top == WHITE and _is_blurred(numbers)):
        report(_THRESHOLDED)
        return (numbers > top / 2) * np.uint8(WHITE)
    return numbers.astype(np.int64) if numbers.dtype.kind == "f" else numbers


def _before_rgb(part: ImagePart, report: Report, colours: np.ndarray) -> np.ndarray:
    """Return the stored values, such as palette indices, that decoding turned into `colours`."""
    # What Pillow cannot open as one of these formats has no palette.
    with contextlib.suppress(ValueError, OSError, EOFError), part.path.open("rb") as file:
        image = open_unguarded(file, ("PNG", "TIFF", "GIF", "BMP"))
        # ImageJ and tifffile save masks whose 0 is shown as white.
        is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _MIN_IS_WHITE
        if image.mode not in ("P", "LA"):
            return ~colours if is_inverted else colours
        image.seek(part.frame or 0)
        load_unguarded(image)
        if image.mode == "LA":
            return np.asarray(image)
        indices, palette = np.asarray(image), np.zeros((256, 3), np.uint8)
        listed = np.reshape(image.getpalette() or [], (-1, 3))[:256]
        palette[: len(listed)] = listed
        used = np.flatnonzero(counts := np.array(image.histogram()))
        if (palette[used] == palette[used, :1]).all() and _is_blurred(grey := palette[indices, 0]):
            return grey[:, :, None]
        numbers = np.arange(256, dtype=np.uint8)
        # Programs that shrink a PNG put black anywhere in its palette.
        if palette[0].any() and not palette[commonest := int(counts.argmax())].any():
            numbers[0], numbers[commonest] = commonest, 0
        if used[-1] == 255 and tuple(palette[255]) == _VOC_VOID:
            report(_VOID)
            numbers[255] = 0
        return numbers[indices][:, :, None]
    return colours


def _without_alpha(values: np.ndarray) -> np.ndarray:
    """Return the colours, with transparent pixels black. Paint of one colour gives its alpha."""
    colours, alpha = values[:, :, :-1], values[:, :, -1:]
    if alpha.min() == alpha.max():
        return colours
    paint = colours[alpha[:, :, 0] > 0]
    if (paint == paint[0]).all():
        return (alpha > alpha.max() / 2) * np.uint8(WHITE)
    return colours * (alpha > 0)


def _colour_numbers(colours: np.ndarray, report: Report) -> np.ndarray:
    """Return each colour of `colours` [H, W, 3] as the number 0xRRGGBB."""
    bits = 8 * colours.itemsize
    numbers = np.zeros(colours.shape[:2], np.uint32 if bits == 8 else np.uint64)
    for band in range(3):
        numbers = numbers << bits | colours[:, :, band]
    if not numbers.all():
        return numbers
    report(_BACKGROUND)
    found, counts = np.unique(numbers, return_counts=True)
    return np.where(numbers == found[counts.argmax()], 0, numbers)


def _is_blurred(grey: np.ndarray) -> bool:
    """Return whether the shades between black and white are edges and noise, and not areas."""
    step = 1 + grey.size // _STRIP_PIXELS  # some rows of a large image will do
    own = grey[:-1:step, :-1]
    is_between = (own > 0) & (own < WHITE)
    is_solid = is_between & (own == grey[1::step, :-1]) & (own == grey[:-1:step, 1:])
    return bool(grey.max() == WHITE and is_solid.sum() < _MIN_SOLID * is_between.sum())


class Runs(NamedTuple):
    """The vertical runs of equal, nonzero numbers in an image, in the order of COCO's RLE."""

    starts: np.ndarray  # int64 [R]: pixel x, y is at x * height + y
    ends: np.ndarray  # int64 [R], exclusive; a run stays in its column
    numbers: np.ndarray  # [R]
    size: Size

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Runs":
        """Find the runs of `numbers` [H, W], a strip of columns at a time."""
        (height, width), strips = numbers.shape, []
        for left in range(0, width, step := max(1, _STRIP_PIXELS // height)):
            pixels = numbers[:, left : left + step].T.ravel()
            is_first = np.append(True, pixels[1:] != pixels[:-1])
            is_first[::height] = True
            starts = np.flatnonzero(is_first)
            ends, own = np.append(starts[1:], len(pixels)), pixels[starts]
            kept, offset = own != 0, left * height
            strips.append((starts[kept] + offset, ends[kept] + offset, own[kept]))
        starts, ends, own = map(np.concatenate, zip(*strips, strict=True))
        return cls(starts, ends, own, (height, width))

    def pieces(self) -> np.ndarray:
        """Return for each run the first of its piece: equal pixels that touch, even by a corner."""
        # With a gap below each column, no run reaches into the top of the next.
        columns, stride = self.starts // self.size[0], self.size[0] + 1
        starts, ends = self.starts + columns, self.ends + columns
        first = ends.searchsorted(starts + stride)
        counts = starts.searchsorted(ends + stride, side="right") - first
        left = np.arange(len(starts)).repeat(counts)
        right = np.arange(len(left)) + (first - counts.cumsum() + counts)[left]
        pairs = np.stack([left, right])[:, self.numbers[left] == self.numbers[right]]
        roots = np.arange(len(starts))  # a union-find forest, joined for all pairs at once
        while (pairs := pairs[:, pairs[0] != pairs[1]]).size:
            np.minimum.at(roots, pairs.max(0), pairs.min(0))
            while ((above := roots[roots]) != roots).any():
                roots = above
            pairs = roots[pairs]
        return roots

    def masks(self, objects: np.ndarray) -> Iterator[tuple[int, list[int], dict[str, Any]]]:
        """Yield the number, XYXY box and RLE of each object, given each run's object [R]."""
        order = objects.argsort(kind="stable")
        cuts = np.unique(objects[order], return_index=True)[1].tolist()
        starts, ends, height = self.starts[order], self.ends[order], self.size[0]
        columns, tops = np.divmod(starts, height)
        bottoms = tops + ends - starts
        for first, last in itertools.pairwise([*cuts, len(order)]):
            own = slice(first, last)
            box = [columns[first], tops[own].min(), columns[last - 1] + 1, bottoms[own].max()]
            rle = MaskRuns.union([MaskRuns(starts[own], ends[own])]).to_rle(*self.size)
            yield int(self.numbers[order[first]]), [int(side) for side in box], rle
