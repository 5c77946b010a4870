"""Checks of values for the public functions. Each names the first row at fault."""

import math

import torch
from torch import Tensor


def has_values(tensor: Tensor) -> bool:
    """A graph that is being traced has none; the kernels are safe without the checks."""
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def may_be_broken(values: Tensor) -> bool:
    """False if all are finite. One sum shows that, much sooner than a look at each."""
    return has_values(values) and not math.isfinite(values.detach().sum())


def refuse_rows(bad: Tensor, values: Tensor, name: str, fault: str) -> None:
    if not has_values(bad) or not bad.any():
        return
    rows = bad.nonzero()[:, 0].tolist()
    others = f" ({len(rows)} rows in all)" if len(rows) > 1 else ""
    raise ValueError(f"{name} row {rows[0]} {fault}: {values[rows[0]].tolist()}{others}")


def check_shape(boxes: Tensor, columns: int, name: str) -> None:
    if not isinstance(boxes, Tensor):
        raise ValueError(f"{name} must be a tensor [K, {columns}], not {type(boxes).__name__}")
    if boxes.ndim != 2 or boxes.shape[1] != columns:
        raise ValueError(f"{name} must have shape [K, {columns}], not {list(boxes.shape)}")


def check_corners(boxes: Tensor, name: str) -> None:
    """`boxes` is [K, 4], or [K, 5] with the image first."""
    if may_be_broken(boxes):
        bad = ~boxes[:, -4:].isfinite().all(1)
        refuse_rows(bad, boxes, name, "has a corner that is not finite")
