"""Adapting a backbone's first layer to other bands."""

import pytest
import torch

from detkit.checkpoint.transfer import transfer_weights
from detkit.config.schema import BackboneSettings
from detkit.models.backbones.backbone import Backbone
from tests.checkpoint.test_restore import make_checkpoint
from tests.models.cases import make_model


def bands(count):
    return {"preprocess.levels": [[0, 1]] * count}


def assert_same_on_grey(colour, adapted, channels):
    grey = torch.rand(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = colour.eval()(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(
        adapted.eval()(grey.expand(-1, channels, -1, -1)), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize(("channels", "norm"), [(2, "batch"), (8, "frozen")])
def test_an_adapted_backbone_sees_grey_as_before(name, channels, norm):
    def build(count):
        torch.manual_seed(0)
        return Backbone(BackboneSettings(name=name, pretrained=False, norm=norm), False, count)

    assert_same_on_grey(build(3), build(channels), channels)


@pytest.mark.parametrize("channels", [2, 5])
def test_a_checkpoint_of_colour_starts_a_model_of_other_bands(channels, messages):
    checkpoint, colour, adapted = make_checkpoint(), make_model(), make_model(bands(channels))
    colour.load_state_dict(checkpoint.weights)
    transfer_weights(adapted, checkpoint.classes, checkpoint, "a.pt")
    assert_same_on_grey(colour.backbone, adapted.backbone, channels)
    assert f"from 3 input channels to {channels}" in messages()
