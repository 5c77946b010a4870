"""Gradient checkpointing for any network: block activations are recomputed in the backward pass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from detkit.utils import torch_private

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def checkpoint_blocks(network: nn.Module) -> int:
    """Checkpoint each block of `network` in place, and return the number of blocks.

    The state dict is unchanged.
    """
    blocks = list(_blocks(network))
    for block in blocks:
        block.forward = functools.partial(_checkpointed_forward, block)
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the trainable blocks: multi-layer members of containers, at the innermost level."""
    for child in module.children():
        is_member = isinstance(module, _CONTAINERS) and _is_composite(child)
        if (
            not is_member
            or isinstance(child, nn.ModuleList)
            or any(map(_is_block_list, child.modules()))
        ):
            yield from _blocks(child)
        elif any(parameter.requires_grad for parameter in child.parameters()):
            yield child


def _is_composite(module: nn.Module) -> bool:
    return sum(next(child.parameters(), None) is not None for child in module.children()) > 1


def _is_block_list(module: nn.Module) -> bool:
    # A ModuleDict does not count: DenseNet's layers, which sit in one, share a list that grows.
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    return is_list and sum(map(_is_composite, module.children())) > 1


def _checkpointed_forward(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    forward = functools.partial(type(block).forward, block)
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    if not torch.compiler.is_compiling():
        keywords["context_fn"] = lambda: (contextlib.nullcontext(), _FrozenStatistics(block))
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


class _FrozenStatistics(contextlib.AbstractContextManager[None]):
    """Freezes BatchNorm's statistics while recomputing, so that a batch updates them once.

    Each backward pass enters it anew.
    """

    def __init__(self, block: nn.Module) -> None:
        kind = torch_private.BatchNormBase
        self._norms = [norm for norm in block.modules() if isinstance(norm, kind)]

    def __enter__(self) -> None:
        self._momenta = {norm: norm.momentum for norm in self._norms}
        for norm in self._norms:
            norm.momentum = 0.0

    def __exit__(self, *_: object) -> None:
        for norm, momentum in self._momenta.items():
            norm.momentum = momentum
