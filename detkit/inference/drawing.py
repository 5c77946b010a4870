"""Draws boxes, masks, keypoints and names on images."""

import colorsys
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detkit.inference.results import Prediction
from detkit.ops.masks import MaskPatch

Color = tuple[int, int, int]
Edges = Sequence[tuple[int, int]]  # the pairs of keypoints that a line joins

_LEAST_SIDE, _MOST_SIDE = 640, 2560  # a smaller picture has no room for names
_LEAST_POINT_SCORE = 0.003  # ten times what a flat heat map of 56 x 56 gives
# Pillow's own font has few letters beyond Latin.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSans-Regular.ttf")


class Overlay(NamedTuple):
    """One object to draw, in the image's pixels."""

    box: Sequence[float]
    label: int
    text: str
    mask: MaskPatch | None = None
    points: Sequence[Sequence[float]] = ()  # x, y and score


def class_color(label: int) -> Color:
    # Steps of the golden angle keep any run of neighbouring classes far apart.
    red, green, blue = colorsys.hsv_to_rgb((0.14 + label * 0.381966) % 1, 0.75, 1)
    return int(255 * red), int(255 * green), int(255 * blue)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def draw_overlays(
    image: Image.Image, marks: Iterable[Overlay], long_side: int | None = None, edges: Edges = ()
) -> Image.Image:
    """A copy of `image` with `marks`. The earlier ones choose a place for their text first."""
    own = max(image.size)
    scale = (long_side or min(max(own, _LEAST_SIDE), _MOST_SIDE)) / own
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    picture = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    outlined = []
    for mark in marks:  # one at a time: the masks of a large image would not fit in memory together
        if mark.mask is not None and mark.mask.pixels.size:
            _tint(picture, mark.mask, scale, class_color(mark.label))
        outlined.append(mark._replace(box=[value * scale for value in mark.box], mask=None))

    draw = ImageDraw.Draw(picture)
    is_busy = len(outlined) > 30
    for mark in outlined:
        draw.rectangle(
            mark.box, outline=class_color(mark.label), width=max(size) // 1000 + 2 - is_busy
        )
    for mark in outlined:
        _draw_skeleton(draw, mark, edges, scale, max(size) // 1000 + 2 - is_busy)
    _write_names(draw, outlined, size, max(10, round(max(size) / (75 if is_busy else 55))))
    return picture


def _tint(picture: Image.Image, mask: MaskPatch, scale: float, color: Color) -> None:
    height, width = mask.pixels.shape
    left, top = round(mask.left * scale), round(mask.top * scale)
    size = (
        max(1, round((mask.left + width) * scale) - left),
        max(1, round((mask.top + height) * scale) - top),
    )
    opacity = Image.fromarray(mask.pixels * np.uint8(110)).resize(size, Image.Resampling.BILINEAR)
    picture.paste(color, (left, top), opacity)


def _draw_skeleton(
    draw: ImageDraw.ImageDraw, mark: Overlay, edges: Edges, scale: float, width: int
) -> None:
    """Each kind of point has its own colour, so that a left one on the right side stands out."""
    shown = {
        row: (x * scale, y * scale)
        for row, (x, y, score) in enumerate(mark.points)
        if score > _LEAST_POINT_SCORE
    }
    for first, last in edges:
        if first in shown and last in shown:
            draw.line([shown[first], shown[last]], "white", width)
    for row, (x, y) in shown.items():
        radius = width + 2
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), class_color(row), "black")


def _write_names(
    draw: ImageDraw.ImageDraw, marks: list[Overlay], size: tuple[int, int], font_size: int
) -> None:
    font, height = _font(font_size), font_size + 4
    taken = np.zeros(size[::-1], bool)
    for mark in marks:
        text = " ".join(mark.text.split())
        text = text if len(text) <= 40 else f"{text[:30]}...{text[-7:]}"
        width = int(draw.textlength(text, font)) + 5
        left = int(max(0, min(mark.box[0], size[0] - width)))
        # A name that would cover another is left out; the colour still tells the class.
        for place in (mark.box[1] - height, mark.box[1], mark.box[3]):
            top = int(max(0, min(place, size[1] - height)))
            if text and not (area := taken[top : top + height, left : left + width]).any():
                area[:] = True
                draw.rectangle(
                    (left, top, left + width, top + height), fill=class_color(mark.label)
                )
                draw.text((left + 3, top + height / 2), text, "black", font, anchor="lm")
                break


def draw_prediction(
    image: Image.Image, found: Prediction, long_side: int | None = None, edges: Edges = ()
) -> Image.Image:
    marks = (
        Overlay(
            found.boxes[row].tolist(),
            int(found.labels[row]),
            f"{found.names[row]} {found.scores[row]:.2f}",
            found.masks.patch(row) if found.masks else None,
            () if found.keypoints is None else found.keypoints[row].tolist(),
        )
        for row in range(len(found))
    )
    return draw_overlays(image, marks, long_side, edges)
