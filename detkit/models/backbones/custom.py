"""Builds a custom backbone from the `_target_` in `model.backbone.custom`."""

from typing import Any

from torch import nn

from detkit.config.user_code import instantiate
from detkit.errors import InputError


def create_custom_network(entry: dict[str, Any]) -> nn.Module:
    """Build the user's network, and check that it declares its strides."""
    network = instantiate(entry, "model.backbone.custom")
    where = f"model.backbone.custom: {entry['_target_']}"
    if not isinstance(network, nn.Module):
        raise InputError(f"{where} gives a {type(network).__name__}, not a torch.nn.Module.")
    if not hasattr(network, "strides") and not hasattr(network, "feature_info"):
        raise InputError(
            f"{where} needs an attribute `strides` with the stride of each map that it returns, "
            "such as [4, 8, 16, 32]."
        )
    return network
