"""Gives results the annotation file's own ids again, so that other tools can score them."""

from typing import Any

from detkit.data.split import Split


def with_original_ids(results: list[dict[str, Any]], split: Split) -> list[dict[str, Any]]:
    """Return `results` with the annotation file's own image ids, category ids and keypoint order.

    Results for a class that the file does not list have no id there, and are dropped.
    """
    images = [split.id_of(image) for image in range(len(split))]
    if split.keypoints:
        results = [_in_file_order(entry, split.keypoints.file_order) for entry in results]
    return [
        {**entry, "image_id": images[entry["image_id"] - 1], "category_id": id}
        for entry in results
        if (id := split.classes[entry["category_id"] - 1].id) is not None
    ]


def _in_file_order(entry: dict[str, Any], order: list[int]) -> dict[str, Any]:
    """Return `entry` with its keypoints in the annotation file's order, not the model's."""
    if not (points := entry.get("keypoints")):
        return entry
    triples = (points[3 * index : 3 * index + 3] if index >= 0 else [0, 0, 0] for index in order)
    return {**entry, "keypoints": [value for triple in triples for value in triple]}
