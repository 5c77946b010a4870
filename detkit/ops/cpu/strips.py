"""Runs one of PyTorch's sliding-window operators strip by strip, into the buffer pool.

On a whole map, its output and a max pool's indices would be fresh memory, beside the pool's.
"""

import itertools
from collections.abc import Callable

from torch import Tensor

from detkit.ops.cpu import buffers

_STRIP_VALUES = 1 << 20  # of the output
_MIN_ROWS = 16  # or too much of the work would go into the margins


def in_strips(
    operator: Callable[[Tensor], Tensor], x: Tensor, channels: int, window: int, stride: int
) -> Tensor:
    """Return `operator(x)`, which has `channels`, for a channels-last `x` [N, C, H, W].

    The operator reads squares of the odd side `window`, `stride` apart, and pads by half of one.
    Use it without gradients. For a small output it runs on the whole map.
    """
    height, width = (-(-side // stride) for side in x.shape[2:])
    rows = max(_STRIP_VALUES // max(channels * width, 1), _MIN_ROWS)
    if height < 2 * rows or x.stride(1) != 1:
        return operator(x)
    y = buffers.empty((len(x), channels, height, width), channels_last=True)
    margin = -(-(window // 2) // stride)  # output rows that see a strip's own padding
    for image, top in itertools.product(range(len(x)), range(0, height, rows)):
        first = max(top - margin, 0)
        strip = operator(x[image : image + 1, :, first * stride : (top + rows + margin) * stride])
        y[image, :, top : top + rows] = strip[0, :, top - first : top - first + rows]
    return y
