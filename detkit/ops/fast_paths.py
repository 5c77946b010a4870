"""The switch for the GPU fast paths: the same arithmetic with fewer kernel launches and copies.

They are enabled for a device type once `training.fast_path_check` has verified that they match the
plain paths on it. Meta tensors always use them, so that tests can count a GPU's work without one.
"""

import torch

_device_types = {"meta"}


@torch.compiler.assume_constant_result
def is_enabled(device: torch.device) -> bool:
    """Return whether the fast paths are enabled for `device`. They are off during export."""
    return device.type in _device_types and not torch.compiler.is_exporting()


def set_enabled(device: torch.device, on: bool) -> None:
    """Enable or disable the fast paths for every device of this type."""
    if on:
        _device_types.add(device.type)
    else:
        _device_types.discard(device.type)
