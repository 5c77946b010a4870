"""Keeps a built model consistent: its parts may be wrapped or adapted, but not swapped."""

from typing import Any

import torch
from torch import nn

from detkit.errors import first_line
from detkit.models.layers.trial import trial_run
from detkit.ops.layers import Conv2d, Linear

_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


def is_plain(layer: nn.Module) -> bool:
    """Whether a layer's weight and bias say all that it does, which is not so under LoRA."""
    return type(layer) in (*_LAYERS, Conv2d, Linear)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `layer` is a linear layer that `is_plain`."""
    return isinstance(layer, nn.Linear) and is_plain(layer)


class Sealed(nn.Module):
    """A module that, once sealed, takes only replacements that fit its other parts.

    Those are a wrapper around a part, such as `torch.compile` makes, and any layer that has the
    input and output shapes of a built one. Another swap either fails with a reshape error far from
    its cause, or trains into a checkpoint whose settings no longer describe it.
    """

    def seal(self) -> None:
        """Record the present parts as those that any replacement must fit."""
        self._built = dict(self.named_children())

    def __setattr__(self, name: str, value: Any) -> None:
        built = vars(self).get("_built")
        is_part = built is not None and (isinstance(value, nn.Module) or name in built)
        if is_part and (reason := _find_mismatch(self._built.get(name), value)):
            raise self.refusal(name, reason)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        setattr(self, name, module)

    def refusal(self, name: str, reason: str = "") -> AttributeError:
        """Return the error for replacing the part `name`."""
        return AttributeError(
            f"{type(self).__name__}.{name} cannot be replaced{reason and f': {reason}'}. The "
            "anchors, the heads and the backbone are built together so that they fit, so build a "
            'new model, such as detkit.build_model(preset, {"model.anchors.aspect_ratios": '
            "[0.2, 1, 5]}, num_classes=3). model.extra_heads, model.fpn.custom and "
            "model.backbone.custom take parts of your own, and weights=CHECKPOINT keeps trained "
            "weights."
        )


class SealedDict(Sealed, nn.ModuleDict):
    """A `ModuleDict` whose entries are sealed."""


class SealedList(Sealed, nn.ModuleList):
    """A `ModuleList` whose entries are sealed."""


def _find_mismatch(built: nn.Module | None, new: Any) -> str:
    """Say why `new` cannot stand in for the `built` part; empty if it can."""
    if built is None:
        return "the model has no part of that name"
    if not isinstance(new, nn.Module):
        return f"a {type(new).__name__} is not a module"
    if new is built:
        return ""
    if isinstance(built, _LAYERS):
        return _compare_layers(built, new)
    if not any(module is built for module in new.modules()):
        return "the new module does not wrap the built one"
    used = vars(built).keys() | vars(type(built)).keys() if isinstance(built, Sealed) else ()
    if missing := sorted(n for n in used if not n.startswith("_") and not hasattr(new, n)):
        return f"the wrapper must pass on the built part's attributes, such as `{missing[0]}`"
    return ""


def _compare_layers(built: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, new: nn.Module) -> str:
    shape = (2, built.in_features) if isinstance(built, nn.Linear) else (2, built.in_channels, 6, 6)

    def output_shape(layer: nn.Module) -> list[int]:
        like = next((p for p in layer.parameters() if p.is_floating_point()), built.weight)
        with trial_run(layer):
            return list(layer(torch.zeros(shape).to(like)).shape)

    expected = output_shape(built)
    try:
        found = output_shape(new)
    except Exception as error:  # the user's layer may raise anything
        return f"the new layer fails on an input of {list(shape)} ({first_line(error)})"
    return "" if found == expected else f"the new layer gives {found} in place of {expected}"
