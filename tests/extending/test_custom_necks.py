import pytest
import torch

import detkit
from detkit.errors import InputError
from tests.extending.parts import entry
from tests.models.cases import SMALL, make_batch, take_step


def build(neck, **changes):
    return detkit.build_model(
        "quickstart",
        SMALL | {"model.anchors.sizes": "auto", "model.fpn.custom": neck} | changes,
        num_classes=3,
    )


@pytest.mark.parametrize(
    ("arguments", "strides", "pooled"),
    [
        ({}, [4, 8, 16, 32], 4),
        ({"first": 1, "extra": 2}, [8, 16, 32, 64, 128], 3),
        ({"first": 3}, [32], 1),
    ],
)
def test_the_anchors_and_heads_fit_the_necks_levels(arguments, strides, pooled):
    frozen = {"model.backbone.frozen_stages": 0, "model.fpn.channels": 12}
    model = build(entry("Neck", **arguments), **frozen)
    assert model.neck.specs == [(12, stride) for stride in strides]
    assert list(model.rpn.anchor_generator.strides) == strides
    assert len(model.roi_heads.box.pooler.scales) == pooled
    take_step(model, make_batch())
    with torch.no_grad():
        assert model.eval().predict(make_batch()[0]).valid.any()


@pytest.mark.parametrize(
    ("neck", "words"),
    [
        (entry("Neck", fault="channels"), r"have \[8, 9, 10, 11\] channels"),
        (entry("Neck", fault="order"), "finest first"),
        (entry("Neck", fault="cropped"), r"map of \[1, 8, 63, 128\]"),
        (entry("Neck", channels=4), "'channels' cannot be set"),
        ({"_target_": "torch.nn.ReLU"}, "cannot be a neck"),
        ({"_target_": "fractions.Fraction"}, "not a torch.nn.Module"),
        ({"width": 3}, "needs a _target_"),
    ],
)
def test_a_neck_that_cannot_fit_is_refused(neck, words):
    with pytest.raises(InputError, match=f"model.fpn.*{words}"):
        build(neck)


def test_typed_anchors_must_fit_the_neck():
    with pytest.raises(InputError, match=r"has 5 lists, but the pyramid has 4 levels"):
        build(entry("Neck"), **{"model.anchors.sizes": SMALL["model.anchors.sizes"]})


def test_a_c4_model_has_no_neck_to_replace():
    with pytest.raises(InputError, match="leave custom out"):
        build(entry("Neck"), **{"model.fpn.enabled": False})
