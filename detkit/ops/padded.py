"""Indexing of padded batches."""

import torch
from torch import Tensor


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """[B, R, D]: the `rows` [B, R] of each image's `values` [B, N, D]."""
    return values.gather(1, rows[:, :, None].expand(-1, -1, values.shape[2]))


def pack_rows(valid: Tensor) -> Tensor:
    """The flat rows of `valid` [B, R] on which an expensive head should run.

    On the CPU these are exactly the valid ones. Elsewhere counting them would stall the device
    or put a data-dependent size into a traced graph, so they are all rows.
    """
    if valid.device.type == "cpu" and not torch.compiler.is_compiling():
        return valid.flatten().nonzero()[:, 0]
    return torch.arange(valid.numel(), device=valid.device)
