"""Draws boxes, masks, keypoints and class names on images."""

import colorsys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from detkit.config.schema import PreprocessSettings
from detkit.images.bands import as_rgb
from detkit.images.parts import Window
from detkit.images.windowed import AnyImage
from detkit.inference.fonts import choose_font
from detkit.ops.masks import MaskPatch
from detkit.structures import Size

if TYPE_CHECKING:
    from detkit.inference.results import Prediction

Color = tuple[int, int, int]
Edges = Sequence[tuple[int, int]]  # the pairs of keypoints that a line joins

_MIN_SIDE, _MAX_SIDE = 640, 2560  # a smaller picture has no room for class names
_CLOSE_UP_SIDE = 768
_CROWD = 30  # more objects are drawn with thinner lines and smaller names
MIN_POINT_SCORE = 0.003  # ten times what a flat heatmap of 56 x 56 gives


class Overlay(NamedTuple):
    """One object to draw, in the image's pixels."""

    box: Sequence[float]
    label: int
    text: str
    mask: MaskPatch | None = None
    points: Sequence[Sequence[float]] = ()  # x, y and score
    track: int | None = None

    @property
    def color(self) -> Color:
        """That of its track, or else of its class."""
        return class_color(self.label if self.track is None else self.track)


def class_color(label: int) -> Color:
    """Return the RGB colour of a class."""
    # Steps of the golden angle keep the hues of consecutive classes far apart.
    red, green, blue = colorsys.hsv_to_rgb((0.14 + label * 0.381966) % 1, 0.75, 1)
    return int(255 * red), int(255 * green), int(255 * blue)


def close_up(
    size: Size, focus: np.ndarray | None, preprocess: PreprocessSettings | None
) -> Window | None:
    """Return a window around the box `focus`, if a large image is modelled at full resolution.

    A small picture of all of it would show none of its objects.
    """
    if focus is None or not preprocess or preprocess.short_side or max(size) <= _MAX_SIDE:
        return None
    limits = np.array(size[::-1])
    sides = np.minimum(limits, max(_CLOSE_UP_SIDE, int(2 * (focus[2:] - focus[:2]).max())))
    corner = ((focus[:2] + focus[2:] - sides) / 2).clip(0, limits - sides).astype(int)
    x1, y1, x2, y2 = np.concatenate([corner, corner + sides]).tolist()
    return x1, y1, x2, y2


def draw_overlays(
    image: AnyImage, overlays: Iterable[Overlay], long_side: int | None = None, edges: Edges = ()
) -> Image.Image:
    """Return a copy of `image` with `overlays` drawn on it.

    The copy is resized to `long_side`, or by default to between 640 and 2560 pixels. Where texts
    would overlap, earlier overlays have priority.
    """
    image_side = max(image.size)
    scale = (long_side or min(max(image_side, _MIN_SIDE), _MAX_SIDE)) / image_side
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    picture = as_rgb(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))
    outlined = []
    for overlay in overlays:  # one at a time: a large image's masks would not all fit in memory
        if overlay.mask is not None and overlay.mask.pixels.size:
            _draw_mask(picture, overlay.mask, scale, overlay.color)
        outlined.append(overlay._replace(box=[value * scale for value in overlay.box], mask=None))

    draw = ImageDraw.Draw(picture)
    is_crowded = len(outlined) > _CROWD
    for overlay in outlined:
        draw.rectangle(
            overlay.box,
            outline=overlay.color,
            width=max(size) // 1000 + 2 - is_crowded,
        )
    for overlay in outlined:
        _draw_skeleton(draw, overlay, edges, scale, max(size) // 1000 + 2 - is_crowded)
    _draw_names(draw, outlined, size, max(10, round(max(size) / (75 if is_crowded else 55))))
    return picture


def _draw_mask(picture: Image.Image, mask: MaskPatch, scale: float, color: Color) -> None:
    height, width = mask.pixels.shape
    left, top = round(mask.left * scale), round(mask.top * scale)
    size = (
        max(1, round((mask.left + width) * scale) - left),
        max(1, round((mask.top + height) * scale) - top),
    )
    opacity = Image.fromarray(mask.pixels * np.uint8(110)).resize(size, Image.Resampling.BILINEAR)
    picture.paste(color, (left, top), opacity)


def _draw_skeleton(
    draw: ImageDraw.ImageDraw, overlay: Overlay, edges: Edges, scale: float, width: int
) -> None:
    """Draw keypoints and their edges. Each has its own colour, so a left-right swap stands out."""
    shown = {
        row: (x * scale, y * scale)
        for row, (x, y, score) in enumerate(overlay.points)
        if score > MIN_POINT_SCORE
    }
    for first, last in edges:
        if first in shown and last in shown:
            draw.line([shown[first], shown[last]], "white", width)
    for row, (x, y) in shown.items():
        radius = width + 2
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), class_color(row), "black")


def _draw_names(
    draw: ImageDraw.ImageDraw, overlays: list[Overlay], size: tuple[int, int], font_size: int
) -> None:
    """Draw each overlay's text beside its box, at the first position that is still free."""
    height = font_size + 4
    taken = np.zeros(size[::-1], bool)
    for overlay in overlays if len(overlays) > _CROWD else ():
        left, top, right, bottom = (max(0, int(value)) for value in overlay.box)
        if max(right - left, bottom - top) < 4 * height:  # a name would hide much of it
            taken[top:bottom, left:right] = True
    for overlay in overlays:
        x1, y1, x2, y2 = overlay.box
        if len(overlays) > _CROWD and 4 * max(x2 - x1, y2 - y1) < font_size:
            continue  # in an overview of a large raster, the names would bury the objects
        text = " ".join(overlay.text.split())
        text = text if len(text) <= 40 else f"{text[:30]}...{text[-7:]}"
        text, font = choose_font(text, overlay.label, font_size)
        width = int(draw.textlength(text, font)) + 5
        left = int(max(0, min(overlay.box[0], size[0] - width)))
        # A name that would cover another, or a small object in a crowd, is left out.
        for y in (overlay.box[1] - height, overlay.box[1], overlay.box[3]):
            top = int(max(0, min(y, size[1] - height)))
            if text and not (area := taken[top : top + height, left : left + width]).any():
                area[:] = True
                draw.rectangle((left, top, left + width, top + height), fill=overlay.color)
                draw.text((left + 3, top + height / 2), text, "black", font, anchor="lm")
                break


def draw_prediction(
    image: AnyImage, found: "Prediction", long_side: int | None = None, edges: Edges = ()
) -> Image.Image:
    """Return a copy of `image` with the detections of `found`, their class names and scores."""
    has_mask = [True] * len(found) if found.has_mask is None else found.has_mask.tolist()
    tracks = [None] * len(found) if found.tracks is None else found.tracks.tolist()
    overlays = (
        Overlay(
            found.boxes[row].tolist(),
            int(found.labels[row]),
            f"{found.names[row]} {found.scores[row]:.2f}" + (f" id {track}" if track else ""),
            found.masks.patch(row) if found.masks and has_mask[row] else None,
            () if found.keypoints is None else found.keypoints[row].tolist(),
            track,
        )
        for row, track in enumerate(tracks)
    )
    return draw_overlays(image, overlays, long_side, edges)
