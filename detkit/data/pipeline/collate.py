"""Collates examples into the padded tensors of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detkit.data.pipeline.padding import round_up
from detkit.data.pipeline.transforms import Example
from detkit.structures import Images, Size, Targets


def collate(
    examples: Sequence[Example],
    canvas_step: int = 1,
    row_step: int = 1,
    canvases: Sequence[Size] = (),
    always_crowds: bool = False,
) -> tuple[Images, Targets]:
    """Stack `examples` into a batch.

    Args:
        canvas_step: Sides are padded to a multiple of this, if none of `canvases` holds them.
        row_step: Objects and crowd regions are padded to a multiple of this many.
        canvases: The sizes to pad to, smallest first.
        always_crowds: `Targets.crowds` is a tensor even for a batch that has none.
    """

    def stack_rows(arrays: Sequence[np.ndarray]) -> Tensor:
        return _stack(arrays, [round_up(max(map(len, arrays)), row_step)])

    def rows(field: str) -> Tensor:
        return stack_rows([getattr(example, field) for example in examples])

    sizes = torch.tensor([example.image.size[::-1] for example in examples])
    height, width = sizes.amax(0).tolist()
    fitting = (size for size in canvases if size[0] >= height and size[1] >= width)
    canvas = next(fitting, (round_up(height, canvas_step), round_up(width, canvas_step)))
    pixels = _stack([np.asarray(example.image) for example in examples], canvas)
    with_crowds = always_crowds or any(len(example.crowds) for example in examples)
    with_masks = examples[0].masks.shape[-1] > 0
    targets = Targets(
        boxes=rows("boxes").float(),
        labels=rows("labels").long(),
        valid=stack_rows([np.ones(len(example.boxes), bool) for example in examples]),
        masks=rows("masks") if with_masks else None,
        has_mask=rows("has_mask") if with_masks else None,
        crowds=rows("crowds").float() if with_crowds else None,
        keypoints=None if examples[0].keypoints is None else rows("keypoints").float(),
        attributes=None if examples[0].attributes is None else rows("attributes").float(),
    )
    return Images(pixels.permute(0, 3, 1, 2), sizes), targets


def _stack(arrays: Sequence[np.ndarray], lengths: Sequence[int]) -> Tensor:
    """Stack `arrays` with zero padding. Their leading axes are padded to `lengths`."""
    shape = np.max([array.shape for array in arrays], axis=0)
    shape[: len(lengths)] = lengths
    stacked = np.empty((len(arrays), *shape), arrays[0].dtype)
    for slot, array in zip(stacked, arrays, strict=True):
        inside = tuple(map(slice, array.shape))
        slot[inside] = array
        for axis, end in enumerate(array.shape):
            slot[(*inside[:axis], slice(end, None))] = 0
    return torch.from_numpy(stacked)
