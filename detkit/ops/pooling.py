"""RoIAlign, from one feature map or from a pyramid."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detkit.ops import primitives
from detkit.ops.boxes import box_area
from detkit.ops.checks import check_corners, check_shape, refuse_rows
from detkit.ops.contract import Pooling, geometry_dtype
from detkit.ops.padded import is_exporting, is_exporting_onnx
from detkit.ops.pyramid import SharedPyramid


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Pools each box from `input` [N, C, H, W] into [K, C, *output_size], as torchvision does.

    Args:
        boxes: [K, 5] rows of image index, x1, y1, x2, y2; or one [L, 4] tensor for each image.
        spatial_scale: Feature pixels per pixel of the boxes: 0.25 for a map of stride 4.
        sampling_ratio: Samples per bin side. At 0 or below, one for each feature pixel.
        aligned: Shift by half a pixel, so that pixel centres lie at 0.5, 1.5, and so on.

    Raises:
        ValueError: A row names no image of `input`, or has a corner that is not finite.
    """
    return multilevel_roi_align(
        [input], boxes, output_size, [spatial_scale], sampling_ratio, aligned
    )


def multilevel_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`roi_align` that pools each box from the level that suits its size, by the FPN paper's rule.

    `features` and their `spatial_scales` go from the finest level to the coarsest.
    """
    if len(features) == 0 or any(level.ndim != 4 for level in features):
        raise ValueError(f"features must be [N, C, H, W], not {[list(f.shape) for f in features]}")
    if len(spatial_scales) != len(features):
        raise ValueError("give one spatial scale for each feature map")
    if not all(0 < scale < math.inf for scale in spatial_scales):
        raise ValueError(f"a spatial scale must be a positive number: {list(spatial_scales)}")
    if any(fine <= coarse for fine, coarse in itertools.pairwise(spatial_scales)):
        raise ValueError(f"levels must go from fine to coarse: {list(spatial_scales)}")
    size = tuple(output_size) if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"output_size must be one or two positive numbers, not {output_size}")
    rois = _checked_rois(boxes, features[0])
    return pool_levels(
        list(features),
        rois,
        choose_levels(rois[:, 1:], spatial_scales),
        [float(scale) for scale in spatial_scales],
        *size,
        max(sampling_ratio, 0),
        aligned,
        False,
    )


class RoIAlign(nn.Module):
    """`roi_align` as a module."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def choose_levels(boxes: Tensor, scales: Sequence[float]) -> Tensor:
    """[K]: the coarsest level on which each box [K, 4] is 14 pixels across, or else the finest.

    This is floor(4 + log2(sqrt(area) / 224)) without the logarithm, which rounds at the borders.
    """
    area = box_area(boxes)
    levels = torch.zeros_like(area, dtype=torch.int64)
    for scale in scales[1:]:
        levels = levels + (area >= (14 / scale) ** 2)
    return levels


def _checked_rois(boxes: Tensor | Sequence[Tensor], features: Tensor) -> Tensor:
    """[K, 5], in the dtype for geometry."""
    images = features.shape[0]
    if isinstance(boxes, Tensor):
        check_shape(boxes, 5, "boxes")
        rois = boxes.detach().to(geometry_dtype(features))
        index = rois[:, 0]
        refuse_rows(
            ~((index >= 0) & (index < images) & (index == index.floor())),
            rois,
            "boxes",
            "does not start with the index of an image in the batch" + _batch_note(images),
        )
        check_corners(rois, "boxes")
        return rois

    if len(boxes) > images:
        raise ValueError(
            f"boxes[{images}] has no image: {len(boxes)} lists of boxes for {images} images"
        )
    parts = [features.new_zeros((0, 5), dtype=geometry_dtype(features))]
    for image, part in enumerate(boxes):
        check_shape(part, 4, f"boxes[{image}]")
        part = part.detach().to(parts[0].dtype)
        check_corners(part, f"boxes[{image}]")
        parts.append(nn.functional.pad(part, (1, 0), value=image))
    return torch.cat(parts)


def _batch_note(images: int) -> str:
    # Printing a traced size would fix it.
    return "" if torch.compiler.is_compiling() else f" of {images}"


def pool_levels(features: Sequence[Tensor], rois: Tensor, levels: Tensor, *options: Any) -> Tensor:
    """`primitives.roi_align`, or in an export the same from standard operators.

    Of a `SharedPyramid` or a longer list, it reads as many levels as there are scales.
    """
    pooling = Pooling(*options[:-1])
    if isinstance(features, SharedPyramid):
        return features.pool(rois, levels, pooling, options[-1])
    features = list(features[: len(pooling.scales)])
    if not is_exporting():
        return primitives.roi_align(features, rois, levels, *options)
    image, sides = rois[:, 0], rois[:, 3:] - rois[:, 1:3]
    valid = (image >= 0) & (image < features[0].shape[0]) & (sides.abs() < math.inf).all(1)
    if pooling.aligned and not pooling.sampling_ratio:  # an empty box then has no samples
        valid = valid & (sides > 0).all(1)
    lowered = _pool_in_onnx if is_exporting_onnx() else _pool_by_bags
    return lowered(features, torch.where(valid[:, None], rois, 0), levels, valid, pooling)


def _pool_in_onnx(
    features: list[Tensor], rois: Tensor, levels: Tensor, valid: Tensor, pooling: Pooling
) -> Tensor:
    """One RoiAlign for each level, on that level's rows alone."""
    shape = (features[0].shape[1], pooling.height, pooling.width)
    # Rows that are not valid read the zeros at place 0.
    parts, places, taken = [features[0].new_zeros((1, *shape))], torch.zeros_like(levels), 0
    for level, (feature, scale) in enumerate(zip(features, pooling.scales, strict=True)):
        is_here = valid & (levels == level)
        own = rois.index_select(0, is_here.nonzero()[:, 0])
        attributes: dict[str, Any] = {
            "coordinate_transformation_mode": "half_pixel"
            if pooling.aligned
            else "output_half_pixel",
            "output_height": pooling.height,
            "output_width": pooling.width,
            "sampling_ratio": pooling.sampling_ratio,
            "spatial_scale": scale,
        }
        inputs = (feature, own[:, 1:].to(feature.dtype), own[:, 0].long())
        parts.append(
            torch.onnx.ops.symbolic(
                "RoiAlign", inputs, attributes, dtype=feature.dtype, shape=(own.shape[0], *shape)
            )
        )
        places = torch.where(is_here, taken + is_here.long().cumsum(0), places)
        taken += own.shape[0]
    return torch.cat(parts).index_select(0, places)


def _pool_by_bags(
    features: list[Tensor], rois: Tensor, levels: Tensor, valid: Tensor, pooling: Pooling
) -> Tensor:
    """Each bin is a weighted bag of pixels, so that no [samples, C] tensor ever exists."""
    pixels = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in features])
    scale = torch.zeros_like(rois[:, 0])
    first, height, width = (torch.zeros_like(levels) for _ in range(3))  # of each RoI's map
    passed = 0
    for level, feature in enumerate(features):
        is_here, (images, _, rows, columns) = levels == level, feature.shape
        scale = scale + is_here.to(rois.dtype) * pooling.scales[level]
        first = first + is_here * (passed + rois[:, 0].long() * (rows * columns))
        height, width = height + is_here * rows, width + is_here * columns
        passed += images * rows * columns

    box = rois[:, 1:] * scale[:, None] - (0.5 if pooling.aligned else 0)
    sides = box[:, 2:] - box[:, :2] if pooling.aligned else (box[:, 2:] - box[:, :2]).clamp(min=1)
    step = torch.stack([sides[:, 0] / pooling.width, sides[:, 1] / pooling.height], dim=1)
    grid = torch.full_like(step, pooling.sampling_ratio) if pooling.sampling_ratio else step.ceil()
    grid = grid.clamp(1, primitives.MAX_SAMPLING_RATIO).long()  # [K, 2]: samples across and down
    counts = grid[:, 0] * grid[:, 1]
    starts = counts.cumsum(0) - counts
    roi = torch.repeat_interleave(counts)  # [S]: one row for each sample of a RoI's first bin
    number = torch.arange(roi.shape[0], device=roi.device) - starts[roi]

    def taps(axis: int, sample: Tensor, bins: int, size: Tensor) -> tuple[Tensor, Tensor]:
        """The two pixels [bins, S, 2] around each sample along one axis, and their weights."""
        origin = box[roi, axis] + torch.arange(bins, device=roi.device)[:, None] * step[roi, axis]
        position = origin + (sample + 0.5) * step[roi, axis] / grid[roi, axis]
        share = ((position >= -1) & (position <= size) & valid[roi]) / grid[roi, axis]
        position = torch.minimum(position.clamp(min=0), size - 1)
        low = position.long()
        weights = torch.stack([1 - (position - low), position - low], dim=2) * share[:, :, None]
        return torch.stack([low, torch.minimum(low + 1, size - 1)], dim=2), weights

    x, across = taps(0, number % grid[roi, 0], pooling.width, width[roi])
    y, down = taps(1, number // grid[roi, 0], pooling.height, height[roi])
    lines = first[roi, None] + y * width[roi, None]
    index = lines[:, None, :, :, None] + x[None, :, :, None, :]  # [height, width, S, 2, 2]
    weights = (down[:, None, :, :, None] * across[None, :, :, None, :]).to(pixels.dtype)
    bins = torch.arange(pooling.height * pooling.width, device=roi.device)
    offsets = 4 * (bins[:, None] * roi.shape[0] + starts)
    pooled = nn.functional.embedding_bag(
        index.flatten(), pixels, offsets.flatten(), mode="sum", per_sample_weights=weights.flatten()
    )
    shape = (pooling.height, pooling.width, rois.shape[0], pixels.shape[1])
    return pooled.reshape(shape).permute(2, 3, 0, 1).contiguous()
