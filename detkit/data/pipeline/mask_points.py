"""Samples the points at which a fine mask is trained, labelled by the true polygon or RLE."""

from collections.abc import Sequence

import numpy as np
import torch

from detkit.config.schema import MaskHeadSettings
from detkit.data.pipeline.transforms import Example
from detkit.structures import MASK_SIDE, POINT_MARGIN, MaskPoints

_EDGE_SHARE = 0.7  # of the points; the others are spread evenly
_MARGIN = round(POINT_MARGIN * MASK_SIDE)  # in cells


def sample_mask_points(
    examples: Sequence[Example], settings: MaskHeadSettings, rng: np.random.Generator
) -> MaskPoints | None:
    """Return the points of up to `samples` objects in each example, if the head takes any."""
    if not settings.is_fine:
        return None
    objects = np.full((len(examples), settings.samples), -1)
    points = np.zeros((*objects.shape, settings.points, 4), np.float32)
    for index, example in enumerate(examples):
        for slot, row in enumerate(
            rng.permutation(np.flatnonzero(example.has_mask))[: settings.samples]
        ):
            objects[index, slot] = row
            points[index, slot] = _object_points(example, row, settings.points, rng)
    return MaskPoints(torch.from_numpy(objects), torch.from_numpy(points))


def _object_points(example: Example, row: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return one object's points [count, 4]."""
    grid = np.pad(example.masks[row], _MARGIN)
    near = np.pad(grid, 1)
    neighbours = [near[:-2, 1:-1], near[2:, 1:-1], near[1:-1, :-2], near[1:-1, 2:]]
    is_edge = (np.stack(neighbours) != grid).any(0).ravel()
    density = (1 - _EDGE_SHARE) / grid.size + _EDGE_SHARE * is_edge / max(is_edge.sum(), 1)
    density /= density.sum()
    cells = density.cumsum().searchsorted((np.arange(count) + rng.random()) / count)
    cells = cells.clip(max=grid.size - 1)
    corners = np.stack([cells % len(grid), cells // len(grid)], axis=1) - _MARGIN
    xy = (corners + rng.random((count, 2))) / MASK_SIDE
    if example.outlines:
        truth = example.outlines.contains(row, xy) & ((xy >= 0) & (xy < 1)).all(1)
    else:  # copy-paste or a user's transform has changed the masks
        truth = grid.ravel()[cells] / 255
    return np.column_stack([xy, truth, 1 / (density[cells] * count * MASK_SIDE**2)])
