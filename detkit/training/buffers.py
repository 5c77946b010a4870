"""Undoes what a forward pass did to a model's buffers, such as BatchNorm's running statistics."""

import collections

import torch
from torch import Tensor, nn

from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm
from detkit.utils import torch_private


class BufferBackup:
    """A copy of the buffers that training can change. It reads nothing back from the device."""

    def __init__(self, model: nn.Module) -> None:
        frozen = {b for m in model.modules() if isinstance(m, FrozenBatchNorm) for b in m.buffers()}
        by_dtype = collections.defaultdict(list)
        for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
            is_buffer = isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter)
            if is_buffer and tensor not in frozen:
                by_dtype[tensor.dtype].append(tensor)
        self._groups: list[list[Tensor]] = list(by_dtype.values())
        self._saved: list[Tensor] = []  # flat, so that a group takes a few kernels in all

    def save(self) -> None:
        """Copy the buffers."""
        self._saved = [_flatten(group) for group in self._groups]

    @torch.no_grad()
    def restore(self, unless: Tensor | None = None) -> None:
        """Put the copy back, except where the scalar `unless` is true and the buffers are sound."""
        for group, values in zip(self._groups, self._saved, strict=False):
            if unless is not None:
                now = _flatten(group)
                values = torch.where(unless & (now.isfinite() | (now == values)).all(), now, values)
            parts = values.split([buffer.numel() for buffer in group])
            shaped = [part.view(buffer.shape) for part, buffer in zip(parts, group, strict=True)]
            torch_private.foreach_copy_(group, shaped)
        self._saved = []


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
