"""What stands between the backbone and the heads."""

from collections.abc import Sequence

from torch import Tensor

from detkit.models.necks.neck import Neck
from detkit.structures import FeatureSpec


class SingleLevel(Neck):
    """No pyramid: the RPN and the heads read the backbone's map as it is."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.specs = self.pooled = [spec]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [features[-1]]
