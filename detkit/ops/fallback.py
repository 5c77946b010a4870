"""The torchvision backend, used where the native kernels cannot run.

torchvision's kernels get only the rows that are safe for them; the reference handles the rest.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor

from detkit.ops import reference
from detkit.ops.contract import Pooling, accumulate_with
from detkit.utils import torch_private

match, in_crowd = reference.match, reference.in_crowd

# torchvision visits every sample of a box, on the map or not. Boxes that extend beyond this
# many times the map's size go to the reference instead.
_MAX_EXTENT = 4
_MAX_ELEMENTS = 2**31 - 1  # its offsets have 32 bits
_MAX_GPU_BOXES = 40_000  # its NMS holds a bit for each pair of boxes: 200 MB


def check_available() -> None:
    """Raise OSError if torchvision's compiled operators did not load."""
    if not torchvision.extension._has_ops():
        raise OSError("torchvision's operators do not load with this PyTorch")


def _safe_rows(
    shapes: Sequence[Sequence[int]], rois: Tensor, levels: Tensor, pooling: Pooling
) -> Iterator[tuple[int, Tensor]]:
    """Yield each level that has RoIs which are safe for torchvision, with their row indices."""
    for level, (images, channels, height, width) in enumerate(shapes):
        positions = max(images * height * width, len(rois) * pooling.height * pooling.width)
        if height * width == 0 or positions * channels > _MAX_ELEMENTS:
            continue
        near = (rois[:, 1:].abs() * pooling.scales[level] <= _MAX_EXTENT * max(height, width)).all(
            1
        )
        # torchvision's adaptive grid reserves a negative size for an inverted box.
        ordered = (rois[:, 3:] >= rois[:, 1:3]).all(1)
        safe = near & ordered & (levels == level) & (rois[:, 0] >= 0) & (rois[:, 0] < images)
        if safe.any():
            yield level, safe.nonzero()[:, 0]


def roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor, pooling: Pooling, channels_last: bool
) -> Tensor:
    safe = list(_safe_rows([level.shape for level in features], rois, levels, pooling))
    pooled = reference.roi_align(features, rois, _without(levels, safe), pooling, channels_last)
    for level, rows in safe:
        pooled[rows] = torch.ops.torchvision.roi_align(
            features[level].to(rois.dtype), rois[rows], pooling.scales[level], *pooling[1:]
        )
    return pooled


def roi_align_backward(
    grad: Tensor,
    shapes: Sequence[Sequence[int]],
    rois: Tensor,
    levels: Tensor,
    pooling: Pooling,
    channels_last: bool,
) -> list[Tensor]:
    # On a GPU torchvision sums with atomics, in no fixed order.
    needs_determinism = torch.are_deterministic_algorithms_enabled() and not grad.is_cpu
    safe = [] if needs_determinism else list(_safe_rows(shapes, rois, levels, pooling))
    maps = reference.roi_align_backward(
        grad, shapes, rois, _without(levels, safe), pooling, channels_last
    )
    for level, rows in safe:
        maps[level] += torch_private.torchvision_roi_align_backward(
            grad[rows].to(rois.dtype),
            rois[rows],
            pooling.scales[level],
            pooling.height,
            pooling.width,
            *shapes[level],
            pooling.sampling_ratio,
            pooling.aligned,
        )
    return maps


roi_align_accumulate = partial(accumulate_with, roi_align_backward)


def _without(levels: Tensor, handled: list[tuple[int, Tensor]]) -> Tensor:
    for _, rows in handled:
        levels = levels.index_fill(0, rows, -1)
    return levels


def nms(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    # On the CPU torchvision compares an fp32 IoU with an fp64 threshold, so round that first.
    threshold = torch.tensor(threshold, dtype=boxes.dtype).item()
    kept = groups.new_full((len(boxes), limit), -1)
    for image, image_groups in enumerate(groups):
        survives = torch.zeros_like(image_groups, dtype=torch.bool)
        # One call per group: offsetting the boxes by group would round the coordinates.
        for group in image_groups[image_groups >= 0].unique():
            rows = (image_groups == group).nonzero()[:, 0]
            members = boxes[image, rows].to("cpu" if len(rows) > _MAX_GPU_BOXES else boxes.device)
            rank = -torch.arange(len(rows)).to(members)
            survives[rows[torch.ops.torchvision.nms(members, rank, threshold)]] = True
        rows = survives.nonzero()[:limit, 0]
        kept[image, : len(rows)] = rows
    return kept
