"""Pads examples into the few tensors of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detkit.data.transforms import Example
from detkit.structures import Images, Targets


def collate(
    examples: Sequence[Example], canvas_step: int = 1, row_step: int = 1
) -> tuple[Images, Targets]:
    """Sides are padded to a multiple of `canvas_step`, and object counts to one of `row_step`."""

    def rows(field: str) -> Tensor:
        return _stack([getattr(example, field) for example in examples], [row_step])

    pixels = _stack([np.asarray(example.image) for example in examples], [canvas_step] * 2)
    sizes = torch.tensor([example.image.size[::-1] for example in examples])
    with_masks = examples[0].masks.shape[-1] > 0
    targets = Targets(
        boxes=rows("boxes").float(),
        labels=rows("labels").long(),
        valid=_stack([np.ones(len(example.boxes), bool) for example in examples], [row_step]),
        masks=rows("masks") if with_masks else None,
        has_mask=rows("has_mask") if with_masks else None,
        crowds=rows("crowds").float() if any(len(e.crowds) for e in examples) else None,
        keypoints=None if examples[0].keypoints is None else rows("keypoints").float(),
    )
    return Images(pixels.permute(0, 3, 1, 2), sizes), targets


def _stack(arrays: Sequence[np.ndarray], steps: Sequence[int]) -> Tensor:
    """Pads with zeros; the first axes grow to positive multiples of `steps`."""
    shape = np.max([array.shape for array in arrays], axis=0)
    for axis, step in enumerate(steps):
        shape[axis] = max(1, -(-shape[axis] // step)) * step
    stacked = np.empty((len(arrays), *shape), arrays[0].dtype)
    for slot, array in zip(stacked, arrays, strict=True):
        inside = tuple(map(slice, array.shape))
        slot[inside] = array
        for axis, end in enumerate(array.shape):
            slot[(*inside[:axis], slice(end, None))] = 0
    return torch.from_numpy(stacked)
