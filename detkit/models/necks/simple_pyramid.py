"""ViTDet's simple feature pyramid (Li et al., 2022): every level comes from one map."""

from collections.abc import Sequence

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from detkit.config.schema import FpnSettings
from detkit.models.layers.conv import Conv
from detkit.models.layers.init import init_xavier
from detkit.models.necks.neck import Neck
from detkit.structures import FeatureSpec

_STRIDES = (4, 8, 16, 32)


class SimplePyramid(Neck):
    """Resamples one feature map, of any stride, to the levels of a ResNet's FPN."""

    def __init__(self, source: FeatureSpec, settings: FpnSettings) -> None:
        super().__init__()
        self.levels = nn.ModuleList(_level(source, stride, settings) for stride in _STRIDES)
        self.pooled = [FeatureSpec(settings.channels, stride) for stride in _STRIDES]
        self.specs = [*self.pooled, FeatureSpec(settings.channels, 2 * _STRIDES[-1])]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels = [level(features[0]) for level in self.levels]
        return [*levels, nn.functional.max_pool2d(levels[-1], kernel_size=1, stride=2)]


def _level(source: FeatureSpec, target_stride: int, settings: FpnSettings) -> nn.Sequential:
    """Return the layers that resample `source` to one pyramid level."""
    (channels, stride), layers = source, nn.Sequential()
    if stride < target_stride:
        layers.append(nn.MaxPool2d(target_stride // stride))
    while stride > target_stride:
        narrower = (channels + 1) // 2
        layers.append(nn.ConvTranspose2d(channels, narrower, 2, stride=2))
        channels, stride = narrower, stride // 2
        if stride > target_stride:
            layers.extend([LayerNorm2d(channels), nn.GELU()])
    layers.append(init_xavier(Conv(channels, settings.channels, 1, settings.norm)))
    return layers.append(init_xavier(Conv(settings.channels, settings.channels, 3, settings.norm)))
