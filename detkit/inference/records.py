"""A prediction as a table with a row for each object: `predictions.csv`, and `records`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from detkit.config.schema import Settings
from detkit.images.calibration import Calibration
from detkit.images.parts import Window
from detkit.images.rasters import Raster
from detkit.inference.measuring import MEASURES, measure_box, measure_means, measure_shapes
from detkit.inference.shapes import has_mask, runs_of
from detkit.structures import EXTRA_PREFIX, Category

if TYPE_CHECKING:
    from detkit.inference.results import Prediction

MAX_COLUMNS_PER_OUTPUT = 32

_FIRST = ("image", "class", "category_id", "score", "x1", "y1", "x2", "y2", "area")
_YIELDING_PREFIX = "detkit_"  # for a later column whose title an extra head has taken


def make_table(
    found: "Prediction",
    image: str | None,
    classes: Sequence[Category],
    settings: Settings,
    calibration: Calibration,
    values: Callable[[Window], Raster] | None,
) -> tuple[list[str], list[list[Any]]]:
    """Return the column titles and the rows. The means of the image's `values` come last."""
    masks = [runs_of(found, row) for row in range(len(found))]
    masked = [row for row in range(len(found)) if has_mask(found, row)]
    measured = measure_shapes([masks[row] for row in masked], found.size, calibration)
    shapes = dict(zip(masked, measured, strict=True))
    means = measure_means(masks, found.size, values) if values else [[] for _ in masks]
    bands, extras, rows = max(map(len, means), default=0), _extra_columns(found), []
    for row, (box, label) in enumerate(
        zip(found.boxes.tolist(), found.labels.tolist(), strict=True)
    ):
        area = masks[row].area if row in shapes else round((box[2] - box[0]) * (box[3] - box[1]), 2)
        cells = [image, found.names[row], classes[label].id, round(float(found.scores[row]), 4)]
        cells += [*(round(value, 2) for value in box), area]
        for output in extras:
            cells += np.array(found.attributes[row][output], object).ravel().tolist()
        cells += [row + 1, found.frame, found.seconds]
        cells += [None if found.tracks is None else int(found.tracks[row])]
        cells += shapes[row] if row in shapes else measure_box(box, calibration)
        for x, y, score in [] if found.keypoints is None else found.keypoints[row].tolist():
            cells += [round(x, 2), round(y, 2), round(score, 4)] if score else [None] * 3
        rows.append([*cells, *(means[row] or [None] * bands)])

    count = 0 if found.keypoints is None else found.keypoints.shape[1]
    names = settings.model.keypoint_head.points
    names = names if len(names) == count else [str(number + 1) for number in range(count)]
    later = ["object", "frame", "seconds", "track", *MEASURES]
    later += [f"point_{name}_{part}" for name in names for part in ("x", "y", "score")]
    later += [f"mean_{band + 1}" for band in range(bands)]
    columns = [*_FIRST, *(title for titles in extras.values() for title in titles)]
    return columns + [_YIELDING_PREFIX * (title in columns) + title for title in later], rows


def column(columns: Sequence[str], title: str) -> int:
    """Return the position of one of detkit's own later columns."""
    return columns.index(own if (own := _YIELDING_PREFIX + title) in columns else title)


def _extra_columns(found: "Prediction") -> dict[str, list[str]]:
    """Return the column titles for each output of the extra heads."""
    columns: dict[str, list[str]] = {}
    taken = set(_FIRST)
    for output, value in found.extras.items():
        if (count := math.prod(value.shape[1:])) <= MAX_COLUMNS_PER_OUTPUT:
            titles = [f"{output}_{n}" for n in range(count)] if value.ndim > 1 else [output]
            while taken.intersection(titles):
                titles = [EXTRA_PREFIX + title for title in titles]
            columns[output] = titles
            taken.update(titles)
    return columns
