"""The ways in which torchvision's model is timed: as its tutorial runs it, and at its best."""

import copy
from typing import Any, NamedTuple

import torch

from detkit.utils.devices import cpu_has_bf16


class Baseline(NamedTuple):
    """torchvision's Mask R-CNN, and the dtype of the autocast that it runs under."""

    model: Any
    dtype: torch.dtype


def make_baselines(
    model: Any, dtype: torch.dtype, device: torch.device, compiled: bool
) -> dict[str, Baseline]:
    """Return the baselines by name. The first is `model` itself, in detkit's `dtype`."""
    name = "torchvision, channels last"
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    baselines = {"torchvision": Baseline(model, dtype), name: Baseline(last, dtype)}
    if device.type == "cpu" and dtype != torch.float32:
        baselines["torchvision, fp32"] = Baseline(model, torch.float32)
    elif device.type == "cpu" and cpu_has_bf16():
        name += ", bf16"
        baselines[name] = Baseline(last, torch.bfloat16)
    if compiled:
        baselines[f"{name}, compiled"] = Baseline(_compile(last), baselines[name].dtype)
    return baselines


def _compile(model: Any) -> Any:
    """Return a copy with its layers compiled. The code between them branches on the data."""
    model = copy.deepcopy(model)
    heads = model.roi_heads
    for part in (model.backbone, model.rpn.head, heads.box_head, heads.mask_head):
        part.compile()
    heads.mask_predictor.compile()
    return model
