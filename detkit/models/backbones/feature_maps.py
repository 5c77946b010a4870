"""Extracts [B, C, H / stride, W / stride] feature maps from any network.

Its layout, padding and permitted input sizes are found by running it on small images, so no
family of networks is named here.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from timm.models import FeatureListNet
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.errors import InputError, first_line
from detkit.ops.layers import has_kernels
from detkit.structures import FeatureSpec
from detkit.utils import torch_private

_FINEST_STRIDE = 4


class Level(NamedTuple):
    """One of the network's outputs that is used as a feature map."""

    output: int  # its index among the network's outputs
    stride: int  # in the network's pixels
    channels: int
    channels_last: bool  # it is [B, H, W, C]
    missing: int  # cells lost along each axis to convolutions without padding


class FeatureReader(NamedTuple):
    """Runs a network, and resizes, tiles, permutes or pads to get regular feature maps."""

    levels: list[Level]
    unit: int  # the network's input sides must be multiples of this
    multiple: int  # `unit` in image pixels; images are shrunk to make a stride of 14 act as 16
    in_tiles: bool  # the network accepts only squares of side `unit`

    @property
    def specs(self) -> list[FeatureSpec]:
        return [
            FeatureSpec(level.channels, level.stride * self.multiple // self.unit)
            for level in self.levels
        ]

    def sample(self) -> Tensor:
        """Return a small blank image that the network accepts."""
        return _blank_image(self.unit, self.in_tiles)

    def __call__(self, network: nn.Module, images: Tensor) -> list[Tensor]:
        rows, columns = (side // self.multiple for side in images.shape[2:])
        if self.unit != self.multiple:
            images = F.interpolate(images, (rows * self.unit, columns * self.unit), mode="bilinear")
        if self.in_tiles:
            images = images.unflatten(3, (columns, self.unit)).unflatten(2, (rows, self.unit))
            images = images.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        outputs, maps = _outputs_from(self.levels[0].output, network, images), []
        for level in self.levels:
            x = outputs[level.output]
            x = x.permute(0, 3, 1, 2) if level.channels_last else x
            if self.in_tiles:
                side = self.unit // level.stride
                x = F.interpolate(x, (side, side), mode="bilinear") if level.missing else x
                x = x.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 4, 2, 5)
                x = x.flatten(4, 5).flatten(2, 3)
            elif level.missing:
                before = level.missing // 2
                x = F.pad(x, (before, level.missing - before) * 2)
            maps.append(x)
        return maps


def _outputs_from(first: int, network: nn.Module, images: Tensor) -> list[Any]:
    """Return the network's outputs. Those before the index `first` may be None.

    The stem's map is as large as any, and timm would keep it until the last stage has run.
    """
    is_plain = has_kernels(images) and type(network) is FeatureListNet
    if not (first and is_plain) or torch_private.is_watched(network):
        return as_list(network(images))
    trimmed: Any = copy.copy(network)
    trimmed.return_layers = dict(list(trimmed.return_layers.items())[first:])
    return [None] * first + trimmed(images)


def as_list(outputs: Any) -> list[Tensor]:
    """Return a network's output, be it a tensor, a mapping or a sequence, as a list."""
    if isinstance(outputs, Tensor):
        return [outputs]
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)


def declared_strides(network: Any) -> list[int]:
    """Return the stride that the network declares for each of its outputs."""
    return list(
        network.strides if hasattr(network, "strides") else network.feature_info.reduction()
    )


def used_strides(network: nn.Module, where: str) -> list[int]:
    """Return the strides of the maps that a `FeatureReader` gives, without running the network."""
    strides = list(_choose_outputs(network, where))
    return [stride * _coarsest_stride(strides) // strides[-1] for stride in strides]


def find_reader(network: nn.Module, native_side: int | None, where: str) -> FeatureReader:
    """Return a reader for `network`, which must be in eval mode, by trying small input sizes.

    `native_side` is the image side that it was designed for, and `where` names it in errors.
    """
    outputs = _choose_outputs(network, where)
    coarsest = max(outputs)
    attempts = [(coarsest * factor, False) for factor in (1, 2, 4)]
    if native_side and native_side % coarsest == 0:
        attempts += [(native_side, False), (native_side, True)]
    for unit, in_tiles in attempts:
        image = _blank_image(unit, in_tiles)
        try:
            with torch.no_grad():
                maps = as_list(network(image))
            if len(maps) != len(strides := declared_strides(network)):
                raise ValueError(f"it returns {len(maps)} maps for the strides {strides}")
            levels = [
                _measure(maps[index], index, stride, image) for stride, index in outputs.items()
            ]
        except Exception as error:  # networks reject a size with any type of exception
            reason = f"On an image of {image.shape[2]} x {image.shape[3]}: {first_line(error)}"
        else:
            return FeatureReader(
                levels, unit, unit * _coarsest_stride(list(outputs)) // coarsest, in_tiles
            )
    raise InputError(f"{where} cannot be a backbone. {reason}")


def _choose_outputs(network: nn.Module, where: str) -> dict[int, int]:
    """Map each usable stride to the index of the last output that has it."""
    strides = declared_strides(network)
    if not all(isinstance(stride, int) and stride > 0 for stride in strides):
        raise InputError(f"{where}: strides must be positive whole numbers, not {strides}.")
    outputs = {stride: index for index, stride in enumerate(strides) if stride >= _FINEST_STRIDE}
    if not outputs or any(coarse % fine for fine, coarse in itertools.pairwise(outputs)):
        raise InputError(
            f"{where} cannot be a backbone: from {_FINEST_STRIDE} up, each stride must be a "
            f"multiple of the one before, and they are {strides}."
        )
    return outputs


def _coarsest_stride(strides: Sequence[int]) -> int:
    """Return the coarsest stride in image pixels.

    A single stride is rounded up to a power of two, as the simple pyramid halves and doubles it.
    """
    return strides[-1] if len(strides) > 1 else 1 << (strides[0] - 1).bit_length()


def _blank_image(unit: int, is_square: bool) -> Tensor:
    image = torch.zeros(1, 3, unit, unit if is_square else 2 * unit)
    return image.contiguous(memory_format=torch.channels_last)


def _measure(x: Tensor, output: int, stride: int, image: Tensor) -> Level:
    """Infer the layout and the missing cells of output `x` from its shape."""
    height, width = (side // stride for side in image.shape[2:])
    # If the declared stride is right, a map lacks the same number of cells on both axes.
    fits = [
        Level(output, stride, x.shape[3 if last else 1], last, height - x.shape[down])
        for last, down in ((False, 2), (True, 1))
        if x.ndim == 4 and height - x.shape[down] == width - x.shape[down + 1]
    ]
    if not fits:
        raise ValueError(
            f"its map of stride {stride} is {list(x.shape)}, and not [1, C, {height}, {width}]"
        )
    return min(fits, key=lambda level: abs(level.missing))
