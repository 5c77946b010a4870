"""Antialiased bicubic resizing as two matrix products, for a ViT's position embeddings.

ONNX's Resize can antialias, but TensorRT refuses that, and OpenVINO ignores it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class BicubicByProducts(TorchFunctionMode):
    """A context in which `F.interpolate` resizes in that way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_bicubic = func is F.interpolate and kwargs.get("mode") == "bicubic"
        if not (is_bicubic and kwargs.get("antialias") and kwargs.get("size") is not None):
            return func(*args, **kwargs)
        (x,), size = args, kwargs["size"]
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return _weights(x.shape[2], height) @ x @ _weights(x.shape[3], width).T


def _weights(source: int, target: int) -> Tensor:
    """Return [target, source]: Keys' cubic kernel with a = -0.5, widened when it shrinks."""
    scale = source / torch.full((), target, dtype=torch.int64).float()
    centres = (torch.arange(target) + 0.5)[:, None] * scale
    d = (torch.arange(source) + 0.5 - centres).abs() / scale.clamp(min=1)
    far = torch.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, far)
    return weights / weights.sum(1, keepdim=True)
