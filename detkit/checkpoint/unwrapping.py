"""Reads a wrapped or adapted model's weights under the names that it was built with."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from detkit.errors import InputError, abridge
from detkit.models.layers.sealed import is_plain_linear
from detkit.models.layers.trial import trial_run
from detkit.models.rcnn import RCNN, Origin
from detkit.utils import torch_private

_PROBE_ROWS = 1024  # of an identity matrix, at a time
# PyTorch's wrappers, which compute what they wrap.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.")


def describe_behaviour(module: nn.Module) -> str:
    """Return text that differs for two modules if their code or their hyperparameters do."""
    if isinstance(module, torch_private.BatchNormBase):  # so that SyncBatchNorm may replace one
        return f"BatchNorm({module.eps})"
    options = "" if isinstance(module, nn.Dropout) else module.extra_repr()
    children = [name for name, _ in module.named_children() if name != "parametrizations"]
    forward = type(module).forward.__qualname__
    return f"{forward}({options.replace('inplace=True', '')}) of {children}"


def find_model(wrapped: nn.Module) -> tuple[RCNN, Origin]:
    """Return the one model from `build_model` inside `wrapped`, and how it was built."""
    found = [module for module in wrapped.modules() if isinstance(module, RCNN)]
    if len(found) != 1 or found[0].origin is None:
        raise InputError("This needs one model from detkit.build_model, or a wrapper around one.")
    return found[0], found[0].origin


@torch.no_grad()
def built_weights(model: RCNN, origin: Origin) -> dict[str, Tensor]:
    """Return the state dict of an unwrapped model that computes what `model` does.

    `torch.compile` passes attributes on, and a parametrisation computes its weight when it is read.
    An adapter on a linear layer, such as LoRA, is merged. Anything else is refused.
    """
    weights: dict[str, Tensor] = {}
    covered: set[Tensor] = set()  # the parameters that `weights` accounts for
    mismatched = []
    with trial_run(model):
        for key, shape in origin.shapes.items():
            path, _, name = key.rpartition(".")
            try:
                layer = model.get_submodule(path)
            except AttributeError:
                mismatched.append(key)
                continue
            if path in origin.linear_layers and not is_plain_linear(layer):
                if key not in weights:
                    weights |= _merge_linear(layer, path, origin)
                covered.update(layer.parameters())
            elif isinstance(value := getattr(layer, name, None), Tensor):
                weights[key] = value
                covered.add(value)
                if parametrize.is_parametrized(layer, name):
                    covered.update(layer.get_submodule(f"parametrizations.{name}").parameters())
            if key not in weights or weights[key].shape != shape:
                mismatched.append(key)
    mismatched += [key for key, value in model.named_parameters() if value not in covered]
    if mismatched:
        raise InputError(
            f"The model's settings no longer describe these weights: {abridge(mismatched)}. Merge "
            "adapters first, as peft's merge_and_unload() does. A part of your own can be saved "
            "if it is built from model.extra_heads, model.fpn.custom or model.backbone.custom."
        )
    if changed := list(_changed_modules(model, "", origin)):
        raise InputError(
            f"These modules no longer compute what they were built to: {abridge(changed)}. A "
            "checkpoint holds settings and weights alone, so it would open as another model. Make "
            "the change in model.backbone.custom, model.fpn.custom or model.extra_heads."
        )
    return weights


def _changed_modules(module: nn.Module, path: str, origin: Origin) -> Iterator[str]:
    """Yield the paths of the outermost modules whose behaviour is not the built one."""
    if path in origin.linear_layers:  # measured by `_merge_linear`
        return
    while type(module).forward.__module__.startswith(_WRAPPERS) or _is_compiled(module):
        module = next(module.children())
    if describe_behaviour(module) != origin.behaviours.get(path):
        yield path
        return
    for name, child in module.named_children():
        if name != "parametrizations":
            yield from _changed_modules(child, f"{path}.{name}".lstrip("."), origin)


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def _merge_linear(layer: nn.Module, path: str, origin: Origin) -> dict[str, Tensor]:
    """Measure the weight and bias that `layer` amounts to, and check that it is linear."""
    inputs = origin.shapes[f"{path}.weight"][1]
    like = next(p for p in layer.parameters() if p.is_floating_point())
    with torch.autocast(like.device.type, enabled=False):
        bias = layer(like.new_zeros(1, inputs))[0]
        units = torch.arange(inputs, device=like.device).split(_PROBE_ROWS)
        columns = [layer(nn.functional.one_hot(own, inputs).to(like)) - bias for own in units]
        merged = {f"{path}.weight": torch.cat(columns).T.contiguous()}
        if f"{path}.bias" in origin.shapes:
            merged[f"{path}.bias"] = bias
        x = torch.randn(8, inputs, generator=torch.Generator().manual_seed(0)).to(like)
        expected, found = layer(x), nn.functional.linear(x, *merged.values())
    tolerance = max(2e-3, 8 * torch.finfo(like.dtype).eps)  # TF32 rounds to about 1e-3
    if not (found - expected).abs().max() <= tolerance * expected.abs().max():
        raise InputError(
            f"{path} was built as a linear layer, and what replaced it is not linear, so a "
            "checkpoint cannot hold it."
        )
    return merged
