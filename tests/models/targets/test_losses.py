import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from detkit.errors import InputError
from detkit.models.roi_heads.box_head import SampledRoIs
from detkit.models.targets.losses import softmax_focal_loss
from tests.models.cases import make_batch, make_model, take_step


@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.5, None), (0.0, 0.9)])
def test_with_one_class_the_focal_loss_is_torchvisions(gamma, alpha):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(200, 2, generator=generator, dtype=torch.float64)
    labels = torch.randint(2, (200,), generator=generator)  # 1 is the background
    expected = sigmoid_focal_loss(
        logits[:, 0] - logits[:, 1], 1.0 - labels.double(), alpha or -1, gamma
    )
    torch.testing.assert_close(softmax_focal_loss(logits, labels, gamma, alpha), expected)


def test_certain_predictions_give_a_finite_gradient():
    logits = torch.tensor([[500.0, 0, 0], [0, 500, 0]], requires_grad=True)
    loss = softmax_focal_loss(logits, torch.tensor([0, 0]), 0.5, None)
    torch.testing.assert_close(
        loss, F.cross_entropy(logits, torch.tensor([0, 0]), reduction="none")
    )
    assert torch.autograd.grad(loss.sum(), logits)[0].isfinite().all()


EVERY_HEAD = {
    "model.cascade.enabled": True,
    "model.cascade.ious": [0.5, 0.6],
    "model.keypoint_head.enabled": True,
    "model.keypoint_head.names": ["centre"],
    "model.keypoint_head.convs": 0,
}


def losses(changes):
    images, targets = make_batch()
    centres = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2
    targets = targets._replace(keypoints=F.pad(centres, (0, 1), value=2)[:, :, None])
    return take_step(make_model(EVERY_HEAD | changes), (images, targets))[0]


WEIGHTS = {
    "rpn.objectness_loss_weight": ["rpn_objectness"],
    "rpn.box_loss_weight": ["rpn_box"],
    "box_head.class_loss_weight": ["class_1", "class_2"],
    "box_head.box_loss_weight": ["box_1", "box_2"],
    "mask_head.loss_weight": ["mask"],
    "keypoint_head.loss_weight": ["keypoint"],
}


@pytest.mark.parametrize("factor", [0, 2.5])
def test_each_term_has_a_weight_that_scales_it_alone(factor):
    plain = losses({})
    assert {f"loss_{term}" for terms in WEIGHTS.values() for term in terms} == plain.keys()
    cases = [({f"model.{key}": factor}, terms) for key, terms in WEIGHTS.items()]
    for change, terms in [
        *cases,
        ({"model.cascade.loss_weights": [1, factor]}, ["class_2", "box_2"]),
    ]:
        expected = plain | {f"loss_{term}": factor * plain[f"loss_{term}"] for term in terms}
        assert losses(change) == pytest.approx(expected) != plain


def test_the_focal_loss_replaces_the_class_loss_of_every_stage():
    plain, focal = losses({}), losses({"model.box_head.class_loss": "focal"})
    for name, value in plain.items():  # an untrained head gives each of 4 classes a quarter
        assert focal[name] == pytest.approx(value * (0.75**2 if "class" in name else 1), rel=0.05)


def test_a_cascade_needs_a_weight_for_each_stage():
    with pytest.raises(InputError, match="one value for each of 2 stages"):
        losses({"model.cascade.loss_weights": [1, 0.5, 0.25]})


def test_an_iou_aware_score_is_pulled_towards_the_boxs_iou():
    head = make_model({"model.box_head.iou_aware": True}).roi_heads.box
    targets = make_batch()[1]
    boxes = targets.boxes[:, :1].clone()
    boxes[..., 2] = torch.lerp(boxes[..., 0], boxes[..., 2], 0.75)
    logits = torch.zeros(len(boxes), 1, head.num_classes + 1, requires_grad=True)
    head.forward = lambda *_: (logits, torch.zeros(len(boxes), 1, head.num_classes, 4))
    first = torch.zeros(len(boxes), 1, dtype=torch.int64)
    losses, _ = head.roi_losses([], SampledRoIs(boxes, first, first == 0, first == 0), targets)
    losses["loss_class"].backward()
    wanted = (logits.softmax(2) - len(boxes) * logits.grad)[0, 0]
    assert wanted[[int(targets.labels[0, 0]), -1]].tolist() == pytest.approx([0.75, 0.25], abs=1e-5)
