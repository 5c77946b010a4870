"""The base class of necks."""

from torch import nn

from detkit.structures import FeatureSpec


class Neck(nn.Module):
    """Maps the backbone's feature maps to one map for each of `specs`, finest first."""

    specs: list[FeatureSpec]  # all pyramid levels, each of which has anchors
    pooled: list[FeatureSpec]  # the leading levels, from which the RoI heads pool
