"""The plain records that every writer takes, and how a `Split` becomes them."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from detkit.config.schema.attributes import FLAG_VALUES
from detkit.data.attributes import Column
from detkit.data.formats.json_file import as_number
from detkit.data.masks import area_of
from detkit.data.split import Split
from detkit.structures import Category, Size

Report = Callable[[str, str], None]  # takes a problem kind, and the image's or the class's name


class LabelledObject(NamedTuple):
    """One object, in pixels."""

    label: int  # an index into `Vocabulary.classes`
    bbox: Sequence[float]  # x, y, width and height
    area: float
    segmentation: Any = None  # COCO's polygon or compressed RLE
    keypoints: np.ndarray | None = None  # [K, 3]: x, y and v of each of `Vocabulary.points`
    is_crowd: bool = False
    attributes: Mapping[str, Any] = {}

    @property
    def corners(self) -> np.ndarray:
        """The box as its top left and bottom right points, [2, 2]."""
        return np.reshape(self.bbox, (2, 2)).cumsum(0)

    def has_box_of(self, rings: Sequence[np.ndarray]) -> bool:
        """Return whether `rings` span the box, to within a pixel."""
        points = np.concatenate(rings)
        return bool(np.abs(self.corners - [points.min(0), points.max(0)]).max() <= 1)


class LabelledImage(NamedTuple):
    """One image with its objects."""

    id: int | str
    name: str
    size: Size
    objects: Sequence[LabelledObject]


class Vocabulary(NamedTuple):
    """The classes and the keypoints that all images of a set share."""

    classes: Sequence[Category]
    points: Sequence[str] = ()
    by_class: Sequence[Sequence[str]] | None = None  # each class's points; by default all
    edges: Sequence[Sequence[str]] = ()
    flip_pairs: Sequence[Sequence[str]] | None = None

    @classmethod
    def of(cls, train: Split, others: Sequence[Split] = ()) -> "Vocabulary":
        """Return that of `train`, to whose classes and keypoints `others` have been remapped."""
        if not ((found := train.keypoints) and found.names):
            return cls(train.classes)
        has = np.array([np.isin(found.names, found.by_class[c.name]) for c in train.classes])
        for split in others:
            if split.keypoints:
                labelled = split.keypoints.points[split.objects["row"], :, 2] > 0
                np.logical_or.at(has, split.objects["label"], labelled)
        by_class = [[found.names[point] for point in np.flatnonzero(row)] for row in has]
        return cls(train.classes, found.names, by_class, found.edges, found.flip_pairs)


def attributes_by_row(split: Split) -> dict[int, dict[str, Any]]:
    """Return the attributes of each annotation that has any, as plain values."""
    attributes: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for key, column in split.attributes.items():
        values = _typed_values(column)
        for row, code in zip(column.rows.tolist(), column.codes.tolist(), strict=True):
            attributes[row][key] = values[code]
    return dict(attributes)


def labelled_images(split: Split, names: Sequence[str]) -> Iterator[LabelledImage]:
    """Yield the images of `split`, under the file names `names`."""
    attributes = attributes_by_row(split)
    for image, name in enumerate(names):
        size, objects = split.size_of(image), []
        for own in split.objects_of(image):
            row = int(own["row"])
            mask = split.shapes.segmentation(row, *size) if own["has_mask"] else None
            bbox, points = own["bbox"].tolist(), split.keypoints and split.keypoints.points[row]
            objects.append(
                LabelledObject(
                    int(own["label"]),
                    bbox,
                    area_of(bbox, mask, size) if np.isnan(own["area"]) else float(own["area"]),
                    mask,
                    points if points is not None and points.any() else None,
                    bool(own["crowd"]),
                    attributes.get(row, {}),
                )
            )
        yield LabelledImage(split.id_of(image), name, size, objects)


def _typed_values(column: Column) -> list[Any]:
    """Return an attribute's values as the flags and numbers that they were."""

    def typed(text: str) -> Any:
        if column.has_numbers and np.isfinite(number := as_number(text)):
            return int(text) if text.removeprefix("-").isdecimal() else number
        return text == "true" if text in FLAG_VALUES else text

    return [typed(text) for text in column.values]


def rounded(values: Any) -> Any:
    """Return coordinates as nested lists, without the noise that arithmetic leaves in them."""
    return (np.round(values, 6) + 0.0).tolist()  # the sum makes 0 of -0
