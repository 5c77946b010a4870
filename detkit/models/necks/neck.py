"""The base class of necks."""

from torch import nn

from detkit.structures import FeatureSpec


class Neck(nn.Module):
    """Maps the backbone's feature maps to one map for each of `specs`, finest first."""

    specs: list[FeatureSpec]  # the levels that anchors sit on
    pooled: list[FeatureSpec]  # the first of them, which the RoI heads read
