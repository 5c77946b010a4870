"""The feature pyramid."""

import torch

from detkit.config.schema import FpnSettings
from detkit.models.necks.fpn import FPN
from detkit.structures import FeatureSpec


def test_a_hook_keeps_what_a_lateral_gave():
    fpn = FPN([FeatureSpec(4, 4), FeatureSpec(4, 8)], FpnSettings(channels=8))
    features, seen = [torch.randn(1, 4, 8, 8), torch.randn(1, 4, 4, 4)], []
    fpn.laterals[0].register_forward_hook(lambda layer, given, output: seen.append(output))
    fpn(features)
    assert torch.equal(seen[0], fpn.laterals[0](features[0]))
