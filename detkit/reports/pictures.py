"""Draws a split's images with their ground truth or with COCO results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.data.masks import runs_in_box
from detkit.data.split import Split
from detkit.images.decoding import DamagedImage, read_image
from detkit.images.resizing import scaled_size
from detkit.inference.drawing import Overlay, draw_overlays
from detkit.ops.masks import decode_rle, paste_mask
from detkit.reports.page import PICTURE_SIDE, embed
from detkit.structures import PIXEL_CENTRE


class Canvas:
    """One image of a split, resized for a report. It is grey if the file cannot be read."""

    def __init__(self, split: Split, index: int, white_level: float | None) -> None:
        self._split, self._index = split, index
        self._edges = split.keypoints.edge_indices if split.keypoints else []
        frame = split.frame_of(index)
        self._scale = PICTURE_SIDE / max(frame)
        self._size = scaled_size(frame, self._scale)
        try:
            image = read_image(Path(split.paths[index]), white_level, frame, self._size)
            self._image = image.resize(self._size[::-1], reducing_gap=3)
        except DamagedImage:
            self._image = Image.new("RGB", self._size[::-1], (70, 70, 76))

    def _overlay(
        self, box: np.ndarray, label: int, text: str, grid: np.ndarray | None, keypoints: Any
    ) -> Overlay:
        box, points = box * self._scale, np.array(keypoints, float).reshape(-1, 3)
        points[:, :2] = (points[:, :2] + PIXEL_CENTRE) * self._scale
        if grid is None:
            return Overlay(box.tolist(), label, text, None, points.tolist())
        patch = paste_mask(torch.tensor(grid) / 255, torch.tensor(box), *self._size)
        return Overlay(box.tolist(), label, text, patch, points.tolist())

    def with_ground_truth(self) -> str:
        """Return the image with its annotations drawn, as a data URL."""

        def overlays() -> Iterator[Overlay]:
            objects = self._split.objects_of(self._index)
            for entry, box in zip(objects, self._split.corners(objects), strict=True):
                grid = self._split.shapes.in_box(entry["row"], box) if entry["has_mask"] else None
                name = self._split.classes[entry["label"]].name + (
                    " (crowd)" if entry["crowd"] else ""
                )
                points = self._split.keypoints.points[entry["row"]] if self._split.keypoints else ()
                yield self._overlay(box, int(entry["label"]), name, grid, points)

        return embed(draw_overlays(self._image, overlays(), PICTURE_SIDE, self._edges))

    def with_results(self, results: Sequence[dict[str, Any]]) -> str:
        """Return the image with COCO `results` drawn, as a data URL."""

        def overlays() -> Iterator[Overlay]:
            for entry in sorted(results, key=lambda entry: -entry["score"]):
                x, y, width, height = entry["bbox"]
                box, grid = np.array([x, y, x + max(width, 0.01), y + max(height, 0.01)]), None
                if rle := entry.get("segmentation"):
                    grid = runs_in_box(decode_rle(rle["counts"]), rle["size"][0], box)
                label = entry["category_id"] - 1
                text = f"{self._split.classes[label].name} {entry['score']:.2f}"
                yield self._overlay(box, label, text, grid, entry.get("keypoints", ()))

        return embed(draw_overlays(self._image, overlays(), PICTURE_SIDE, self._edges))
