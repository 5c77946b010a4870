"""`Prediction`, the detections of one image, and its conversion to COCO results."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from detkit.config.schema import AttributeTable, Settings
from detkit.config.schema.attributes import FLAG_VALUES
from detkit.errors import InputError
from detkit.images.arrays import ImageLike, as_image, as_values
from detkit.images.calibration import read_calibration
from detkit.images.origin import Origin
from detkit.inference import shapes
from detkit.inference.drawing import draw_prediction
from detkit.inference.lazy_masks import Masks, Rows, pick_rows
from detkit.inference.records import make_table
from detkit.structures import PIXEL_CENTRE, Category, Instances, Size
from detkit.utils.console import default_logging
from detkit.utils.notices import Notices

_NOTEBOOK_SIDE = 800


class Provenance(NamedTuple):
    """The model and the image that a `Prediction` comes from."""

    settings: Settings
    classes: Sequence[Category]
    notices: Notices
    origin: Origin | None = None
    name: str | None = None  # the image's, in tables


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The N detections of one image: best first, on the CPU, and in the original image's pixels.

    Attributes:
        boxes: [N, 4], as x1, y1, x2, y2.
        scores: [N].
        labels: int64 [N], indices into the class table, from 0.
        names: The class name of each detection.
        masks: A sequence of N boolean [H, W], each pasted when read. None without a mask head.
        size: The image's height and width.
        keypoints: [N, K, 3], as x, y and score. None without a keypoint head.
        extras: The outputs [N, ...] of `model.extra_heads`, by name.
        attributes: `extras` as plain Python values, in one dict for each detection. An integer
            output that is named after an attribute gives that attribute's value, such as "red".
        has_mask: bool [N], false for a class that was trained on boxes alone; its mask is its box.
            None without a mask head.
        tracks: int64 [N], the ids from `Predictor.stream` under `predict.track`; else None.
        frame: The image's position in its video, stack or stream, from 0; else None.
        seconds: The frame's time in its video; else None.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    names: list[str]
    masks: Masks | None
    size: Size
    keypoints: Tensor | None = None
    extras: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    attributes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    has_mask: Tensor | None = None
    tracks: Tensor | None = None
    frame: int | None = None
    seconds: float | None = None
    _provenance: Provenance | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | Rows) -> "Prediction":
        """Select detections.

        Args:
            rows: An index, a slice, indices or a boolean mask.

        Returns:
            Those detections.
        """
        picked = pick_rows(len(self), rows).reshape(-1)
        kept: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Masks):
                kept[name] = value[picked]
            elif isinstance(value, list) and value:
                kept[name] = [value[row] for row in picked.tolist()]
        extras = {name: value[picked] for name, value in self.extras.items()}
        return dataclasses.replace(self, **kept, extras=extras)

    def above(self, score: float) -> "Prediction":
        """Filter by score.

        Args:
            score: The threshold.

        Returns:
            The detections that score above it.
        """
        return self[self.scores > score]

    @default_logging()
    def plot(self, image: ImageLike | None = None, long_side: int | None = None) -> Image.Image:
        """Draw the detections.

        Args:
            image: The image to draw on; by default the one that was predicted.
            long_side: The picture's size; by default the image's, but from 640 to 2,560 pixels.

        Returns:
            A new RGB picture.

        Raises:
            InputError: The image is no longer at hand, or has another size.
        """
        settings = self._context.settings
        picture = as_image(self._image(image), settings.preprocess)
        return draw_prediction(picture, self, long_side, settings.model.keypoint_head.edge_indices)

    @default_logging()
    def records(self, image: ImageLike | None = None) -> list[dict[str, Any]]:
        """Measure the detections.

        Args:
            image: The image whose bands are averaged; by default the one that was predicted.

        Returns:
            For each detection a dict of plain values, with the columns of `predictions.csv`.
        """
        settings, classes, notices, origin, name = self._context
        try:
            values = as_values(self._image(image), settings.preprocess) if len(self) else None
        except InputError as error:
            if image is not None:
                raise
            notices.add("Predictions whose records lack the bands' means", fix=str(error))
            values = None
        calibration = read_calibration(origin.path if origin else None, settings.predict, notices)
        columns, rows = make_table(self, name, classes, settings, calibration, values)
        notices.report(growth=10)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def label_image(self) -> np.ndarray:
        """Paint the masks into one image. Where they overlap, the higher score wins.

        Returns:
            uint16 [H, W], or uint32 if a value needs it: 0 for the background, and else the
            detection's track, or its row plus 1. One without a mask fills its box.
        """
        return next(shapes.label_strips(self, self.size[0]))

    def polygons(self, tolerance: float = 0) -> list[list[list[np.ndarray]]]:
        """Trace the masks' outlines. A detection without a mask gives its box.

        Args:
            tolerance: How many pixels an outline may stray, for the sake of fewer points.

        Returns:
            For each detection its parts, and for each part its rings [P, 2] of x and y: the outer
            one, and then the holes.
        """
        return [shapes.polygon(self, row, tolerance) for row in range(len(self))]

    @property
    def _context(self) -> Provenance:
        if self._provenance:
            return self._provenance
        names = dict(zip(self.labels.tolist(), self.names, strict=True))
        classes = [Category(None, names.get(n, "")) for n in range(max(names, default=-1) + 1)]
        return Provenance(Settings(), classes, Notices())

    def _image(self, given: ImageLike | None) -> ImageLike:
        """Return `given` if it fits, or else the image that was predicted."""
        settings, origin = self._context.settings, self._context.origin
        if given is not None:
            if (size := as_image(given, settings.preprocess).size[::-1]) != tuple(self.size):
                raise InputError(f"The image's size is {size}, but the prediction's {self.size}.")
            return given
        try:
            return (origin or Origin(None)).get()
        except InputError as error:
            raise InputError(f"{error} Pass the image as an argument.") from None

    def _repr_png_(self) -> bytes | None:
        try:
            picture = self.plot(long_side=_NOTEBOOK_SIDE)
        except InputError:
            return None  # a notebook then shows the text
        picture.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


def make_prediction(
    objects: Instances,
    classes: Sequence[Category],
    size: Size,
    table: AttributeTable | None = None,
) -> Prediction:
    """Return a runner's detections as a `Prediction` for an image of `size`.

    `classes` names the labels, and `table` the values of the attributes.
    """
    frames = objects.boxes if objects.mask_frames is None else objects.mask_frames
    masks = None if objects.masks is None else Masks(objects.masks, frames, size, objects.fragments)
    names = [classes[label].name for label in objects.labels.tolist()]
    columns = {k: _plain_values(v, (table or {}).get(k)) for k, v in objects.extras.items()}
    attributes = [{k: column[row] for k, column in columns.items()} for row in range(len(names))]
    fields = (objects.boxes, objects.scores, objects.labels, names, masks, size, objects.keypoints)
    return Prediction(*fields, dict(objects.extras), attributes)


def _plain_values(output: Tensor, value_names: list[str] | None) -> list[Any]:
    """Return an extra output [N, ...] as JSON values, with indices replaced by `value_names`."""
    if output.is_floating_point():
        values = output.numpy()
        shortest = values.astype(str).astype(float)  # 0.1, and not 0.10000000149
        return np.where(np.isfinite(values), shortest.astype(object), np.array(None)).tolist()
    if output.ndim > 1 or not value_names:
        return output.tolist()
    named = dict(enumerate([False, True] if value_names == FLAG_VALUES else value_names))
    return [named.get(index, index) for index in output.tolist()]


def to_results(
    found: Prediction, image_id: Any, category_ids: Sequence[Any]
) -> list[dict[str, Any]]:
    """Return `found` as COCO results, with RLE masks."""
    results = []
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for index, ((x1, y1, x2, y2), score, label) in enumerate(rows):
        bbox = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
        entry = {
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": bbox,
            "score": score,
        }
        if found.masks is not None:
            entry["segmentation"] = found.masks.runs(index).to_rle(*found.size)
        if found.keypoints is not None:
            entry["keypoints"] = _to_coco_keypoints(found.keypoints[index].tolist())
        if found.extras:
            entry["attributes"] = found.attributes[index]
        results.append(entry)
    return results


def _to_coco_keypoints(points: list[list[float]]) -> list[float]:
    """Return keypoints as COCO's flat list, with the score in place of the visibility.

    Zeros therefore mean "no such point", as they do in annotations.
    """
    rows = (
        (round(x - PIXEL_CENTRE, 3), round(y - PIXEL_CENTRE, 3), float(f"{score:.4g}"))
        if score
        else (0, 0, 0)
        for x, y, score in points
    )
    return [value for row in rows for value in row]
