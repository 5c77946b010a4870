"""Writes Ultralytics' YOLO format: a text file for each image, and a `data.yaml`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import yaml

from detkit.config.schema import KeypointHeadSettings
from detkit.config.schema.keypoints import numbered_points
from detkit.data.checks.problems import declare
from detkit.data.contours import as_one_ring
from detkit.data.rasterizing import clip_ring
from detkit.data.writers.records import LabelledImage, LabelledObject, Report, Vocabulary

_CROWDS = declare("yolo_crowds", "warning", "objects are crowds, which YOLO lacks; left out")
_ATTRIBUTES = declare("yolo_attributes", "warning", "objects lose their attributes in YOLO")
_MASKS = declare("yolo_masks", "warning", "objects lose their mask, as a YOLO pose has none")
_KEYPOINTS = declare(
    "yolo_keypoints",
    "warning",
    "objects lose their keypoints, as a YOLO polygon has none. For poses in place of masks, set "
    "model.keypoint_head.enabled=true",
)
_BOXES = declare("yolo_boxes", "warning", "boxes differ from their mask's, which YOLO takes")
_CLIPPED = declare("yolo_clipped", "repair", "objects reach past the edge; clipped, as YOLO needs")


def yolo_labels(image: LabelledImage, points: int, report: Report) -> str:
    """Return an image's label file: poses of so many `points`, or with 0 polygons and boxes."""
    lines = []
    for own in image.objects:
        if own.is_crowd:
            report(_CROWDS, image.name)
            continue
        losses = {
            _ATTRIBUTES: own.attributes,
            _MASKS: points and own.segmentation,
            _KEYPOINTS: not points and own.keypoints is not None,
        }
        for kind in filter(losses.get, losses):
            report(kind, image.name)
        numbers = _numbers(own, image, points, report)
        # Seven decimals keep a hundredth of a pixel in 100,000.
        lines.append(" ".join([str(own.label), *(_text(value) for value in numbers)]) + "\n")
    return "".join(lines)


def _text(value: float) -> str:
    return f"{abs(value):.7f}".rstrip("0").rstrip(".")


def _numbers(own: LabelledObject, image: LabelledImage, points: int, report: Report) -> list[float]:
    size = np.array(image.size[::-1])
    ring = as_one_ring(own.segmentation, *image.size) if own.segmentation and not points else None
    keypoints = np.zeros((points, 3)) if own.keypoints is None else own.keypoints[:points]
    drawn = np.vstack([own.corners if ring is None else ring, keypoints[:, :2]])
    if ((drawn < -0.01) | (drawn > size + 0.01)).any():
        report(_CLIPPED, image.name)
    if ring is not None:
        if not own.has_box_of([ring]):
            report(_BOXES, image.name)
        if len(inside := clip_ring(ring, np.array([0, 0, *size]))) > 2:
            return (inside / size).ravel().tolist()
    low, high = (own.corners / size).clip(0, 1)
    pose = np.column_stack([(keypoints[:, :2] / size).clip(0, 1), keypoints[:, 2]])
    return [*(low + high) / 2, *(high - low), *pose.ravel()]


def yolo_description(roles: Iterable[str], vocabulary: Vocabulary, is_pose: bool) -> str:
    """Return the `data.yaml` of a set whose images lie in `images/ROLE`."""
    content: dict[str, Any] = {role: f"images/{role}" for role in roles}
    content["names"] = {index: own.name for index, own in enumerate(vocabulary.classes)}
    if is_pose:
        names, pairs = list(vocabulary.points), vocabulary.flip_pairs
        flips = KeypointHeadSettings(names=names, flip_pairs=pairs).flip_indices  # type: ignore[arg-type]
        content["kpt_shape"] = [len(names), 3]
        if pairs is not None or flips != sorted(flips):
            content["flip_idx"] = flips
        if names != numbered_points(len(names)):
            content["kpt_names"] = {index: list(names) for index in content["names"]}
    return yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
