"""Anchors: the reference boxes at every cell of every pyramid level."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.config.schema import AnchorSettings
from detkit.errors import InputError
from detkit.models.layers.sealed import Sealed
from detkit.ops.contract import geometry_dtype


class AnchorLocations(NamedTuple):
    """The positions of some anchors in the pyramid. All fields are int64, of the same shape."""

    level: Tensor
    row: Tensor
    column: Tensor
    slot: Tensor  # which of the cell's anchors
    height: Tensor  # of the level's map
    width: Tensor


class AnchorGenerator(Sealed):
    """Generates the anchors of each pyramid level.

    They are centred on (column, row) * stride, and ordered by level, row and column.
    """

    shapes: Tensor

    def __init__(self, settings: AnchorSettings, strides: Sequence[int]) -> None:
        super().__init__()
        ratios: list[Any] = settings.aspect_ratios
        if not isinstance(ratios[0], list):
            ratios = [ratios] * len(strides)
        for key, levels in (("sizes", settings.sizes), ("aspect_ratios", ratios)):
            if len(levels) != len(strides):
                raise InputError(
                    f"model.anchors.{key} has {len(levels)} lists, but the pyramid has "
                    f"{len(strides)} levels, of strides {list(strides)}. Give one list for each."
                )
        cells = [
            _cell_anchors(sizes, level_ratios, by_size=settings.order == "by_size")
            for sizes, level_ratios in zip(settings.sizes, ratios, strict=True)
        ]
        self.strides = tuple(strides)
        self.fitted = settings.spacing == "fitted"
        self.counts = tuple(len(cell) for cell in cells)
        # The settings decide these, so a checkpoint's weights must not.
        shapes = torch.tensor([box for cell in cells for box in cell])
        shapes = shapes.round() if settings.rounded else shapes
        self.register_buffer("shapes", shapes, persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sizes", "aspect_ratios"):  # which users of torchvision expect to set
            raise self.refusal(name)
        super().__setattr__(name, value)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return each level's anchors as XYXY boxes [H * W * count, 4]."""
        shapes = self.shapes.to(geometry_dtype(features[0])).split(self.counts)
        anchors = []
        for level, cell, stride in zip(features, shapes, self.strides, strict=True):
            rows, columns = (
                torch.arange(side, dtype=cell.dtype, device=cell.device) for side in level.shape[2:]
            )
            if self.fitted:
                rows = rows * (features[0].shape[2] * self.strides[0] // level.shape[2])
                columns = columns * (features[0].shape[3] * self.strides[0] // level.shape[3])
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            centres = torch.stack([x, y, x, y], dim=2)[:, :, None]
            anchors.append(cell.add(centres, alpha=1 if self.fitted else stride).reshape(-1, 4))
        return anchors

    def locate(self, index: Tensor, features: Sequence[Tensor]) -> AnchorLocations:
        """Return the level and cell of anchors, given their `index` among those of all levels."""
        # For each level: its number, first anchor, anchors a cell, height and width.
        rows, first = [], 0
        for number, (feature, per_cell) in enumerate(zip(features, self.counts, strict=True)):
            rows.append((number, first, per_cell, *feature.shape[2:]))
            first += feature.shape[2] * feature.shape[3] * per_cell
        # Filled in level by level, because sending a table to a GPU would make the host wait.
        fields = [torch.full_like(index, value) for value in rows[0]]
        for before, row in itertools.pairwise(rows):
            reached = index >= row[1]
            fields = [
                field if value == old else field.masked_fill(reached, value)
                for field, old, value in zip(fields, before, row, strict=True)
            ]
        level, start, count, height, width = fields
        within = index - start
        cell = within // count
        return AnchorLocations(level, cell // width, cell % width, within % count, height, width)


def _cell_anchors(
    sizes: Sequence[float], ratios: Sequence[float], by_size: bool
) -> list[list[float]]:
    if by_size:
        return [_centred_box(size, ratio) for size in sizes for ratio in ratios]
    return [_centred_box(size, ratio) for ratio in ratios for size in sizes]


def _centred_box(size: float, ratio: float) -> list[float]:
    half_width, half_height = size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2
    return [-half_width, -half_height, half_width, half_height]
