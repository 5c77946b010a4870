"""Finds how a backbone's layers are connected, from the autograd graph of one small image.

That works for any network, whatever its layers are called and however its `forward` is written.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detkit.models.backbones.feature_maps import as_list


class AutogradTrace:
    """Runs `network` on `image` in eval mode, and records its convolutions and BatchNorms."""

    def __init__(self, network: nn.Module, image: Tensor) -> None:
        self._convs: dict[Any, str] = {}  # names, by the grad_fn of their output
        self._norm_inputs: dict[str, Any] = {}
        self._calls: Counter[str] = Counter()
        hooks = [
            module.register_forward_hook(partial(self._record, name))
            for name, module in network.named_modules()
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
        ]
        was_training = network.training
        try:
            with torch.enable_grad():
                self.outputs = as_list(network.eval()(image))
        finally:
            network.train(was_training)
            for hook in hooks:
                hook.remove()

    def _record(self, name: str, module: nn.Module, inputs: Sequence[Tensor], out: Tensor) -> None:
        self._calls[name] += 1
        if isinstance(module, nn.Conv2d):
            self._convs[out.grad_fn] = name
        else:
            self._norm_inputs[name] = inputs[0].grad_fn

    def foldable_convs(self) -> dict[str, str]:
        """Map each BatchNorm's name to the convolution that feeds it and nothing else, if any."""
        uses = Counter(_edges(self.outputs))
        return {
            norm: conv
            for norm, node in self._norm_inputs.items()
            if (conv := self._convs.get(node))
            and uses[node] == self._calls[conv] == self._calls[norm] == 1
        }


def upstream_parameters(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters that `outputs` depend on."""
    return [node.variable for node in set(_edges(outputs)) if hasattr(node, "variable")]


def _edges(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """Yield each autograd node upstream of `outputs`, once for each use of it."""
    stack: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while stack:
        node = stack.pop()
        if node is None:
            continue
        yield node
        if node not in seen:
            seen.add(node)
            stack.extend(source for source, _ in node.next_functions)
