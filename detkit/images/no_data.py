"""An image's no-data areas as boxes: those that cover them, and those that lie on them."""

import numpy as np
from PIL import Image

_CELLS = 32  # along each side, which bounds the number of boxes
_MOSTLY, _WHOLLY = 0.5, 0.9


def covering_boxes(no_data: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return boxes [R, 4] that cover the mask `no_data`, in an image of `size` (width, height).

    The boxes are as large as can be and overlap, since a candidate must lie in one to be ignored.
    """
    cells = (min(_CELLS, no_data.shape[1]), min(_CELLS, no_data.shape[0]))
    shares = Image.fromarray(no_data * np.uint8(255)).resize(cells, Image.Resampling.BOX)
    grid, boxes = np.asarray(shares) > 255 * _MOSTLY, set()
    for y, row in enumerate(grid):
        edges = np.flatnonzero(np.diff(row, prepend=False, append=False))
        for x1, x2 in edges.reshape(-1, 2).tolist():
            ends = np.array([-1, *np.flatnonzero(~grid[:, x1:x2].all(1)), len(grid)])
            boxes.add((x1, ends[ends < y][-1] + 1, x2, ends[ends > y][0]))
    corners = np.reshape(sorted(boxes), (-1, 4)) * np.tile(np.divide(size, cells), 2)
    return corners.astype(np.float32)


def lies_on(no_data: np.ndarray, size: tuple[int, int], boxes: np.ndarray) -> np.ndarray:
    """Return whether each of `boxes` [G, 4], in an image of `size`, holds almost only no-data."""
    scaled = boxes * np.tile(np.divide(no_data.shape[::-1], size), 2)
    corners = np.hstack([np.floor(scaled[:, :2]), np.ceil(scaled[:, 2:])]).clip(0).astype(int)
    parts = (no_data[y1:y2, x1:x2] for x1, y1, x2, y2 in corners.tolist())
    return np.array([part.sum() > _WHOLLY * part.size for part in parts], bool)
