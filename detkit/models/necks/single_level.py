"""The identity neck, for models without a feature pyramid, such as C4."""

from collections.abc import Sequence

from torch import Tensor

from detkit.models.necks.neck import Neck
from detkit.structures import FeatureSpec


class SingleLevel(Neck):
    """Passes the backbone's last feature map unchanged to the RPN and the RoI heads."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.specs = self.pooled = [spec]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [features[-1]]
