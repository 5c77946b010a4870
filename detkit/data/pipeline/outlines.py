"""The link from an example's objects back to their polygons or RLE.

A mask's grid is too coarse to tell where a thin object ends, so crops go back to the label itself.
"""

from typing import NamedTuple

import numpy as np

from detkit.data.masks import Segmentations


class Outlines(NamedTuple):
    """Where each of G objects lies in its label. Like the grids, it is relative to the boxes."""

    shapes: Segmentations
    rows: np.ndarray  # [G]: in `shapes`
    frames: np.ndarray  # [G, 2, 2]: the label's x, y at each box's top left and bottom right
    is_transposed: bool = False  # the image's x runs along the label's y

    def select(self, keep: np.ndarray) -> "Outlines":
        return self._replace(rows=self.rows[keep], frames=self.frames[keep])

    def flip(self, vertically: bool) -> "Outlines":
        frames, axis = self.frames.copy(), int(vertically != self.is_transposed)
        frames[:, :, axis] = self.frames[:, ::-1, axis]
        return self._replace(frames=frames)

    def transpose(self) -> "Outlines":
        return self._replace(is_transposed=not self.is_transposed)

    def _frame(self, index: int, box: np.ndarray, part: np.ndarray) -> np.ndarray:
        """Return the frame [2, 2] of the box `part`, given the `box` of object `index`."""
        low, high = box.reshape(2, 2).astype(np.float64)
        shares = self._swap((part.reshape(2, 2) - low) / (high - low))
        start, end = self.frames[index]
        return start + shares * (end - start)

    def _swap(self, points: np.ndarray) -> np.ndarray:
        return points[:, ::-1] if self.is_transposed else points

    def _orient(self, pixels: np.ndarray, frame: np.ndarray) -> np.ndarray:
        """Turn a raster of the label's `frame` as the image has been turned."""
        (left, top), (right, bottom) = frame.tolist()
        pixels = pixels[:: -1 if bottom < top else 1, :: -1 if right < left else 1]
        return pixels.T if self.is_transposed else pixels

    def crop(
        self, index: int, box: np.ndarray, part: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the tight box and the frame of an object's mask inside `part`, if it has any."""
        window = np.sort(self._frame(index, box, part), axis=0).ravel()
        bounds = self.shapes.bounds(self.rows[index], window)
        if bounds is None or (bounds[2:] - bounds[:2]).min() < 1e-3:
            return None
        start, end = self.frames[index]
        frame = np.where(start < end, bounds.reshape(2, 2), bounds.reshape(2, 2)[::-1])
        tight = box[:2] + self._swap((frame - start) / (end - start)) * (box[2:] - box[:2])
        return tight.clip(part[:2], part[2:]).ravel(), frame

    def grid(self, index: int) -> np.ndarray:
        """Rasterise an object's mask inside its box, as a row of `Example.masks`."""
        frame = self.frames[index]
        grid = self.shapes.in_box(self.rows[index], np.sort(frame, axis=0).ravel())
        return self._orient(grid, frame)

    def contains(self, index: int, points: np.ndarray) -> np.ndarray:
        """Return whether an object covers `points` [P, 2], given from 0 to 1 across its box."""
        start, end = frame = self.frames[index]
        box = np.sort(frame, axis=0).ravel()
        return self.shapes.contains(
            self.rows[index], box, start + self._swap(points) * (end - start)
        )

    def footprint(self, index: int, box: np.ndarray, part: np.ndarray) -> np.ndarray:
        """Return which pixels of `part`, a box of whole pixels, an object touches."""
        frame, (width, height) = self._frame(index, box, part), (part[2:] - part[:2]).tolist()
        size = (width, height) if self.is_transposed else (height, width)
        pixels = self.shapes.footprint(self.rows[index], np.sort(frame, axis=0).ravel(), size)
        return self._orient(pixels, frame)
