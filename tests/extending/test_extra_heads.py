"""Extra heads inside the model: what they are handed, and which mistakes are refused."""

import copy
import functools
import math

import pytest
import torch

from detkit.errors import InputError
from detkit.ops import fast_paths
from detkit.ops.boxes import box_iou
from detkit.structures import Detections
from detkit.training.step import TrainStep
from tests.extending.parts import entry
from tests.models import test_cuda_step as cuda
from tests.models.cases import make_batch, make_model, take_step
from tests.models.test_cuda_step import meta_as_a_card  # noqa: F401

TABLE = {"weight": None, "tint": ["warm", "cool", "grey"]}
ECHO = {"model.extra_heads": {"echo": entry("Echo")}, "model.attributes": TABLE}
TINT = {"model.extra_heads": {"tint": entry("Tint")}, "model.attributes": TABLE}


def with_attributes(targets):
    """An object's weight is its box's left edge; its tint is its label, and unknown for label 2."""
    tint = torch.where(targets.labels == 2, math.nan, targets.labels)
    return targets._replace(attributes=torch.stack([targets.boxes[..., 0], tint], 2))


def batch(*counts):
    images, targets = make_batch(counts or (4, 3))
    return images, with_attributes(targets)


def test_a_head_is_handed_its_sizes_and_each_rois_own_object():
    model, (images, targets) = make_model(ECHO | {"model.box_head.samples": 64}), batch()
    head = model.roi_heads.branches["extra_echo"].head
    assert head.given == ([(8, 4), (8, 8), (8, 16), (8, 32)], 3, TABLE)
    assert {"loss_square", "loss_size"} < take_step(model, (images, targets))[0].keys()
    rois, matched = head.seen
    assert rois.valid.all() and len(rois.valid) >= 7
    assert (box_iou(rois.boxes, matched.boxes).diagonal() >= 0.5).all()
    weight, is_weighed = matched.attribute("weight")
    assert torch.equal(weight, matched.boxes[:, 0]) and is_weighed.all()
    tint, labelled = matched.attribute("tint")
    assert torch.equal(labelled, rois.labels != 2) and 0 < labelled.sum() < len(labelled)
    assert torch.equal(tint, rois.labels * labelled)
    masks, has_mask = matched.masks(56)
    row = int((rois.boxes == targets.boxes[0, 0]).all(1).nonzero())  # objects are RoIs too
    torch.testing.assert_close(masks[row], targets.masks[0, 0] / 255, atol=1e-3, rtol=0)
    assert has_mask.all()


@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (3, 2)])
def test_a_head_with_batch_norm_trains_on_any_number_of_objects(counts):
    losses, _ = take_step(make_model(TINT | {"model.box_head.samples": 4}), batch(*counts))
    assert losses["loss_tint"] == 0 if counts == (0, 0) else losses["loss_tint"] >= 0


def test_a_row_budget_and_a_shared_gradient_change_nothing(monkeypatch):
    model = make_model(ECHO | {"model.mask_head.enabled": False}).double()
    images, targets = batch()
    targets = targets._replace(boxes=targets.boxes.double())
    expected = copy.deepcopy(take_step(model, (images, targets)))
    monkeypatch.setattr(fast_paths, "is_enabled", lambda device: True)
    torch.manual_seed(0)
    model.zero_grad()
    losses = model.losses(images, targets, torch.arange(8))
    assert losses.pop("foreground_rois") <= 8
    sum(losses.values()).backward()
    assert {k: v.item() for k, v in losses.items()} == pytest.approx(expected[0])
    torch.testing.assert_close({k: p.grad for k, p in model.named_parameters()}, expected[1])


@pytest.mark.parametrize("threshold", [0.0, 0.999])
@torch.no_grad()
def test_outputs_follow_their_detections(threshold):
    limits = {"model.detections.score_threshold": threshold, "model.detections.limit": 200}
    found = make_model(ECHO | limits).eval().predict(batch()[0])
    boxes, _, labels, valid, _, _ = found  # as released
    assert valid.any() == (threshold == 0) and not valid.all()
    assert torch.equal(found.extras["score"], boxes[..., 2] - boxes[..., 0])
    assert torch.equal(found.extras["size"], (labels + 1) * valid)
    assert found.extras["wide"].dtype == torch.int64
    assert found.extras["map"].shape == (2, 200, 6, 6)
    assert found._replace(scores=None).extras is found.extras and not Detections(*found).extras


@pytest.mark.parametrize(("weight", "factors"), [(3, (3, 3)), ({"size": 0.5}, (1, 0.5))])
def test_loss_weights(weight, factors):
    plain, _ = take_step(make_model(ECHO), batch())
    heads = {"model.extra_heads": {"echo": entry("Echo", loss_weight=weight)}}
    scaled = zip(("loss_square", "loss_size"), factors, strict=True)
    expected = plain | {name: plain[name] * factor for name, factor in scaled}
    assert take_step(make_model(ECHO | heads), batch())[0] == pytest.approx(expected)


def test_the_order_of_the_heads_in_the_config_does_not_matter():
    heads = {"b": entry("Tint"), "a": entry("Echo")}
    first, second = (
        make_model(TINT | {"model.extra_heads": dict(order(heads.items()))})
        for order in (list, reversed)
    )
    assert list(first.state_dict()) == list(second.state_dict())


@pytest.mark.parametrize(
    ("heads", "words"),
    [
        ([entry("Tint")], "give each head a name"),
        (entry("Tint"), "give each head a name"),
        ({"a.b": entry("Tint")}, "only letters"),
        ({"a": {"width": 3}}, "a needs a _target_"),
        ({"a": entry("Nothing")}, "cannot be imported"),
        ({"a": {"_target_": "fractions.Fraction"}}, "not a torch.nn.Module"),
        ({"a": {"_target_": "torch.nn.ReLU"}}, "no attribute 'losses'"),
        ({"a": entry("Tint", depth=3)}, "unexpected keyword argument 'depth'"),
        ({"a": entry("Tint", specs=[[3, 4]])}, "'specs' cannot be set"),
        ({"a": entry("Tint", attribute="tnit")}, r"'tnit' \(parts.py, line.* has: weight, tint"),
        ({"a": entry("Tint", attribute="weight")}, "are numbers, and have no list of values"),
        ({"a": entry("Keywords")}, "only to a constructor that names it"),
        ({"a": entry("Tint", loss_weight=-1)}, "loss_weight is a number"),
        ({"a": entry("Tint", loss_weight={"b": 1})}, "names loss_b, but .* loss_a"),
        ({"a": entry("Faulty", fault="attribute")}, "no attribute 'tnit'"),
        ({"a": entry("Faulty", fault="reduced")}, 'reduction="none"'),
        ({"a": entry("Faulty", fault="vector")}, "not a scalar"),
        ({"a": entry("Faulty", fault="rows")}, "without a row for each RoI"),
        ({"a": entry("Faulty", fault="list")}, "a tensor or a dict"),
        ({"a": entry("Faulty", fault="taken")}, "already gives 'loss_mask'"),
        ({"a": entry("Tint"), "b": entry("Tint")}, "already gives 'tint'"),
    ],
)
def test_a_mistake_is_named_when_the_model_is_built(heads, words):
    with pytest.raises(InputError, match=f"model.extra_heads.*{words}"):
        make_model(TINT | {"model.extra_heads": heads})


def test_the_fine_heads_loss_names_are_free_without_it():
    keys = TINT | {"model.extra_heads": {"mask_score": entry("Tint")}}
    assert "extra_mask_score" in make_model(keys).roi_heads.branches
    with pytest.raises(InputError, match="already gives 'loss_mask_score'"):
        make_model(keys | {"model.mask_head.scoring": True})


def test_a_loss_name_that_clashes_only_in_training_is_refused():
    model = make_model({"model.extra_heads": {"a": entry("Faulty", fault="taken in training")}})
    with pytest.raises(InputError, match="two heads give 'loss_box'"):
        model.train().losses(*make_batch())


def test_users_modules_keep_the_default_memory_layout():
    own = {"model.extra_heads": {"a": entry("Viewing")}, "model.fpn.custom": entry("Viewing")}
    model = make_model(own | {"model.fpn.channels": 16, "model.anchors.sizes": [[16]] * 4})
    assert model.losses(*make_batch())["loss_a"].isfinite()


def micro_batch():
    own = cuda.make_part()
    return own._replace(targets=with_attributes(own.targets))


def test_a_step_with_a_head_never_waits_for_the_device(request):
    model, settings = cuda.make_model(TINT)
    request.getfixturevalue("meta_as_a_card")
    step, parts = TrainStep(model.to(cuda.META).train(), settings, cuda.META), [micro_batch()]
    with cuda.NoStalls():
        assert step(parts, lr=0.01)["loss_tint"].is_meta


@pytest.mark.slow
def test_a_step_with_a_head_compiles_as_one_graph(monkeypatch):
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", whole)
    torch.compiler.reset()
    model, settings = cuda.make_model(TINT | {"train.compile": True})
    assert TrainStep(model, settings, cuda.CPU)([micro_batch()], 0.0)["loss_tint"] > 0
