"""Gradient checkpointing for any network: a block's inner values are worked out again in the
backward pass, and not kept.
"""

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
    """Returns the number of blocks. Their names and their weights stay as they are."""
    blocks = list(_blocks(network))
    for block in blocks:
        block.forward = functools.partial(_run, block)
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of lists that are made of several layers, unless they hold such lists too."""
    for child in module.children():
        is_member = isinstance(module, _CONTAINERS) and _is_composite(child)
        if not is_member or isinstance(child, nn.ModuleList) or any(map(_repeats, child.modules())):
            yield from _blocks(child)
        elif any(parameter.requires_grad for parameter in child.parameters()):
            yield child


def _is_composite(module: nn.Module) -> bool:
    return sum(next(child.parameters(), None) is not None for child in module.children()) > 1


def _repeats(module: nn.Module) -> bool:
    # A ModuleDict does not count: DenseNet's layers, which sit in one, share a list that grows.
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    return is_list and sum(map(_is_composite, module.children())) > 1


def _run(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    forward = functools.partial(type(block).forward, block)
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    if not torch.compiler.is_compiling():
        keywords["context_fn"] = lambda: (contextlib.nullcontext(), _keeping_statistics(block))
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


@contextlib.contextmanager
def _keeping_statistics(block: nn.Module) -> Iterator[None]:
    """Or live BatchNorm would count each batch twice."""
    kind = torch_private.BatchNormBase
    momenta = {norm: norm.momentum for norm in block.modules() if isinstance(norm, kind)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
