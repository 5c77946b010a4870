"""Shows a model's near ties, by running it again with other rounding errors.

Two runtimes may decide a near tie differently: in NMS, among the proposals, at a limit, or between
two peaks of a heatmap. From the final detections alone, that looks just like a wrong box.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from detkit.images.windowed import AnyImage
from detkit.inference.runners import Runner
from detkit.structures import Instances

RERUNS = 32

# Relative to a layer's typical output. Runtimes differ by about the first, and the second is
# still far inside the check's tolerances.
_NOISE_LEVELS = (1e-6, 1e-5)


class _RoundingNoise(TorchFunctionMode):
    """Adds seeded noise to the outputs of this thread's convolutions and linear layers."""

    def __init__(self, level: float, seed: int) -> None:
        super().__init__()
        self._level, self._generator = level, torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear) and output.numel():
            noise = torch.empty_like(output).uniform_(-1, 1, generator=self._generator)
            output = output + noise * (self._level * output.abs().mean())
        return output


def reruns(runner: Runner, image: AnyImage) -> Iterator[Instances]:
    """Yield the detections of up to `RERUNS` runs that differ only as rounding would make them."""
    for seed in range(RERUNS):
        with _RoundingNoise(_NOISE_LEVELS[seed % len(_NOISE_LEVELS)], seed):
            found = runner(image)
        yield found
