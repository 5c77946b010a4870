"""Gets [B, C, H / stride, W / stride] maps out of a network, whatever its own habits are.

Those are found by trying it on small images, so no family of networks is named here.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.errors import InputError, first_line
from detkit.structures import FeatureSpec

_FINEST_STRIDE = 4


class Level(NamedTuple):
    output: int  # its place among the network's outputs
    stride: int  # in the network's pixels
    channels: int
    channels_last: bool  # it is [B, H, W, C]
    missing: int  # the cells along each side that convolutions without padding cost it


class FeatureReader(NamedTuple):
    levels: list[Level]
    unit: int  # the network takes sides that are multiples of this
    multiple: int  # the same in the image's pixels, which are shrunk to turn 14 into 16
    in_tiles: bool  # it takes squares of `unit` only

    @property
    def specs(self) -> list[FeatureSpec]:
        return [
            FeatureSpec(level.channels, level.stride * self.multiple // self.unit)
            for level in self.levels
        ]

    def sample(self) -> Tensor:
        return _blank(self.unit, self.in_tiles)

    def __call__(self, network: nn.Module, images: Tensor) -> list[Tensor]:
        rows, columns = (side // self.multiple for side in images.shape[2:])
        if self.unit != self.multiple:
            images = F.interpolate(images, (rows * self.unit, columns * self.unit), mode="bilinear")
        if self.in_tiles:
            images = images.unflatten(3, (columns, self.unit)).unflatten(2, (rows, self.unit))
            images = images.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        outputs, maps = as_list(network(images)), []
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


def as_list(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Tensor):
        return [outputs]
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)


def own_strides(network: Any) -> list[int]:
    """Of each of its outputs."""
    return list(
        network.strides if hasattr(network, "strides") else network.feature_info.reduction()
    )


def used_strides(network: nn.Module, where: str) -> list[int]:
    """Those of the maps that a `FeatureReader` gives."""
    strides = list(_choose_outputs(network, where))
    return [stride * _enlarged(strides) // strides[-1] for stride in strides]


def find_reader(network: nn.Module, native_side: int | None, where: str) -> FeatureReader:
    """`native_side` is that of the images that it was made for. It must be in eval mode."""
    outputs = _choose_outputs(network, where)
    coarsest = max(outputs)
    attempts = [(coarsest * factor, False) for factor in (1, 2, 4)]
    if native_side and native_side % coarsest == 0:
        attempts += [(native_side, False), (native_side, True)]
    for unit, in_tiles in attempts:
        image = _blank(unit, in_tiles)
        try:
            with torch.no_grad():
                maps = as_list(network(image))
            if len(maps) != len(strides := own_strides(network)):
                raise ValueError(f"it returns {len(maps)} maps for the strides {strides}")
            levels = [_measure(maps[at], at, stride, image) for stride, at in outputs.items()]
        except Exception as error:  # networks refuse a size in every way there is
            reason = f"On an image of {image.shape[2]} x {image.shape[3]}: {first_line(error)}"
        else:
            return FeatureReader(
                levels, unit, unit * _enlarged(list(outputs)) // coarsest, in_tiles
            )
    raise InputError(f"{where} cannot be a backbone. {reason}")


def _choose_outputs(network: nn.Module, where: str) -> dict[int, int]:
    """By stride, the last output that has it."""
    strides = own_strides(network)
    if not all(isinstance(stride, int) and stride > 0 for stride in strides):
        raise InputError(f"{where}: strides must be positive whole numbers, not {strides}.")
    outputs = {stride: at for at, stride in enumerate(strides) if stride >= _FINEST_STRIDE}
    if not outputs or any(coarse % fine for fine, coarse in itertools.pairwise(outputs)):
        raise InputError(
            f"{where} cannot be a backbone: from {_FINEST_STRIDE} up, each stride must be a "
            f"multiple of the one before, and they are {strides}."
        )
    return outputs


def _enlarged(strides: Sequence[int]) -> int:
    """The coarsest stride in the image's pixels. A lone one must halve and double evenly."""
    return strides[-1] if len(strides) > 1 else 1 << (strides[0] - 1).bit_length()


def _blank(unit: int, is_square: bool) -> Tensor:
    image = torch.zeros(1, 3, unit, unit if is_square else 2 * unit)
    return image.contiguous(memory_format=torch.channels_last)


def _measure(x: Tensor, output: int, stride: int, image: Tensor) -> Level:
    height, width = (side // stride for side in image.shape[2:])
    # The cells that a map lacks are as many on both axes, if its stride is what it claims.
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
