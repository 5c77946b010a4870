"""Turns an image's plain boxes, masks, keypoints and attributes into a checked `Example`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.config.schema import AttributeTable, ModelSettings
from detkit.config.schema.attributes import attribute_text
from detkit.data.attributes import encode_values
from detkit.data.pipeline.transforms import Example
from detkit.errors import abridge, suggest
from detkit.images.bands import LoadedImage
from detkit.structures import MASK_SIDE


def make_example(
    image: LoadedImage, objects: Mapping[str, Any], model: ModelSettings, num_classes: int
) -> Example:
    """Return the fields of `objects` that the model learns from. Raises ValueError."""
    given = _field(objects, "boxes", (None, 4)).astype(np.float32)
    count, boxes = len(given), given.clip(0, image.size * 2).astype(np.float32)
    has_area = np.isfinite(given).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    if not has_area.all():
        raise ValueError(
            f"the box {given[~has_area][0].tolist()} covers no part of the image. Boxes are x1, "
            "y1, x2, y2 in pixels"
        )
    labels = _field(objects, "labels", (count,))
    if (is_unknown := ~np.isin(labels, np.arange(num_classes))).any():
        raise ValueError(
            f"the label {labels[is_unknown][0]} is not one of 0 to {num_classes - 1}. Labels "
            "count from 0, as the background has none"
        )
    masks = np.zeros((count, 0, 0), np.uint8)
    if model.mask_head.enabled:
        whole = _field(objects, "masks", (count, image.height, image.width), "model.mask_head")
        cropped = [_crop_mask(mask, box) for mask, box in zip(whole, boxes, strict=True)]
        masks = np.array(cropped, np.uint8).reshape(count, MASK_SIDE, MASK_SIDE)
    has_mask = np.asarray(masks.any((1, 2)))
    example = Example(image, boxes, labels.astype(np.int64), masks, has_mask, boxes[:0])
    if model.keypoint_head.enabled:
        shape = (count, len(model.keypoint_head.points), 3)
        points = _field(objects, "keypoints", shape, "model.keypoint_head")
        example = example._replace(keypoints=points.astype(np.float32))
    if model.attributes:
        if count and "attributes" not in objects:
            raise ValueError("'attributes' is missing. Give {} if the image has none labelled")
        encoded = _encode(objects.get("attributes", {}), model.attributes, count)
        example = example._replace(attributes=encoded)
    return example


def _field(
    objects: Mapping[str, Any], name: str, shape: tuple[int | None, ...], head: str = ""
) -> np.ndarray:
    if (value := objects.get(name)) is None:
        raise ValueError(
            f"'{name}' is missing" + (head and f". Give it, or set {head}.enabled=false")
        )
    array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    expected = tuple(len(np.atleast_1d(array)) if side is None else side for side in shape)
    if array.shape != expected and not array.size == expected[0] == 0:
        sides = ", ".join("N" if side is None else str(side) for side in shape)
        raise ValueError(f"'{name}' is {list(array.shape)}, and must be [{sides}]")
    return array.reshape(expected)


def _crop_mask(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return uint8 [M, M]: how much of each cell of `box` the mask [H, W] covers."""
    picture = Image.fromarray((mask > 0.5) * np.uint8(255))
    region = tuple(box.tolist())
    return np.asarray(picture.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, region))


def _encode(given: Mapping[str, Any], table: AttributeTable, count: int) -> np.ndarray:
    encoded = np.full((count, len(table)), np.nan, np.float32)
    for name, values in given.items():
        if name not in table:
            raise ValueError(f"'{name}' is not in model.attributes. {suggest(name, table)[:-1]}")
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        if len(values) != count:
            raise ValueError(f"the attribute '{name}' has {len(values)} values for {count} boxes")
        column = encode_values([str(attribute_text(value)) for value in values], table[name])
        is_labelled = np.array([value is not None and value == value for value in values], bool)
        if len(unknown := np.flatnonzero(is_labelled & np.isnan(column))):
            kind = f"one of {abridge(listed, 12)}" if (listed := table[name]) else "a number"
            raise ValueError(f"{name}={values[unknown[0]]} is not {kind}")
        encoded[:, list(table).index(name)] = np.where(is_labelled, column, np.nan)
    return encoded
