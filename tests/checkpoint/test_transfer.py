"""Starting one kind of model from the weights of another."""

from detkit.checkpoint.transfer import inherited_settings, transfer_weights
from tests.checkpoint.test_restore import BOX, MASK, make_checkpoint
from tests.models.cases import make_model
from tests.models.roi_heads.test_variants import CASCADE, KEYPOINTS, VARIANTS


def started(before, after):
    checkpoint, model = make_checkpoint(before), make_model(after)
    transfer_weights(model, checkpoint.classes, checkpoint, "a.pt")
    return checkpoint.weights, model.state_dict()


def test_each_stage_of_a_cascade_starts_from_a_single_head():
    old, new = started({}, CASCADE)
    for stage in range(3):
        for layer in ("fcs.1.weight", "classes.bias"):
            assert new[f"{BOX}.stages.{stage}.{layer}"].equal(old[f"{BOX}.{layer}"])
        assert not new[f"{BOX}.stages.{stage}.deltas.bias"].any()


def test_a_single_head_starts_from_a_cascades_first_stage():
    old, new = started(CASCADE, {})
    assert new[f"{BOX}.fcs.0.weight"].equal(old[f"{BOX}.stages.0.fcs.0.weight"])


def test_outputs_that_all_classes_share_carry_over_only_to_their_like():
    shared = VARIANTS["agnostic"]
    for before, after in ((shared, shared), (shared, {}), ({}, shared)):
        old, new = started(before, after)
        for key in (f"{BOX}.deltas.bias", f"{MASK}.classes.bias"):
            assert new[key].equal(old[key]) if before == after else not new[key].any()


def test_keypoints_carry_over_by_name():
    old, new = started(KEYPOINTS, KEYPOINTS | {"model.keypoint_head.names": ["C", "new"]})
    layer = "roi_heads.branches.keypoint.points"
    assert new[f"{layer}.weight"][:, 0].equal(old[f"{layer}.weight"][:, 2])
    assert new[f"{layer}.bias"].tolist() == [old[f"{layer}.bias"][2], 0]


def test_weights_bring_a_cascade_but_never_take_a_presets_away():
    assert "model.cascade.enabled" not in inherited_settings(make_checkpoint())
    inherited = inherited_settings(make_checkpoint(CASCADE | KEYPOINTS))
    assert inherited["model.cascade.enabled"] and inherited["model.keypoint_head.channels"] == 8
