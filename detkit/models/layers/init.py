"""The three ways in which new layers start, each with a zero bias."""

from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


def init_xavier(layer: Layer) -> Layer:
    """Keeps the variance of its input."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    return _zero_bias(layer)


def init_kaiming(layer: Layer) -> Layer:
    """Keeps the variance of the gradient through a ReLU."""
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return _zero_bias(layer)


def init_normal(layer: Layer, std: float) -> Layer:
    """For outputs, so that the first predictions are neutral."""
    nn.init.normal_(layer.weight, std=std)
    return _zero_bias(layer)


def _zero_bias(layer: Layer) -> Layer:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
