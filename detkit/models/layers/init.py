"""Weight initialisation for new layers. Each function zeroes the bias and returns the layer."""

from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


def init_xavier(layer: Layer) -> Layer:
    """Initialise as Caffe2's XavierFill does, which preserves the variance of the input."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    return _zero_bias(layer)


def init_kaiming(layer: Layer) -> Layer:
    """Initialise with Kaiming normal (fan-out), which keeps gradient variance through a ReLU."""
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return _zero_bias(layer)


def init_normal(layer: Layer, std: float) -> Layer:
    """Initialise from a normal distribution; for output layers, whose predictions start neutral."""
    nn.init.normal_(layer.weight, std=std)
    return _zero_bias(layer)


def _zero_bias(layer: Layer) -> Layer:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
