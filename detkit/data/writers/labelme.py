"""Writes LabelMe's JSON, a file for each image."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from detkit.data.checks.problems import declare
from detkit.data.contours import as_rings
from detkit.data.writers.records import LabelledImage, LabelledObject, Report, Vocabulary, rounded

_VERSION = "5.0.1"  # of LabelMe, which warns of a file of another major version
_BOXES = declare("labelme_boxes", "warning", "boxes differ from their mask's, which LabelMe takes")
_HIDDEN = declare("labelme_hidden", "warning", "objects have hidden keypoints; written as visible")
UNUSED_CLASSES = declare(
    "labelme_classes", "warning", "classes have no objects, and LabelMe has no list of classes"
)


def labelme_content(image: LabelledImage, vocabulary: Vocabulary, report: Report) -> dict[str, Any]:
    """Return the content of the label file that lies beside `image`."""
    shapes = []
    for number, own in enumerate(image.objects, 1):
        rings = as_rings(own.segmentation) if own.segmentation else []
        if rings and not own.has_box_of(rings):
            report(_BOXES, image.name)
        if own.keypoints is not None and (own.keypoints[:, 2] == 1).any():
            report(_HIDDEN, image.name)
        drawn = list(_shapes(own, rings, vocabulary))
        shapes += [shape | {"group_id": number if len(drawn) > 1 else None} for shape in drawn]
    return {
        "version": _VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image.name,
        "imageData": None,
        "imageHeight": image.size[0],
        "imageWidth": image.size[1],
    }


def _shapes(
    own: LabelledObject, rings: list[np.ndarray], vocabulary: Vocabulary
) -> Iterator[dict[str, Any]]:
    """Yield an object's polygons or its rectangle, and then its keypoints."""
    values = {**own.attributes, **({"iscrowd": True} if own.is_crowd else {})}
    flags = {name: value for name, value in values.items() if isinstance(value, bool)}
    others = {name: value for name, value in values.items() if name not in flags}
    extra = {"flags": flags} | ({"attributes": others} if others else {})  # LabelMe keeps any key
    label, kind = vocabulary.classes[own.label].name, "polygon" if rings else "rectangle"
    for points in [ring.tolist() for ring in rings] or [rounded(own.corners)]:
        yield {"label": label, "points": points, "shape_type": kind, **extra}
    if own.keypoints is not None:
        for name, (x, y, visibility) in zip(vocabulary.points, rounded(own.keypoints), strict=True):
            if visibility:
                yield {"label": name, "points": [[x, y]], "shape_type": "point", "flags": {}}
