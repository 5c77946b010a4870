"""Indexing of padded batches."""

from typing import cast

import torch
from torch import Tensor

from detkit.ops import fast_paths
from detkit.utils import torch_private


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """[B, R, D]: the `rows` [B, R] of each image's `values` [B, N, D]."""
    return values.gather(1, rows[:, :, None].expand(-1, -1, values.shape[2]))


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Not traced, because inside `torch.compile` PyTorch 2.11 always answers yes."""
    return torch.compiler.is_exporting()


def is_exporting_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def at_most(count: int, size: int) -> int:
    """`min` for a `size` that may be traced. PyTorch 2.11 cannot compile `sym_min` of two ints."""
    return cast(int, torch.sym_min(count, size)) if is_exporting() else min(count, size)


def top_rows(scores: Tensor, count: int) -> Tensor:
    """[B, count]: the rows of the best `scores` [B, N]. Of equal scores the earlier row is first.

    A flat background gives thousands of ties, which `topk` breaks differently on each runtime.
    """
    if is_exporting_onnx():  # whose TopK is stable
        return scores.topk(count).indices
    if scores.dtype == torch.float64 or fast_paths.are_on(scores.device):
        return scores.argsort(dim=1, descending=True, stable=True).narrow(1, 0, count)
    bits = scores.detach().float().view(torch.int32)
    rank = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # a float is a sign and a magnitude
    keys = rank.long() * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices


def draw_rows(valid: Tensor, slots: Tensor) -> Tensor:
    """[S]: distinct flat rows of `valid` [B, R], the valid ones first and in a random order.

    `slots` is `arange(S)`: as a tensor's length, S can change without a new compilation.
    """
    noise = torch.rand(valid.numel(), device=valid.device, dtype=torch.float32)
    return torch.where(valid.flatten(), noise, -1).argsort(descending=True)[slots]


def pack_rows(valid: Tensor) -> Tensor:
    """The flat rows of `valid` [B, R] on which an expensive head should run.

    On the CPU these are exactly the valid ones. Elsewhere counting them would stall the device
    or put a data-dependent size into a compiled graph, so they are all rows. An exported graph
    takes the first row in any case, because runtimes stumble over empty tensors.
    """
    if is_exporting():
        is_first = torch.arange(valid.numel(), device=valid.device) == 0
        rows = (valid.flatten() | is_first).nonzero()[:, 0]
        torch_private.assume(rows.shape[0] > 0)
        return rows
    if valid.device.type == "cpu" and not torch.compiler.is_compiling():
        return valid.flatten().nonzero()[:, 0]
    return torch.arange(valid.numel(), device=valid.device)
