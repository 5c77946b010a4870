"""`preprocess.resize` as tensor operations, for an image size that is known only at run time.

Pillow resizes bytes in fixed point, one axis after the other, and rounds after each pass. A
runtime's own resize differs from that by a grey level here and there, which moves boxes; these
sums give exactly Pillow's bytes. They need no float64 and no integer past 32 bits, which OpenVINO
and TensorRT lack.
"""

import functools
from fractions import Fraction
from typing import NamedTuple, cast

import PIL
import torch
from torch import Tensor

from detkit.config.schema import PreprocessSettings
from detkit.utils import torch_private

_HALF_WORD = 1 << 11
_ONE = _HALF_WORD**2  # 1.0 in Pillow's fixed point
_TABLE_SIDES = 1 << 14  # past which a resized side may be a pixel off, at a tie
_MAY_RESIZE_VERTICALLY_FIRST = int(PIL.__version__.partition(".")[0]) >= 13


class Taps(NamedTuple):
    """The filter taps of one axis: the T source pixels that make up each of its N output pixels."""

    sources: Tensor  # int64 [N, T]
    # [N, 1, T]; or in fixed point [N, 2, T], the high and the low bits, whose sums float32 can hold
    weight: Tensor


class Plan(NamedTuple):
    """The output size and the filter taps of one resize."""

    size: Tensor  # int64 [2]: the resized height and width
    horizontal: Taps
    vertical: Taps
    # An optional vertical pass before both, and the rows to keep: its output, or else the image.
    early: tuple[Taps, Tensor] | None = None


def plan_resizing(size: Tensor, settings: PreprocessSettings, multiple: int) -> Plan:
    """Return the plan for an image of `size` [2], on a canvas whose sides divide by `multiple`."""
    resized = _resized_size(size, settings)
    cells = (resized.float() / multiple).ceil()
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
        horizontal, vertical = (_as_floats(taps) for taps in both)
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
    """Resize `image` [H, W, C] to the canvas [C, h, w], undefined beyond `plan.size`.

    The result is float32 from 0 to 1.
    """
    image = image.float()
    if plan.early:
        taps, rows = plan.early
        image = torch.cat([image, _resample(image, taps)]).index_select(0, rows)
    # Runtimes gather whole rows quickly, so each pass runs along the first axis.
    narrow = _resample(_transposed(image), plan.horizontal)
    pixels = _resample(_transposed(narrow), plan.vertical).permute(2, 0, 1)
    return pixels / 255


def _transposed(pixels: Tensor) -> Tensor:
    # `contiguous` would ask whether a side is 1, and the graph would then refuse such an image.
    return pixels.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _resized_size(size: Tensor, settings: PreprocessSettings) -> Tensor:
    """Return int64 [2]: what `images.resizing.input_size` computes in float64."""
    if settings.short_side is None:
        return size
    # The factor is `target` / `side`.
    target, side = size.new_full((), settings.short_side), size.min()
    error = _rounding_error(settings.short_side, side)
    if long := settings.max_long_side:
        long = min(long, 1 << 15)
        is_capped = long * side - target * size.max() < 0
        error = torch.where(is_capped, _rounding_error(long, size.max()), error)
        target, side = (
            torch.where(is_capped, long, target),
            torch.where(is_capped, size.max(), side),
        )
    halves, rest = _multiply_divide(2 * size, target, side)
    # Where the true product is a tie, a factor that was rounded down can leave it just below.
    powers = 2.0 ** torch.arange(24)  # for one side at a time: TensorRT's shape tensors are 1-D
    power = torch.stack([torch.where(powers < own, powers, 0.5).max() for own in halves]) / 2
    falls = (rest == 0) & (size.float() * error > side.float() * power)
    halves = halves - falls.long() + (settings.resize != "plain")
    return (halves.float() / 2).floor().clamp(min=1).long()


@functools.cache
def _rounding_errors(target: int) -> list[float]:
    """Return for each side how far `side * (target / side)` is short of `target`, times 2^53."""
    sides = range(1, _TABLE_SIDES)
    return [0, *(float((target - side * Fraction(target / side)) * 2**53) for side in sides), 0]


def _rounding_error(target: int, side: Tensor) -> Tensor:
    row = torch.minimum(side, side.new_full((), _TABLE_SIDES))
    return torch.tensor(_rounding_errors(target)).index_select(0, row[None])[0]


def _multiply_divide(a: Tensor, b: Tensor | int, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quotient, up to 2^22, and the rest of the integers `a * b` and `divisor`.

    It is right even where the product wraps around in 32 bits, or integers are divided as floats.
    """
    quotient = (a.float() / divisor.float() * b).floor().long()
    rest = a * b - quotient * divisor
    step = (rest.float() / divisor.float()).floor().long()
    return quotient + step, rest - step * divisor


def _dynamic_size(value: Tensor, above: int = 0) -> int:
    """Return `value` as a symbolic size, of which tracing knows only that it is `above` a bound."""
    count = cast(int, value.long().item())
    torch_private.assume(count > above)
    return count


def _pillow_taps(source: Tensor, target: Tensor, canvas: int) -> Taps:
    # In units of a pixel / (2 * target), every position and distance is an integer.
    unit, radius = 2 * target, 2 * torch.maximum(source, target)
    odd = 2 * torch.minimum(torch.arange(canvas), target - 1) + 1
    centre, offset = (own[:, None] for own in _multiply_divide(odd, source, unit))  # [N, 1]
    first = ((offset - radius + target).float() / unit.float()).floor().long()
    taps = (2 * radius.float() / unit.float()).ceil()
    steps = first + torch.arange(_dynamic_size(taps, above=1))  # Inductor's `bmm` must know that
    index = centre + steps  # [N, T]
    weight = (radius - (steps * unit + target - offset).abs()).float().clamp(min=0)
    weight = torch.where((index >= 0) & (index < source), weight, 0).long()
    total = weight.sum(1, keepdim=True)
    fixed, rest = _multiply_divide(weight, _ONE, total)
    fixed = (fixed + (2 * rest >= total).long()).float()
    high = (fixed / _HALF_WORD).floor()
    index = torch.minimum(torch.maximum(index, index.new_zeros(())), source - 1)
    return Taps(index, torch.stack([high, fixed - high * _HALF_WORD], 1))


def _as_floats(taps: Taps) -> Taps:
    return taps._replace(weight=(taps.weight[:, :1] * _HALF_WORD + taps.weight[:, 1:]) / _ONE)


def _plain_taps(source: Tensor, target: Tensor, canvas: int) -> Taps:
    scale, centres = source.float() / target.float(), torch.arange(canvas) + 0.5
    # PyTorch's kernel rounds once here, with a fused multiply-add. So does this, in two parts.
    coarse = (spread := scale * 4097) - (spread - scale)
    position = (centres * coarse - 0.5 + centres * (scale - coarse)).clamp(min=0)
    low = position.floor()
    index = torch.minimum(torch.stack([low, low + 1], 1).long(), source - 1)
    return Taps(index, torch.stack([1 - (position - low), position - low], 1)[:, None])


def _resample(pixels: Tensor, taps: Taps) -> Tensor:
    """Resample `pixels` [M, A, C] along the first axis to [N, A, C]."""
    sums = taps.weight @ pixels.flatten(1)[taps.sources]  # [N, 1 or 2, A * C]
    total = sums[:, 0]
    if sums.shape[1] == 2:
        total = (((sums[:, 1] + _ONE // 2) / _HALF_WORD).floor() + total) / _HALF_WORD
        total = total.floor()
    return total.unflatten(1, pixels.shape[1:])
