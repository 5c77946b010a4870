"""Generates a small COCO data set of drawn shapes, for the quick start and the tests."""

import colorsys
import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from detkit.utils.files import make_folder, write_json
from detkit.utils.outputs import refuse_foreign

# The distance of each corner from the centre.
_OUTLINES = {"circle": [0.9] * 32, "triangle": [1.15] * 3, "star": [1.15, 0.55] * 5}
_CATEGORIES = [{"id": n, "name": name} for n, name in enumerate(_OUTLINES, 1)]
_OVERSAMPLING = 3


def generate_shapes(
    root: Path, train: int = 600, val: int = 24, size: tuple[int, int] = (128, 160), seed: int = 0
) -> Path:
    """Write `train.json`, `val.json` and `images/` into `root`, and return `root`."""
    rng = np.random.default_rng(seed)
    is_new = _check_labels(root)
    make_folder(root / "images")
    for split, count in (("train", train), ("val", val)):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            name = f"{split}_{number:03}.jpg"
            image, objects = _draw_scene(size, rng)
            _save(image, root / "images" / name, may_replace=not is_new)
            images.append({"id": number, "file_name": name, "height": size[0], "width": size[1]})
            for found in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": number, **found})
        content = {"images": images, "annotations": annotations, "categories": _CATEGORIES}
        write_json(root / f"{split}.json", content)
    return root


def _check_labels(root: Path) -> bool:
    """Refuse a folder that holds another data set's labels, and return whether it holds none."""
    labels = [path for split in ("train", "val") if (path := root / f"{split}.json").is_file()]
    ending = f'"categories": {json.dumps(_CATEGORIES)}}}\n'.encode()
    refuse_foreign(path for path in labels if not path.read_bytes().endswith(ending))
    return not labels


def _save(image: Image.Image, path: Path, may_replace: bool) -> None:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=95)
    # A job that was killed has left the same bytes, or their start.
    if not may_replace and path.exists() and not encoded.getvalue().startswith(path.read_bytes()):
        refuse_foreign([path])
    path.write_bytes(encoded.getvalue())


def _draw_scene(
    size: tuple[int, int], rng: np.random.Generator
) -> tuple[Image.Image, list[dict[str, Any]]]:
    extent = np.array(size[::-1])
    clouds = Image.fromarray(rng.integers(20, 90, (4, 5, 3), dtype=np.uint8))
    image = clouds.resize((extent * _OVERSAMPLING).tolist(), Image.Resampling.BICUBIC)
    objects, placed = [], [(np.zeros(2), -math.inf)]
    for _ in range(8):
        radius = rng.uniform(0.11, 0.22) * min(size)
        centre = rng.uniform(1.15 * radius, extent - 1.15 * radius)
        if any(
            np.hypot(*(centre - other)) < 1.15 * (radius + other_radius)
            for other, other_radius in placed
        ):
            continue
        placed.append((centre, radius))
        label = int(rng.integers(len(_OUTLINES)))
        distances = radius * np.array(list(_OUTLINES.values())[label])
        angles = rng.uniform(0, math.tau) + np.arange(len(distances)) * math.tau / len(distances)
        points = centre + distances[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        points = points.round(2)
        color = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.1, 0.7), rng.uniform(0.7, 1))
        fill = tuple(int(255 * channel) for channel in color)
        ImageDraw.Draw(image).polygon((points * _OVERSAMPLING - 0.5).ravel().tolist(), fill)
        ring = points.ravel().tolist()
        objects.append(
            {
                "category_id": label + 1,
                "bbox": [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()],
                "segmentation": [ring],
                "area": int(coco_mask.area(coco_mask.frPyObjects([ring], *size)[0])),
                "iscrowd": 0,
                "attributes": {"tint": "warm" if fill[0] > fill[2] else "cool"},
            }
        )
    return image.reduce(_OVERSAMPLING), objects
