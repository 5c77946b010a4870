"""Writes COCO's JSON, which holds all that detkit reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from detkit.data.formats.coco import WRITER
from detkit.data.writers.records import LabelledImage, LabelledObject, Vocabulary, rounded


def coco_content(images: Iterable[LabelledImage], vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the content of a COCO file. Annotations are numbered from 1."""
    by_class = vocabulary.by_class or [vocabulary.points] * len(vocabulary.classes)
    columns = [[vocabulary.points.index(name) for name in names] for names in by_class]
    listed: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for id, name, (height, width), objects in images:
        listed.append({"id": id, "file_name": name, "height": height, "width": width})
        for own in objects:
            category = vocabulary.classes[own.label].id
            ids = {"id": len(annotations) + 1, "image_id": id, "category_id": category}
            annotations.append(ids | _fields(own, columns[own.label]))
    categories = [
        {"id": id, "name": name, **(_skeleton(list(names), vocabulary) if names else {})}
        for (id, name), names in zip(vocabulary.classes, by_class, strict=True)
    ]
    info = {"contributor": WRITER}
    return {"info": info, "categories": categories, "images": listed, "annotations": annotations}


def _fields(own: LabelledObject, columns: list[int]) -> dict[str, Any]:
    fields = {"bbox": rounded(own.bbox), "area": rounded(own.area), "iscrowd": int(own.is_crowd)}
    fields["segmentation"] = own.segmentation or []  # rounding a polygon could move its pixels
    if columns:
        points = np.zeros((len(columns), 3)) if own.keypoints is None else own.keypoints[columns]
        triples = ((x, y, int(v) if v % 1 == 0 else v) for x, y, v in rounded(points))
        fields["keypoints"] = [value for triple in triples for value in triple]
        fields["num_keypoints"] = int(np.count_nonzero(points[:, 2]))
    return fields | ({"attributes": dict(own.attributes)} if own.attributes else {})


def _skeleton(names: list[str], vocabulary: Vocabulary) -> dict[str, Any]:
    edges = [edge for edge in vocabulary.edges if set(edge) <= set(names)]
    fields: dict[str, Any] = {"keypoints": names}
    fields["skeleton"] = [[names.index(end) + 1 for end in edge] for edge in edges]
    if vocabulary.flip_pairs is not None:
        fields["flip_pairs"] = [pair for pair in vocabulary.flip_pairs if set(pair) <= set(names)]
    return fields
