"""Measures masks as scikit-image's `regionprops` does: position, size, shape and mean values."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from detkit.images.calibration import Calibration
from detkit.images.parts import Window
from detkit.images.rasters import Raster
from detkit.ops.masks import MaskRuns
from detkit.structures import PIXEL_CENTRE, Size

MEASURES = (
    *("centroid_x", "centroid_y", "perimeter", "length", "width", "orientation"),
    *("physical_area", "physical_x", "physical_y", "unit"),
)

_STRIP_PIXELS = 1 << 22  # a larger mask is measured in strips
_BLOCK_SIDE = 1024  # objects that start in one block share a read of the raster
_STEPS = np.array([[1, 1, 0, -1], [0, 1, 1, 1]])  # x and y of the ways to a pixel's neighbours
# The outline's length in a border pixel, by the border pixels at its sides and at its corners.
_OUTLINE = np.zeros((5, 5))
_OUTLINE[2:4, :3] = 1
_OUTLINE[0, 2] = _OUTLINE[1, 3] = math.sqrt(2)
_OUTLINE[1, 1:3] = (1 + math.sqrt(2)) / 2


def measure_shapes(
    masks: Sequence[MaskRuns], size: Size, calibration: Calibration
) -> list[list[Any]]:
    """Return the `MEASURES` of each mask. Those that an empty one lacks are None."""
    measured: list[list[Any]] = [[*[None] * 6, 0.0, None, None, calibration.unit] for _ in masks]
    if not (rows := [row for row, mask in enumerate(masks) if len(mask.starts)]):
        return measured
    sums = (_sum_shape(masks[row], size[0]) for row in rows)
    areas, centroids, covariances, outlines, crossings = map(np.array, zip(*sums, strict=True))
    axes = calibration.axes(centroids)  # [N, 2, 2]
    covariances = axes @ covariances @ axes.transpose(0, 2, 1)
    widths, lengths = 4 * np.sqrt(np.linalg.eigvalsh(covariances).clip(0)).T
    xx, xy, _, yy = covariances.reshape(-1, 4).T
    noise = 1e-9 * (xx + yy)  # or rounding would turn an upright or a round shape
    angles = np.arctan2(2 * xy * (abs(xy) > noise) + 0.0, (xx - yy) * (abs(xx - yy) > noise) + 0.0)
    stretch = _crofton(crossings, axes) / _crofton(crossings, np.eye(2)[None])  # of oblong pixels
    sizes = [outlines * stretch, lengths, widths, np.degrees(angles) / 2]
    sizes += [areas * np.abs(np.linalg.det(axes))]
    for row, centroid, own in zip(rows, centroids, np.transpose(sizes), strict=True):
        measured[row] = _cells(centroid, own, calibration)
    return measured


def _crofton(crossings: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return perimeters [N] by Crofton's formula, from how many lines [N, 4] enter each mask."""
    steps = np.array([1, 1j]) @ (axes @ _STEPS)  # [N, 4], each 45 degrees on from the last
    gaps = np.abs(np.angle(np.hstack([steps[:, 1:], -steps[:, :1]]) / steps))
    spacings = np.abs(np.linalg.det(axes)[:, None] / steps)
    return (crossings * spacings * (gaps + np.roll(gaps, 1, 1)) / 2).sum(1)


def measure_box(box: Sequence[float], calibration: Calibration) -> list[Any]:
    """Return the `MEASURES` of a box: its longer side is its length, and it has no orientation."""
    centre, sides = np.add(box[:2], box[2:]) / 2, np.subtract(box[2:], box[:2])
    edges = calibration.axes(centre[None])[0] * sides
    width, length = np.sort(np.linalg.norm(edges, axis=0))
    sizes = [2 * (length + width), length, width, math.nan, abs(np.linalg.det(edges))]
    return _cells(centre, sizes, calibration)


def _cells(centroid: np.ndarray, sizes: Any, calibration: Calibration) -> list[Any]:
    digits = 11 if calibration.georeference else 7  # of 10,000 km, a millimetre
    return [
        *(round(value, 3) for value in centroid.tolist()),
        *(_rounded(value, 7) for value in sizes),
        *(_rounded(value, digits) for value in calibration.positions(centroid[None])[0]),
        calibration.unit,
    ]


def _rounded(value: float, digits: int) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


def _strips(box: Window) -> Iterator[Window]:
    x1, y1, x2, y2 = box
    step = max(1, _STRIP_PIXELS // max(1, y2 - y1))
    return ((x, y1, min(x + step, x2), y2) for x in range(x1, x2, step))


def _sum_shape(mask: MaskRuns, height: int) -> tuple[Any, ...]:
    """Return a mask's area, centroid [2], covariance [2, 2], perimeter, and crossings [4]."""
    box, moments, perimeter, crossings = mask.bounds(height), np.zeros((3, 3)), 0.0, np.zeros(4)
    for x1, y1, x2, y2 in _strips(box):
        # Two more on each side show which of the strip's neighbours are on the border.
        pixels = np.zeros((y2 - y1 + 4, x2 - x1 + 4), bool)
        pixels[2:-2] = mask.crop(height, (x1 - 2, y1, x2 + 2, y2)).pixels
        x, y = np.arange(x1, x2) - box[0], np.arange(y2 - y1)
        powers = np.arange(3)[:, None]
        moments += np.einsum("py,yx->px", y**powers, pixels[2:-2, 2:-2]) @ (x**powers).T.astype(
            float
        )
        is_inner = pixels[:-2, 1:-1] & pixels[2:, 1:-1] & pixels[1:-1, :-2] & pixels[1:-1, 2:]
        border = pixels[1:-1, 1:-1] & ~is_inner
        y, x = (own + 1 for own in np.nonzero(border[1:-1, 1:-1]))
        across, down = _STEPS[:, :, None]
        neighbours = (
            border[y + down, x + across].astype(int) + border[y - down, x - across]
        )  # [4, P]
        perimeter += _OUTLINE[neighbours[0::2].sum(0), neighbours[1::2].sum(0)].sum()
        for way, (dx, dy) in enumerate(_STEPS.T):
            shifted = pixels[2 + dy : dy - 2, 2 + dx : dx - 2]
            crossings[way] += np.count_nonzero(pixels[2:-2, 2:-2] & ~shifted)
    area = moments[0, 0]
    (_, x, xx), (y, xy, _), (yy, _, _) = moments / area
    covariance = [[xx - x * x, xy - x * y], [xy - x * y, yy - y * y]]
    return area, np.add([x, y], box[:2]) + PIXEL_CENTRE, covariance, perimeter, crossings


def measure_means(
    masks: Sequence[MaskRuns], size: Size, read: Callable[[Window], Raster]
) -> list[list[float | None]]:
    """Return the mean of each band under each mask, without no-data. An empty mask has none."""
    blocks = collections.defaultdict(list)
    for row, mask in enumerate(masks):
        for box in _strips(mask.bounds(size[0])):
            is_small = max(box[2] - box[0], box[3] - box[1]) <= _BLOCK_SIDE
            blocks[(box[1] // _BLOCK_SIDE, box[0] // _BLOCK_SIDE) if is_small else box].append(
                (row, box)
            )
    totals: dict[int, Any] = collections.defaultdict(int)  # [2, bands]: the sums and the counts
    for members in blocks.values():
        boxes = np.array([box for _, box in members])
        (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
        raster = read((left, top, right, bottom))
        for row, (x1, y1, x2, y2) in members:
            own = raster.crop((x1 - left, y1 - top, x2 - left, y2 - top))
            inside = masks[row].crop(size[0], (x1, y1, x2, y2)).pixels
            totals[row] += _sum_values(own, inside)
    means: list[list[float | None]] = [[] for _ in masks]
    for row, total in totals.items():
        means[row] = [_rounded(value / count, 7) if count else None for value, count in total.T]
    return means


def _sum_values(raster: Raster, inside: np.ndarray) -> np.ndarray:
    """Return [2, bands]: the sum and the number of the values `inside` that hold data."""
    values = raster.values
    if not raster.can_lack_data:
        sums = np.einsum("yxb,yx->b", values, inside, dtype=float)
        return np.stack([sums, np.full(len(sums), np.count_nonzero(inside))])
    counted = inside[:, :, None] & ~raster.without_data()
    return np.stack([values.sum((0, 1), float, where=counted), counted.sum((0, 1))])
