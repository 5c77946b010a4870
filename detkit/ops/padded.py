"""Row selection in padded batches, in forms that can be compiled and exported."""

from typing import cast

import torch
from torch import Tensor

from detkit.ops import fast_paths
from detkit.utils import torch_private


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Gather `rows` [B, R] from each image's `values` [B, N, D], giving [B, R, D]."""
    return values.gather(1, rows[:, :, None].expand(-1, -1, values.shape[2]))


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Return whether `torch.export` is tracing.

    The call is kept out of the trace, because inside `torch.compile` PyTorch 2.11 always says yes.
    """
    return torch.compiler.is_exporting()


def is_exporting_onnx() -> bool:
    """Return whether the ONNX exporter is tracing."""
    return is_exporting() and torch.onnx.is_in_onnx_export()


def at_most(count: int, size: int) -> int:
    """Return `min(count, size)` for a `size` that may be symbolic.

    `sym_min` is used only in export, because PyTorch 2.11 cannot compile it on two plain ints.
    """
    return cast(int, torch.sym_min(count, size)) if is_exporting() else min(count, size)


def stable_topk(scores: Tensor, count: int) -> Tensor:
    """Return the indices [B, count] of the highest `scores` [B, N]; ties go to the earlier row.

    A uniform background gives thousands of ties, which `topk` breaks differently on each runtime.
    """
    if is_exporting_onnx():  # whose TopK is stable by its standard, if not in OpenVINO
        return scores.topk(count).indices
    if scores.dtype == torch.float64 or fast_paths.is_enabled(scores.device):
        return scores.argsort(dim=1, descending=True, stable=True).narrow(1, 0, count)
    bits = scores.detach().float().view(torch.int32)
    rank = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # a float is a sign and a magnitude
    keys = rank.long() * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices


def sample_rows(valid: Tensor, slots: Tensor) -> Tensor:
    """Sample S distinct indices into the flattened `valid` [B, R]: valid first, in random order.

    `slots` is `arange(S)`: as a tensor's length, S can change without a recompilation.
    """
    noise = torch.rand(valid.numel(), device=valid.device, dtype=torch.float32)
    return torch.where(valid.flatten(), noise, -1).argsort(descending=True)[slots]


def pack_rows(valid: Tensor) -> Tensor:
    """Return the indices into the flattened `valid` [B, R] on which an expensive head should run.

    On the CPU these are exactly the valid rows. Elsewhere they are all rows, because counting would
    synchronise the device or put a data-dependent size into a compiled graph. An exported graph
    takes the valid rows and always the first, because runtimes mishandle empty tensors.
    """
    if is_exporting():
        is_first = torch.arange(valid.numel(), device=valid.device) == 0
        rows = (valid.flatten() | is_first).nonzero()[:, 0]
        torch_private.assume(rows.shape[0] > 0)
        return rows
    if valid.device.type == "cpu" and not torch.compiler.is_compiling():
        return valid.flatten().nonzero()[:, 0]
    return torch.arange(valid.numel(), device=valid.device)
