"""RoIAlign, from one feature map or from a pyramid."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detkit.ops import primitives
from detkit.ops.boxes import box_area
from detkit.ops.checks import check_corners, check_shape, refuse_rows
from detkit.ops.contract import geometry_dtype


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
    if not all(0 < scale < math.inf for scale in spatial_scales):
        raise ValueError(f"a spatial scale must be a positive number: {list(spatial_scales)}")
    if any(fine <= coarse for fine, coarse in itertools.pairwise(spatial_scales)):
        raise ValueError(f"levels must go from fine to coarse: {list(spatial_scales)}")
    size = tuple(output_size) if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"output_size must be one or two positive numbers, not {output_size}")
    rois = _checked_rois(boxes, features[0])
    return primitives.roi_align(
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
