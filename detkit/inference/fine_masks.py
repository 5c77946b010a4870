"""Draws fine masks from their coefficients and bases, each over the pixels of its own box."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.ops.masks import linear_weights, reframe_masks
from detkit.structures import Instances, MaskFragments

_PREVIEW_SAMPLES = 4  # along a side of a preview's cell


def draw_fine_masks(
    objects: Instances,
    coefficients: Tensor,
    bases: Tensor,
    factors: Tensor,
    box_only_labels: Sequence[int],
) -> Instances:
    """Return `objects` with their fine masks as `fragments`, and previews of those as `masks`.

    Args:
        coefficients: [N, 1 + K, M, M], as in `FineMasks`.
        bases: [K, H, W].
        factors: [2], the image's pixels for each one of the bases, along x and y.
    """
    assert objects.masks is not None
    factors, previews, fragments = factors.repeat(2), objects.masks.clone(), {}
    side = _PREVIEW_SAMPLES * previews.shape[-1]
    for row, label in enumerate(objects.labels.tolist()):
        box = objects.boxes[row : row + 1]
        if label not in box_only_labels and box.isfinite().all():
            mask, window = _draw(coefficients[row], bases, (box[0] / factors).tolist())
            frame = (torch.tensor(window) * factors)[None]
            fragments[row] = MaskFragments([mask.half().cpu()], frame)
            # The maximum keeps a thin object visible, for the matching across tiles.
            preview = reframe_masks(fragments[row].masks[0][None], frame, box, side)
            previews[row] = F.max_pool2d(preview, _PREVIEW_SAMPLES)[0]
    return objects._replace(masks=previews, fragments=fragments)


def _draw(coefficients: Tensor, bases: Tensor, box: list[float]) -> tuple[Tensor, list[int]]:
    """Return a mask's probabilities [h, w] in the pixels that `box` touches, and their box."""
    side = coefficients.shape[-1]

    def axis(low: float, high: float, size: int) -> tuple[slice, Tensor, Tensor]:
        first = min(max(math.floor(low), 0), size - 1)
        last = max(min(math.ceil(high), size), first + 1)
        starts = torch.arange(first, last, device=bases.device, dtype=bases.dtype)
        cells = (starts + 0.5 - low) / max(high - low, 1e-6) * side - 0.5
        covered = ((starts + 1).clamp(max=high) - starts.clamp(min=low)).clamp(min=0)
        return slice(first, last), linear_weights(cells.clamp(0, side - 1), side), covered

    columns, across, widths = axis(box[0], box[2], bases.shape[2])
    rows, down, heights = axis(box[1], box[3], bases.shape[1])
    weights = down @ (coefficients @ across.T)  # [1 + K, h, w]
    logits = weights[0] + (weights[1:] * bases[:, rows, columns]).sum(0)
    window = [columns.start, rows.start, columns.stop, rows.stop]
    return logits.sigmoid() * heights[:, None] * widths, window
