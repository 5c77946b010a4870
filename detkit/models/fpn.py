"""The feature pyramid (Lin et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from detkit.models.conv import Conv
from detkit.models.init import init_linear
from detkit.settings import FpnSettings
from detkit.structures import FeatureSpec


class FPN(nn.Module):
    """One level for each input, and a coarser one on top that only the RPN reads."""

    def __init__(self, inputs: Sequence[FeatureSpec], settings: FpnSettings) -> None:
        super().__init__()
        channels = settings.channels

        def conv(inputs: int, kernel: int) -> nn.Conv2d:
            return init_linear(Conv(inputs, channels, kernel, settings.norm))

        self.laterals = nn.ModuleList(conv(spec.channels, 1) for spec in inputs)
        self.outputs = nn.ModuleList(conv(channels, 3) for _ in inputs)
        self.pooled = [FeatureSpec(channels, spec.stride) for spec in inputs]
        self.specs = [*self.pooled, FeatureSpec(channels, 2 * inputs[-1].stride)]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(features))):
            merged = self.laterals[index](features[index])
            if above is not None:
                factor = self.specs[index + 1].stride / self.specs[index].stride
                merged = nn.functional.interpolate(above, scale_factor=factor).add_(merged)
            levels.insert(0, self.outputs[index](merged))
            above = merged
        return [*levels, nn.functional.max_pool2d(levels[-1], kernel_size=1, stride=2)]
