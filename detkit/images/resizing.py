"""Resizes images, by the same rule for training, evaluation, prediction and export."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detkit.config.schema import PreprocessSettings
from detkit.images.bands import NO_DATA, NOTES
from detkit.images.windowed import AnyImage, load
from detkit.structures import Size


def resize_factor(sizes: np.ndarray, settings: PreprocessSettings, scale: float = 1) -> np.ndarray:
    """Return the scale factors [...] for image `sizes` [..., 2].

    `scale` multiplies the short side, while the limit on the long side stays.
    """
    if settings.short_side is None:
        return np.full(sizes.shape[:-1], float(scale))
    factor = settings.short_side * scale / sizes.min(-1)
    return np.minimum(factor, (settings.max_long_side or np.inf) / sizes.max(-1))


def resized_size(size: Size, settings: PreprocessSettings, scale: float = 1) -> Size:
    """Return the size of an image after resizing, with the short side multiplied by `scale`."""
    return scaled_size(size, float(resize_factor(np.array(size), settings, scale)))


def scaled_size(size: Size, factor: float) -> Size:
    """Return `size` times `factor`, rounded, and at least one pixel."""
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


def to_tensor(image: AnyImage) -> Tensor:
    """Return an image as [C, H, W], channels-last in memory: uint8 for RGB, or else float32."""
    return torch.from_numpy(np.array(load(image))).permute(2, 0, 1)


def input_size(size: Size, settings: PreprocessSettings, scale: float = 1) -> Size:
    """Return the size that `resize` gives an image of `size`. `scale` multiplies both sides."""
    factor = scale * float(resize_factor(np.array(size), settings))
    if settings.resize != "plain":
        return scaled_size(size, factor)
    return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


def resize(
    image: AnyImage, settings: PreprocessSettings, scale: float = 1
) -> tuple[Tensor, dict[str, Any]]:
    """Resize an image to the model's input [C, h, w], and return its no-data and notes with it.

    The pixels are uint8, or floats from 0 to 1 for bands and under `preprocess.resize=plain`.
    """
    height, width = input_size((image.height, image.width), settings, scale)
    if settings.resize == "plain":
        pixels = to_tensor(image := load(image))[None] / (1 if settings.levels else 255)
        pixels = torch.nn.functional.interpolate(pixels, (height, width), mode="bilinear")[0]
    else:
        pixels = to_tensor(image := image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels, {key: image.info[key] for key in (NO_DATA, NOTES) if key in image.info}
