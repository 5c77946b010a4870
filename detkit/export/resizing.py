"""`preprocess.resize` as tensor operations, for an image size that is known only at run time.

Pillow resizes bytes in fixed point, one axis after the other, and rounds after each pass. A
runtime's own resize differs from that by a grey level here and there, which moves boxes; these
integer sums give exactly Pillow's bytes.
"""

from typing import NamedTuple, cast

import PIL
import torch
from torch import Tensor

from detkit.config.schema import PreprocessSettings
from detkit.utils import torch_private

_ONE = 1 << 22  # 1.0 in Pillow's fixed point
_MAY_RESIZE_VERTICALLY_FIRST = int(PIL.__version__.partition(".")[0]) >= 13


class Taps(NamedTuple):
    """The filter taps of one axis: the T source pixels that make up each of its N output pixels."""

    sources: Tensor  # int64 [T, N]
    weight: Tensor  # [T, N]: float32, or int32 in fixed point


class Plan(NamedTuple):
    """The output size and the filter taps of one resize."""

    size: Tensor  # int64 [2]: the resized height and width
    horizontal: Taps
    vertical: Taps
    # An optional vertical pass before both, and the rows to keep: its output, or else the image.
    early: tuple[Taps, Tensor] | None = None


def plan_resizing(size: Tensor, settings: PreprocessSettings, multiple: int) -> Plan:
    """Return the plan for an image of `size` [2], on a canvas whose sides divide by `multiple`."""
    resized = _resized_size(size.double(), settings).long()
    cells = (resized + multiple - 1) // multiple
    rows, columns = (multiple * _dynamic_size(side) for side in cells)
    (height, width), (new_height, new_width) = size, resized
    if settings.resize == "plain":
        horizontal, vertical = (
            _plain_taps(width, new_width, columns),
            _plain_taps(height, new_height, rows),
        )
        return Plan(resized, horizontal, vertical)

    if settings.levels:  # floats are not rounded, so the order of the passes does not matter
        both = _pillow_taps(width, new_width, columns), _pillow_taps(height, new_height, rows)
        horizontal, vertical = (taps._replace(weight=taps.weight.float() / _ONE) for taps in both)
        return Plan(resized, horizontal, vertical)

    early = None
    if _MAY_RESIZE_VERTICALLY_FIRST:
        # A graph cannot branch, so an unneeded pass makes one row, which is dropped.
        is_early = height - new_height > (2 * (width - new_width)).clamp(min=0)
        early_height = torch.where(is_early, new_height, height)
        taps = _pillow_taps(
            height, early_height, _dynamic_size(torch.where(is_early, new_height, 1))
        )
        early = taps, torch.arange(_dynamic_size(early_height)) + torch.where(is_early, height, 0)
        height = early_height
    horizontal, vertical = (
        _pillow_taps(width, new_width, columns),
        _pillow_taps(height, new_height, rows),
    )
    return Plan(resized, horizontal, vertical, early)


def resize_to_canvas(image: Tensor, plan: Plan) -> Tensor:
    """Resize `image` [H, W, C] to the canvas [C, h, w], undefined beyond `plan.size`."""
    if plan.early:
        taps, rows = plan.early
        image = torch.cat([image, _resample(image, taps)]).index_select(0, rows)
    # Runtimes gather whole rows quickly, so each pass runs along the first axis.
    narrow = _resample(_transposed(image), plan.horizontal)
    pixels = _resample(_transposed(narrow), plan.vertical).permute(2, 0, 1)
    return pixels / 255 if pixels.is_floating_point() else pixels


def _transposed(pixels: Tensor) -> Tensor:
    # `contiguous` would ask whether a side is 1, and the graph would then refuse such an image.
    return pixels.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _resized_size(size: Tensor, settings: PreprocessSettings) -> Tensor:
    if settings.short_side is None:
        return size
    factor = size.new_full((), settings.short_side) / size.min()
    if settings.max_long_side:
        factor = torch.minimum(factor, size.new_full((), settings.max_long_side) / size.max())
    return (size * factor + (0 if settings.resize == "plain" else 0.5)).floor().clamp(min=1)


def _dynamic_size(value: Tensor) -> int:
    """Return `value` as a positive symbolic size, which tracing neither specialises nor bounds."""
    count = cast(int, value.long().item())
    torch_private.assume(count > 0)
    return count


def _pillow_taps(source: Tensor, target: Tensor, canvas: int) -> Taps:
    source, target = source.double(), target.double()
    scale = source / target
    radius = scale.clamp(min=1)
    centres = (torch.minimum(torch.arange(canvas).double(), target - 1) + 0.5) * scale
    first = (centres - radius + 0.5).floor().clamp(min=0)
    end = torch.minimum((centres + radius + 0.5).floor(), source)
    index = first + torch.arange(_dynamic_size((end - first).max())).double()[:, None]
    distance = ((index - centres + 0.5) * radius.reciprocal()).abs()
    weight = (1 - distance).clamp(min=0) * (index < end)
    weight = (weight / weight.sum(0) * _ONE + 0.5).floor()
    return Taps(torch.minimum(index, end - 1).long(), weight.int())


def _plain_taps(source: Tensor, target: Tensor, canvas: int) -> Taps:
    scale = source.float() / target.float()
    # PyTorch's kernel rounds once here, with a fused multiply-add.
    position = ((torch.arange(canvas).double() + 0.5) * scale.double() - 0.5).float().clamp(min=0)
    low = position.floor()
    index = torch.minimum(torch.stack([low, low + 1]).long(), source - 1)
    return Taps(index, torch.stack([1 - (position - low), position - low]))


def _resample(pixels: Tensor, taps: Taps) -> Tensor:
    """Resample `pixels` [M, A, C] along the first axis to [N, A, C]."""
    dtype = taps.weight.dtype
    total = (pixels[taps.sources].to(dtype) * taps.weight[:, :, None, None]).sum(0, dtype=dtype)
    if dtype.is_floating_point:
        return total
    # The exporter divides integers as floats, which is exact only once the low bits are gone.
    return (((total + _ONE // 2) & -_ONE).float() / _ONE).to(torch.uint8)
