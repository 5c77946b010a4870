"""Argument validation for the public operators. Errors name the first invalid row."""

import math

import torch
from torch import Tensor


def has_values(tensor: Tensor) -> bool:
    """Return whether `tensor` can be read: not while tracing, and not on the meta device.

    Value checks are skipped otherwise; the kernels are safe without them.
    """
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def may_be_non_finite(values: Tensor) -> bool:
    """Return False if all values are finite. One sum is much faster than testing each value."""
    return has_values(values) and not math.isfinite(values.detach().sum())


def reject_rows(bad: Tensor, values: Tensor, name: str, problem: str) -> None:
    """Raise a ValueError that names the first row of `values` where `bad` [K] is true, if any."""
    if not has_values(bad) or not bad.any():
        return
    rows = bad.nonzero()[:, 0].tolist()
    others = f" ({len(rows)} rows in all)" if len(rows) > 1 else ""
    raise ValueError(f"{name} row {rows[0]} {problem}: {values[rows[0]].tolist()}{others}")


def check_shape(boxes: Tensor, columns: int, name: str) -> None:
    """Raise ValueError unless `boxes` is a tensor [K, columns]."""
    if not isinstance(boxes, Tensor):
        raise ValueError(f"{name} must be a tensor [K, {columns}], not {type(boxes).__name__}")
    if boxes.ndim != 2 or boxes.shape[1] != columns:
        raise ValueError(f"{name} must have shape [K, {columns}], not {list(boxes.shape)}")


def check_corners(boxes: Tensor, name: str) -> None:
    """Raise ValueError for a non-finite corner in `boxes` [K, 4] or RoIs [K, 5]."""
    if may_be_non_finite(boxes):
        bad = ~boxes[:, -4:].isfinite().all(1)
        reject_rows(bad, boxes, name, "has a corner that is not finite")
