"""The CUDA backend."""

from functools import partial

from detkit.ops.cuda import driver, matching, pooling, suppression

NAMES = [*pooling.KERNELS, *suppression.KERNELS, *matching.KERNELS]


class Kernels:
    """The `Backend` for the GPU `index`. `image` is the cubin or PTX from `compiler.build`."""

    def __init__(self, image: bytes, index: int) -> None:
        module = driver.Module(image, NAMES, index)
        self.roi_align = partial(pooling.roi_align, module)
        self.roi_align_backward = partial(pooling.roi_align_backward, module)
        self.roi_align_accumulate = partial(pooling.roi_align_accumulate, module)
        self.nms = partial(suppression.nms, module)
        self.match = partial(matching.match, module)
        self.in_crowd = partial(matching.in_crowd, module)
