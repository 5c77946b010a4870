"""What stands between the backbone and the heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from detkit.models.fpn import FPN
from detkit.models.simple_pyramid import SimplePyramid
from detkit.settings import FpnSettings
from detkit.structures import FeatureSpec


class SingleLevel(nn.Module):
    """No pyramid: the RPN and the heads read the backbone's map as it is."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.specs = self.pooled = [spec]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [features[-1]]


# Anchors sit on the levels in `specs`, and the RoI heads read those in `pooled`.
Neck = FPN | SimplePyramid | SingleLevel


def build_neck(inputs: Sequence[FeatureSpec], settings: FpnSettings) -> Neck:
    if not settings.enabled:
        return SingleLevel(inputs[-1])
    return FPN(inputs, settings) if len(inputs) > 1 else SimplePyramid(inputs[0], settings)
