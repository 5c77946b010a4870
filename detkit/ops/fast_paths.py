"""The switch for the GPU's fast paths: forms of the same arithmetic with fewer launches and copies.

A kind of device gets them once `engine.fast_path_check` has seen them give the plain results on it.
Meta tensors always do, so that tests can count a GPU's work without one.
"""

import torch

_device_types = {"meta"}


@torch.compiler.assume_constant_result
def are_on(device: torch.device) -> bool:
    return device.type in _device_types and not torch.compiler.is_exporting()


def switch(device: torch.device, on: bool) -> None:
    if on:
        _device_types.add(device.type)
    else:
        _device_types.discard(device.type)
