"""Draws a split's images with their ground truth or with COCO results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detkit.config.schema import PreprocessSettings
from detkit.data.rasterizing import rectangle_footprint, run_rectangles
from detkit.data.split import Split
from detkit.images.bands import as_rgb
from detkit.images.decoding import DamagedImage, open_image
from detkit.images.parts import Window
from detkit.images.resizing import scaled_size
from detkit.images.windowed import AnyImage
from detkit.inference.drawing import Overlay, close_up, draw_overlays
from detkit.ops.masks import MaskPatch, decode_rle
from detkit.reports.page import PICTURE_SIDE, embed
from detkit.structures import PIXEL_CENTRE, Size


class Viewport:
    """The `window` of a split's image, in a picture whose longer side is `side`."""

    def __init__(self, split: Split, index: int, window: Window, side: int) -> None:
        x1, y1, x2, y2 = window
        self._split, self._index = split, index
        self._view, self._origin = np.array(window), np.array([x1, y1, x1, y1])
        self._scale = side / max(x2 - x1, y2 - y1)
        self._size = scaled_size((y2 - y1, x2 - x1), self._scale)

    def _resample(self, image: AnyImage) -> Image.Image:
        """Return the picture, from the whole `image` at any resolution."""
        frame = self._split.frame_of(self._index)
        region = tuple((self._view * (image.size * 2) / (frame[::-1] * 2)).tolist())
        resample = Image.Resampling.BICUBIC
        return as_rgb(image.resize(self._size[::-1], resample, region, reducing_gap=3))

    def _shows(self, box: np.ndarray) -> bool:
        return bool((box[:2] <= self._view[2:]).all() and (box[2:] >= self._view[:2]).all())

    def _window(self, box: np.ndarray) -> tuple[np.ndarray, Size]:
        """Return the left, top and the size of the picture's pixels that hold a label's `box`."""
        box, limits = box - self._origin, np.array(self._size[::-1])
        low = np.floor(box[:2] * self._scale).clip(0, limits - 1).astype(int)
        width, height = (np.ceil(box[2:] * self._scale).clip(low + 1, limits) - low).tolist()
        return low, (int(height), int(width))

    def _labelled_mask(self, row: int) -> MaskPatch | None:
        """Return all of a label's mask, even where it leaves its box."""
        shapes, whole = self._split.shapes, np.array([0, 0, *self._size[::-1]]) / self._scale
        if (box := shapes.bounds(row, whole + self._origin)) is None:
            return None
        low, size = self._window(box)
        frame = np.concatenate([low, low + size[::-1]]) / self._scale + self._origin
        return MaskPatch(shapes.footprint(row, frame, size), *low[::-1].tolist())

    def _predicted_mask(self, rle: dict[str, Any]) -> MaskPatch | None:
        boxes = run_rectangles(decode_rle(rle["counts"]), rle["size"][0])
        if len(boxes) == 0:
            return None
        low, size = self._window(np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)]))
        pixels = rectangle_footprint((boxes - self._origin) * self._scale - np.tile(low, 2), size)
        return MaskPatch(pixels, *low[::-1].tolist())


class Canvas(Viewport):
    """One image of a split, resized for a report. It is grey if the file cannot be read.

    Of an image that is too large to show its objects, it is a close-up of the box `focus`.
    """

    def __init__(
        self,
        split: Split,
        index: int,
        preprocess: PreprocessSettings | None,
        focus: np.ndarray | None = None,
    ) -> None:
        self._edges = split.keypoints.edge_indices if split.keypoints else []
        frame, self.name = split.frame_of(index), str(split.names[index])
        if window := close_up(frame, focus, preprocess):
            self.name += ", at x {0} to {2} and y {1} to {3}".format(*window)
        super().__init__(split, index, window or (0, 0, frame[1], frame[0]), PICTURE_SIDE)
        try:
            min_size = scaled_size(frame, self._scale)
            image = open_image(Path(split.paths[index]), preprocess, frame, min_size)
            self._image = self._resample(image)
        except DamagedImage:
            self._image = Image.new("RGB", self._size[::-1], (70, 70, 76))

    def _overlay(
        self, box: np.ndarray, label: int, text: str, mask: MaskPatch | None, keypoints: Any
    ) -> Overlay:
        box, points = (box - self._origin) * self._scale, np.array(keypoints, float).reshape(-1, 3)
        points[:, :2] = (points[:, :2] + PIXEL_CENTRE - self._origin[:2]) * self._scale
        return Overlay(box.tolist(), label, text, mask, points.tolist())

    def with_ground_truth(self) -> str:
        """Return the image with its annotations drawn, as a data URL."""

        def overlays() -> Iterator[Overlay]:
            objects = self._split.objects_of(self._index)
            for entry, box in zip(objects, self._split.corners(objects), strict=True):
                if not self._shows(box):
                    continue
                mask = self._labelled_mask(entry["row"]) if entry["has_mask"] else None
                name = self._split.classes[entry["label"]].name + (
                    " (crowd)" if entry["crowd"] else ""
                )
                points = self._split.keypoints.points[entry["row"]] if self._split.keypoints else ()
                yield self._overlay(box, int(entry["label"]), name, mask, points)

        return embed(draw_overlays(self._image, overlays(), PICTURE_SIDE, self._edges))

    def with_results(self, results: Sequence[dict[str, Any]]) -> str:
        """Return the image with COCO `results` drawn, as a data URL."""

        def overlays() -> Iterator[Overlay]:
            for entry in sorted(results, key=lambda entry: -entry["score"]):
                x, y, width, height = entry["bbox"]
                box, mask = np.array([x, y, x + max(width, 0.01), y + max(height, 0.01)]), None
                if not self._shows(box):
                    continue
                if rle := entry.get("segmentation"):
                    mask = self._predicted_mask(rle)
                label = entry["category_id"] - 1
                text = f"{self._split.classes[label].name} {entry['score']:.2f}"
                yield self._overlay(box, label, text, mask, entry.get("keypoints", ()))

        return embed(draw_overlays(self._image, overlays(), PICTURE_SIDE, self._edges))
