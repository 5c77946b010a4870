"""RoIAlign on one feature map or on a feature pyramid."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detkit.ops import primitives
from detkit.ops.boxes import box_area
from detkit.ops.checks import check_corners, check_shape, reject_rows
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
    """Pool a fixed-size feature map from each box with RoIAlign, as torchvision does.

    Args:
        input: Feature maps [N, C, H, W] in float16, bfloat16, float32 or float64. Channels-last is
            faster, but either memory layout works.
        boxes: A tensor [K, 5] of image index, x1, y1, x2, y2; or one tensor [L, 4] for each image.
            Boxes get no gradient.
        output_size: The output's height and width, or one number for both.
        spatial_scale: Feature pixels per pixel of the boxes: 0.25 for a map of stride 4.
        sampling_ratio: Samples per bin side, at most 1024. At 0 or below it is adaptive: the bin's
            side in feature pixels, rounded up.
        aligned: Shift the boxes by half a pixel, so that pixel centres lie at 0.5, 1.5, and so on,
            as in detectron2.

    Returns:
        The pooled features [K, C, height, width], in the dtype of `input`.

    Raises:
        ValueError: A box has an invalid image index or a non-finite corner, or an argument has the
            wrong shape, dtype, device or range.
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
    """Apply RoIAlign to a feature pyramid, pooling each box from the level that suits its size.

    Levels are assigned by the FPN paper's rule, as in torchvision's `MultiScaleRoIAlign`: a box of
    224 x 224 pixels goes to the level of stride 16.

    Args:
        features: One map [N, C, H, W] for each level, finest first, with the same N, C and dtype.
        boxes: A tensor [K, 5] of image index, x1, y1, x2, y2; or one tensor [L, 4] for each image.
            Coordinates are in image pixels.
        output_size: The output's height and width, or one number for both.
        spatial_scales: One over each level's stride, in the order of `features`.
        sampling_ratio: Samples per bin side, as in `roi_align`.
        aligned: Shift the boxes by half a pixel, as in `roi_align`.

    Returns:
        The pooled features [K, C, height, width], in the boxes' order and the features' dtype.

    Raises:
        ValueError: As for `roi_align`, or the scales do not decrease or are not one per level.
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
        assign_levels(rois[:, 1:], spatial_scales),
        [float(scale) for scale in spatial_scales],
        *size,
        max(sampling_ratio, 0),
        aligned,
        False,
    )


class RoIAlign(nn.Module):
    """`roi_align` as an `nn.Module`, with the signature of `torchvision.ops.RoIAlign`.

    Args:
        output_size: The output's height and width, or one number for both.
        spatial_scale: Feature pixels per pixel of the boxes: 0.25 for a map of stride 4.
        sampling_ratio: Samples per bin side, at most 1024. At 0 or below it is adaptive.
        aligned: Shift the boxes by half a pixel, as in `roi_align`.
    """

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
        """Pool a fixed-size feature map from each RoI.

        Args:
            input: Feature maps [N, C, H, W].
            rois: A tensor [K, 5] of image index, x1, y1, x2, y2; or one tensor [L, 4] per image.

        Returns:
            The pooled features [K, C, height, width], in the dtype of `input`.

        Raises:
            ValueError: As for `roi_align`.
        """
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def assign_levels(boxes: Tensor, scales: Sequence[float]) -> Tensor:
    """Assign each of `boxes` [K, 4] to a pyramid level, and return the level indices [K].

    A box gets the coarsest level on which it is at least 14 pixels across, or else the finest. This
    is FPN's floor(4 + log2(sqrt(area) / 224)) without the logarithm, which rounds at the borders.
    """
    area = box_area(boxes)
    levels = torch.zeros_like(area, dtype=torch.int64)
    for scale in scales[1:]:
        levels = levels + (area >= (14 / scale) ** 2)
    return levels


def _checked_rois(boxes: Tensor | Sequence[Tensor], features: Tensor) -> Tensor:
    """Validate `boxes`, and return them as RoIs [K, 5] in the dtype for box arithmetic."""
    images = features.shape[0]
    if isinstance(boxes, Tensor):
        check_shape(boxes, 5, "boxes")
        rois = boxes.detach().to(geometry_dtype(features))
        index = rois[:, 0]
        reject_rows(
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
    # Formatting a symbolic size would specialise the graph on it.
    return "" if torch.compiler.is_compiling() else f" of {images}"


def pool_levels(features: Sequence[Tensor], rois: Tensor, levels: Tensor, *options: Any) -> Tensor:
    """Run `primitives.roi_align` or, during export, its equivalent in standard operators.

    `options` are the fields of `Pooling`, then `channels_last`. `features` may be a
    `SharedPyramid`, and levels beyond the number of scales are ignored.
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
    """Export RoIAlign as one ONNX RoiAlign node per level, each on that level's RoIs only."""
    shape = (features[0].shape[1], pooling.height, pooling.width)
    # Invalid RoIs read the zeros at position 0.
    parts, positions, taken = [features[0].new_zeros((1, *shape))], torch.zeros_like(levels), 0
    for level, (feature, scale) in enumerate(zip(features, pooling.scales, strict=True)):
        is_here = valid & (levels == level)
        level_rois = rois.index_select(0, is_here.nonzero()[:, 0])
        attributes: dict[str, Any] = {
            "coordinate_transformation_mode": "half_pixel"
            if pooling.aligned
            else "output_half_pixel",
            "output_height": pooling.height,
            "output_width": pooling.width,
            "sampling_ratio": pooling.sampling_ratio,
            "spatial_scale": scale,
        }
        inputs = (feature, level_rois[:, 1:].to(feature.dtype), level_rois[:, 0].long())
        parts.append(
            torch.onnx.ops.symbolic(
                "RoiAlign",
                inputs,
                attributes,
                dtype=feature.dtype,
                shape=(level_rois.shape[0], *shape),
            )
        )
        positions = torch.where(is_here, taken + is_here.long().cumsum(0), positions)
        taken += level_rois.shape[0]
    return torch.cat(parts).index_select(0, positions)


def _pool_by_bags(
    features: list[Tensor], rois: Tensor, levels: Tensor, valid: Tensor, pooling: Pooling
) -> Tensor:
    """Export RoIAlign as an `embedding_bag` over pixels, which needs no [samples, C] tensor."""
    pixels = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in features])
    scale = torch.zeros_like(rois[:, 0])
    first, height, width = (torch.zeros_like(levels) for _ in range(3))  # of each RoI's map
    offset = 0
    for level, feature in enumerate(features):
        is_here, (images, _, rows, columns) = levels == level, feature.shape
        scale = scale + is_here.to(rois.dtype) * pooling.scales[level]
        first = first + is_here * (offset + rois[:, 0].long() * (rows * columns))
        height, width = height + is_here * rows, width + is_here * columns
        offset += images * rows * columns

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
        """Return the two pixels [bins, S, 2] around each sample on one axis, and their weights."""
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
