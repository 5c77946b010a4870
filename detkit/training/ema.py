"""An exponential moving average of a model's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from detkit.ops import fast_paths
from detkit.utils import torch_private
from detkit.utils.devices import send_scalars

Model = TypeVar("Model", bound=nn.Module)


class ModelEMA(Generic[Model]):
    """Keeps an exponential moving average of a model's weights in `self.model`.

    Unlike PyTorch's `AveragedModel`, it reads nothing back from the device.
    """

    def __init__(self, model: Model, decay: float) -> None:
        self.model = copy.deepcopy(model).eval()
        self._decay = decay
        self._averaged, self._source = _trained_tensors(self.model), _trained_tensors(model)
        self._original = model

    @torch.no_grad()
    def update(self, step: int, was_taken: Tensor | bool = True) -> None:
        """Move the average towards the model's current weights, unless the step was skipped."""
        # The decay warms up, or a short run's average would stay near its initial weights.
        decay = min(self._decay, (1 + step) / (10 + step))
        device = self._averaged[0].device
        if device.type == "cpu" and not fast_paths.is_enabled(device):
            torch_private.foreach_lerp_(self._averaged, self._source, (1 - decay) * bool(was_taken))
            return
        # The same lerp with its weight as a tensor, so that every step launches the same kernels.
        changes = torch_private.foreach_sub(self._source, self._averaged)
        torch_private.foreach_mul_(changes, send_scalars([1 - decay], device)[0] * was_taken)
        torch_private.foreach_add_(self._averaged, changes)

    def current(self) -> Model:
        """Return the average, with the model's present values of all that is not averaged."""
        ours, averaged = self.model.state_dict(keep_vars=True), set(self._averaged)
        others = {k: v for k, v in self._original.state_dict().items() if ours[k] not in averaged}
        self.model.load_state_dict(others, strict=False)
        return self.model


def _trained_tensors(model: nn.Module) -> list[Tensor]:
    """Return the tensors that training changes: trainable parameters and BatchNorm statistics."""
    tensors: list[Tensor] = [
        parameter for parameter in model.parameters() if parameter.requires_grad
    ]
    for module in model.modules():
        if isinstance(module, torch_private.BatchNormBase):
            tensors += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
    return tensors
