"""A user's own network, from the `_target_` in `model.backbone.custom`."""

import pkgutil
from typing import Any

from torch import nn

from detkit.errors import InputError, first_line


def create_custom_network(entry: dict[str, Any]) -> nn.Module:
    """This imports the user's code, so `entry` must never come from a checkpoint alone."""
    network = _build(entry)
    where = f"model.backbone.custom: {entry['_target_']}"
    if not isinstance(network, nn.Module):
        raise InputError(f"{where} gives a {type(network).__name__}, not a torch.nn.Module.")
    if not hasattr(network, "strides") and not hasattr(network, "feature_info"):
        raise InputError(
            f"{where} needs an attribute `strides` with the stride of each map that it returns, "
            "such as [4, 8, 16, 32]."
        )
    return network


def _build(value: Any) -> Any:
    """An argument may be a `_target_` too."""
    if isinstance(value, list):
        return [_build(item) for item in value]
    if not isinstance(value, dict):
        return value
    arguments = {name: _build(item) for name, item in value.items() if name != "_target_"}
    if "_target_" not in value:
        return arguments
    where = f"model.backbone.custom: {value['_target_']}"
    try:
        make = pkgutil.resolve_name(str(value["_target_"]))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{where} cannot be imported: {first_line(error)}. "
            "Its module must be installed, or on PYTHONPATH."
        ) from error
    try:
        return make(**arguments)
    except Exception as error:
        raise InputError(f"{where} cannot be built: {first_line(error)}") from error
