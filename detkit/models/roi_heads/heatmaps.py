"""Decodes keypoint heatmaps: the argmax of each map after bicubic upsampling to its box.

Upsampling each map to its box takes a loop, data-dependent sizes, and a million values for a large
box. Here a fixed number of the box's pixels is searched instead, from coarse to fine.
"""

import torch
from torch import Tensor

from detkit.ops.padded import stable_topk

_PEAKS = 24  # candidates from the coarse search, which are all refined
_RADIUS = 3  # samples to each side of a peak; each round shrinks their spacing by as much
_ROUNDS = 3  # enough to reach single pixels in a box of 27 times the map's side
_CPU_ROWS = 4  # RoIs at a time, so that their samples stay in the cache
_CUBIC = -0.75  # the bicubic coefficient of PyTorch and OpenCV


def heatmaps_to_keypoints(logits: Tensor, boxes: Tensor) -> Tensor:
    """Return x, y and probability, [R, K, 3], from `logits` [R, K, M, M] over `boxes` [R, 4]."""
    if not logits.is_cpu or torch.compiler.is_compiling():
        return _search(logits, boxes)
    return torch.cat(list(map(_search, logits.split(_CPU_ROWS), boxes.split(_CPU_ROWS))))


def _search(logits: Tensor, boxes: Tensor) -> Tensor:
    """Find each heatmap's peaks on a coarse grid, refine them, and return the highest."""
    points, side = logits.shape[1], logits.shape[2]
    extent = (boxes[:, 2:] - boxes[:, :2]).nan_to_num(1).clamp(min=1)
    pixels = extent.ceil()[:, None, None, :, None]  # [R, 1, 1, 2, 1]: width and height
    spacing = (pixels / side).clamp(min=2)
    steps = torch.arange(2 * side, device=boxes.device, dtype=boxes.dtype)

    # Two samples per cell along each axis: a single one can miss the top of a peak by a tenth.
    grid = ((steps + 0.5) * spacing / 2).floor()  # [R, 1, 1, 2, 2M]
    values = _sample(logits, grid.clamp(max=pixels - 1), pixels)[:, :, 0]
    values = torch.maximum(values[:, :, ::2], values[:, :, 1::2])
    values = torch.maximum(values[..., ::2], values[..., 1::2])
    beyond = (grid >= pixels)[:, :, 0, :, ::2]  # a small box has fewer pixels than that
    is_peak = values >= _neighbour_max(_neighbour_max(values, 2), 3)
    is_peak = is_peak & ~(beyond[:, :, 0, None, :] | beyond[:, :, 1, :, None])
    peak_values = torch.where(is_peak, values, -torch.inf).reshape(-1, side * side)
    cells = stable_topk(peak_values, min(_PEAKS, side * side))
    cells = cells.reshape(-1, points, cells.shape[1])
    cells = torch.stack([cells % side, cells // side], dim=3)[..., None]
    centres = ((cells + 0.5) * spacing).floor()  # [R, K, T, 2, 1]

    offsets = torch.arange(-_RADIUS, _RADIUS + 1, device=boxes.device, dtype=boxes.dtype)
    for _ in range(_ROUNDS):
        spacing = (spacing / _RADIUS).ceil()
        grid = (centres + offsets * spacing).clamp(min=0).clamp(max=pixels - 1)
        peak_logits, best = _sample(logits, grid, pixels).flatten(3).max(3)
        best = torch.stack([best % len(offsets), best // len(offsets)], dim=3)
        centres = grid.gather(4, best[..., None])

    logit, peak = peak_logits.max(2, keepdim=True)
    pixel = centres[..., 0].gather(2, peak[..., None].expand(-1, -1, 1, 2))[:, :, 0]
    position = boxes[:, None, :2] + (pixel + 0.5) * (extent / extent.ceil())[:, None]
    probability = (logit - logits.flatten(2).logsumexp(2, keepdim=True)).exp().clamp(max=1)
    return torch.cat([position, probability], dim=2)


def _neighbour_max(values: Tensor, axis: int) -> Tensor:
    """Return the maximum of each value and its two neighbours along `axis`.

    This is several times as fast as `max_pool2d` on a CPU.
    """
    side = values.shape[axis]
    padded = torch.cat([values.narrow(axis, 0, 1), values, values.narrow(axis, side - 1, 1)], axis)
    return values.maximum(padded.narrow(axis, 0, side)).maximum(padded.narrow(axis, 2, side))


def _sample(maps: Tensor, grid: Tensor, pixels: Tensor) -> Tensor:
    """Sample the upsampled `maps` at the x and y in `grid` [R, K, T, 2, N]: [R, K, T, N, N]."""
    side = maps.shape[2]
    source = ((grid + 0.5) * (side / pixels) - 0.5)[..., None]
    taps = source.floor() + torch.arange(-1, 3, device=grid.device)
    gap = (taps - source).abs()
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
    weights = grid.new_zeros((*grid.shape, side)).scatter_add(
        5, taps.clamp(0, side - 1).long(), torch.where(gap <= 1, near, far)
    )
    x_weights, y_weights = weights.unbind(3)
    rows = (y_weights.flatten(2, 3) @ maps).unflatten(2, y_weights.shape[2:4])
    return rows @ x_weights.mT
