"""A prediction's objects as runs, as polygons, and as a label image."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from detkit.data import contours
from detkit.ops.masks import MaskRuns

if TYPE_CHECKING:
    from detkit.inference.results import Prediction


def has_mask(found: "Prediction", row: int) -> bool:
    """Return whether the model has learnt the masks of this detection's class."""
    return found.masks is not None and (found.has_mask is None or bool(found.has_mask[row]))


def runs_of(found: "Prediction", row: int) -> MaskRuns:
    """Return a detection's mask, or else the pixels whose centres are in its box."""
    if found.masks is not None and has_mask(found, row):
        return found.masks.runs(row)
    height, width = found.size
    corners = np.ceil(found.boxes[row].numpy() - 0.5).clip(0, [width, height] * 2)
    x1, y1, x2, y2 = corners.astype(np.int64)
    columns = np.arange(x1, x2 if y2 > y1 else x1) * height
    return MaskRuns(columns + y1, columns + y2)


def polygon(found: "Prediction", row: int, tolerance: float = 0) -> list[list[np.ndarray]]:
    """Return a detection's parts, each as its outer ring and its holes; or else its box."""
    if not has_mask(found, row):
        return [[found.boxes[row].numpy().astype(float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]]]
    parts = contours.trace(runs_of(found, row).crop(found.size[0]))
    if tolerance == 0:
        return [contours.open_pinches(rings) for rings in parts]
    return [[contours.simplify(ring, tolerance).astype(float) for ring in own] for own in parts]


def label_values(found: "Prediction") -> list[int]:
    """Return each detection's value in a label image: its track, or its row plus 1."""
    return list(range(1, len(found) + 1)) if found.tracks is None else found.tracks.tolist()


def label_dtype(found: "Prediction") -> type:
    """Return the type of the prediction's label image."""
    return np.uint16 if max(label_values(found), default=0) < 2**16 else np.uint32


def label_strips(found: "Prediction", rows: int) -> Iterator[np.ndarray]:
    """Yield the label image in strips [rows, W] from the top. Better detections lie on top."""
    (height, width), values, dtype = found.size, label_values(found), label_dtype(found)
    order = found.scores.argsort(descending=True, stable=True).flip(0).numpy()
    bounds = np.reshape([runs_of(found, row).bounds(height) for row in order.tolist()], (-1, 4))
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        strip: np.ndarray = np.zeros((bottom - top, width), dtype)
        is_seen = (bounds[:, 1] < bottom) & (bounds[:, 3] > top)
        for row, (x1, y1, x2, y2) in zip(
            order[is_seen].tolist(), bounds[is_seen].tolist(), strict=True
        ):
            y1, y2 = max(y1, top), min(y2, bottom)
            patch = runs_of(found, row).crop(height, (x1, y1, x2, y2))
            strip[y1 - top : y2 - top, x1:x2][patch.pixels] = values[row]
        yield strip
