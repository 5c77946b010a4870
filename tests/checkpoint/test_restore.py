import pytest
import torch

from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.checkpoint.restore import prediction_settings, restore_model
from detkit.checkpoint.transfer import transfer_weights
from detkit.config import schema
from detkit.config.schema import Trait, flatten, is_under
from detkit.errors import InputError
from detkit.structures import Category
from tests.models.cases import LIVE_NORMS, make_batch, make_model, make_settings

BOX, MASK = "roi_heads.box", "roi_heads.branches.mask"
CLASS_SIZED = (f"{BOX}.classes", f"{BOX}.deltas", f"{MASK}.classes")


def table(*names):
    return [Category(id, name) for id, name in enumerate(names, start=1)]


def make_checkpoint(overrides=None):
    weights = make_model(overrides, seed=1).state_dict()
    for value in weights.values():
        if value.is_floating_point():
            value += 0.01 * torch.rand(value.shape)  # so that no two biases are equal
    settings = describe_model(make_settings(overrides))
    return Checkpoint(settings, table("cat", "Traffic light", "dog"), dict(weights))


def test_a_checkpoint_alone_rebuilds_its_model():
    overrides = LIVE_NORMS | {
        "model.anchors.aspect_ratios": [0.2, 5],
        "preprocess.pixel_std": [1] * 3,
    }
    checkpoint, model = make_checkpoint(overrides), make_model(overrides).eval()
    model.load_state_dict(checkpoint.weights)
    restored = restore_model(checkpoint, prediction_settings(checkpoint, "a.pt", {}), "a.pt")
    images, _ = make_batch()
    assert model.predict(images).valid.any()
    torch.testing.assert_close(restored.predict(images), model.predict(images))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (f"{BOX}.classes.bias", None, "is missing"),
        (f"{BOX}.classes.bias", torch.zeros(9), r"is \[9\], not \[4\]"),
        (f"{BOX}.classes.bias", "text", r"is \[\], not \[4\]"),
        ("extra.weight", torch.zeros(1), "is unexpected"),
    ],
)
def test_no_layer_is_ever_left_at_random(key, value, words):
    checkpoint = make_checkpoint()
    checkpoint.weights[key] = value
    if value is None:
        del checkpoint.weights[key]
    with pytest.raises(InputError, match=rf"a\.pt .*{key} {words}"):
        restore_model(checkpoint, make_settings(), "a.pt")


def test_prediction_may_change_only_what_the_weights_do_not_depend_on():
    checkpoint = make_checkpoint()
    overrides = {
        "model.detections.limit": 7,
        "model.fpn.channels": 8,
        "model.anchors.sizes": "auto",
    }
    assert prediction_settings(checkpoint, "a.pt", overrides).model.detections.limit == 7
    with pytest.raises(InputError, match=r"aspect_ratios=\[1,2,3\] cannot be set.*weights=a\.pt"):
        prediction_settings(checkpoint, "a.pt", {"model.anchors.aspect_ratios": [1, 2, 3]})


def test_only_class_sized_layers_are_reset_and_same_names_carry_over(messages):
    checkpoint, model = make_checkpoint(), make_model(classes=4)
    fresh, old = make_model(classes=4).state_dict(), checkpoint.weights
    transfer_weights(model, table("dog", "fig", "date", "traffic_light"), checkpoint, "a.pt")
    for key, value in model.state_dict().items():
        if not is_under(key, CLASS_SIZED):
            assert value.equal(old[key]), key
            continue
        rows = 4 if ".deltas." in key else 1
        expected = [old[key][2 * rows : 3 * rows], fresh[key][rows : 3 * rows]]
        expected += [old[key][rows : 2 * rows], old[key][3 * rows :]]  # and the background's
        assert value.equal(torch.cat(expected)), key
    assert "2 of 4 classes carry over from a.pt: dog, traffic_light" in messages()


def test_as_many_classes_with_other_names_start_afresh():
    model, fresh = make_model(), make_model().state_dict()
    transfer_weights(model, table("a", "b", "c"), make_checkpoint(), "a.pt")
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            assert value.equal(fresh[key]) == is_under(key, CLASS_SIZED), key


@pytest.mark.parametrize(
    "change",
    [
        {"model.box_head.fc_width": 8},
        {"model.fpn.norm": "frozen"},
        {"model.rpn.convs": 2},
        {"model.mask_head.convs": 0},
        {"model.backbone.name": "resnet10t"},
    ],
)
def test_any_other_mismatch_is_an_error(change):
    with pytest.raises(InputError, match=r"a\.pt do not fit"):
        transfer_weights(make_model(change), table("a", "b", "c"), make_checkpoint(), "a.pt")


@pytest.mark.parametrize(
    ("stored", "overrides", "note"),
    [
        ({"model.mask_head.enabled": False}, {}, "mask head is initialised at random"),
        ({}, {"model.mask_head.enabled": False}, "mask head is not needed"),
        ({}, {"model.anchors.aspect_ratios": [1]}, "RPN's output layers are initialised at random"),
    ],
)
def test_a_part_that_only_one_side_has_is_announced(stored, overrides, note, messages):
    checkpoint, model = make_checkpoint(stored), make_model(overrides)
    transfer_weights(model, checkpoint.classes, checkpoint, "a.pt")
    assert note in messages()
    assert model.rpn.head.convs[0].weight.equal(checkpoint.weights["rpn.head.convs.0.weight"])


def test_every_count_that_shapes_the_weights_is_taken_over():
    """Fails for a new width or depth that is not declared `Inherited`."""
    base = {"model.box_head.convs": 1}

    def shapes(overrides):
        return {k: v.shape for k, v in make_model(base | overrides).state_dict().items()}

    before = shapes({})
    for key, value in flatten(make_settings(base).model, "model.").items():
        if type(value) is int and not schema.has_trait(key, Trait.INHERITED):
            assert shapes({key: value + 1}) == before, key
