"""Padded rows and pixels must never change a result."""

import copy

import pytest
import torch
from torch import nn

from detkit.models.layers.conv import PaddedBatchNorm
from detkit.models.roi_heads import mask_head
from detkit.models.targets.box_coder import BoxCoder
from detkit.structures import Images, Proposals
from tests.models.cases import LIVE_NORMS, make_batch, make_model, take_step


@pytest.mark.parametrize("filling", [float("nan"), 1e30, 20.0])
def test_padded_objects_may_hold_anything(filling):
    model, (images, targets) = make_model(), make_batch(rows=5)
    before = copy.deepcopy(take_step(model, (images, targets)))
    padded = ~targets.valid
    targets.boxes[padded] = torch.tensor([0, 0, filling, filling])
    targets.labels[padded], targets.masks[padded] = 999, 255
    torch.testing.assert_close(take_step(model, (images, targets)), before, rtol=0, atol=0)


def test_padded_pixels_may_hold_anything():
    model, (images, _) = make_model().eval(), make_batch()
    other = images.pixels.clone()
    other[1, :, -7:], other[1, :, :, -7:] = 255, 3
    torch.testing.assert_close(model.predict(Images(other, images.sizes)), model.predict(images))


def test_floats_are_refused_as_pixels():
    images, _ = make_batch()
    with pytest.raises(ValueError, match="uint8"):
        make_model().predict(images._replace(pixels=images.pixels / 255))


@pytest.mark.parametrize("beta", [0, 0.5])
def test_an_empty_box_gives_no_nan_at_weight_zero(beta):
    references = torch.tensor([[0.0, 0, 10, 10], [0, 0, 0, 0]])
    boxes = torch.tensor([[10.0, 0, 20, 10], [5, 5, 5, 5]])
    deltas = torch.zeros(2, 4, requires_grad=True)
    loss = BoxCoder(1, 1, beta).loss(deltas, references, boxes, torch.tensor([True, False]))
    loss.backward()
    assert loss.item() == 1 - beta / 2
    assert deltas.grad.tolist() == [[-1, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("norms", [{}, LIVE_NORMS], ids=["plain", "live norms"])
def test_a_batch_without_objects_trains_every_parameter(norms):
    """`take_step` checks that each has a gradient, without which DDP would hang."""
    model = make_model(norms)
    losses, _ = take_step(model, make_batch([0, 0]))
    assert losses.keys() == take_step(model, make_batch())[0].keys()
    assert losses["loss_rpn_objectness"] > 0 and losses["loss_class"] > 0
    assert losses["loss_rpn_box"] == losses["loss_box"] == losses["loss_mask"] == 0
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("norms", [{}, LIVE_NORMS], ids=["plain", "live norms"])
def test_padded_proposals_change_neither_losses_nor_statistics(norms, monkeypatch):
    """There is room to sample every real row, so the draw does not matter."""
    images, targets = make_batch()
    boxes = torch.cat([targets.boxes + 1, targets.boxes.flip(0) + 30], dim=1)
    valid = torch.cat([targets.valid, targets.valid.flip(0)], dim=1)
    outcomes = []
    for padding in (0, 40):
        model = make_model(norms | {"model.box_head.samples": 64})
        proposals = Proposals(
            nn.functional.pad(boxes, (0, 0, 0, padding)), nn.functional.pad(valid, (0, padding))
        )
        losses = model.roi_heads.losses(model.features(images), proposals, targets, images.sizes)
        outcomes.append((losses, dict(model.roi_heads.named_buffers())))
        # As on a GPU, the mask head now runs on the padded rows too.
        monkeypatch.setattr(mask_head, "pack_rows", lambda valid: torch.arange(valid.numel()))
    torch.testing.assert_close(*outcomes)
    assert outcomes[0][0]["loss_mask"] > 0


def test_the_rpn_loss_is_a_mean_over_real_samples():
    model, (images, targets) = make_model({"model.rpn.samples": 10**5}), make_batch()
    nn.init.zeros_(model.rpn.head.objectness.weight)
    losses = model.rpn.losses(model.features(images), targets)
    assert losses["loss_rpn_objectness"].item() == pytest.approx(torch.tensor(2.0).log().item())


def test_padded_batch_norm_is_batch_norm_of_the_real_rows():
    torch.manual_seed(0)
    x, valid = torch.randn(6, 3, 4, 4), torch.tensor([True, False, True, True, False, True])
    x[~valid] = float("nan")
    ours, plain = PaddedBatchNorm(3), nn.BatchNorm2d(3)
    torch.testing.assert_close(ours(x, valid)[valid], plain(x[valid]))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    ours(x, torch.zeros_like(valid))
    torch.testing.assert_close(ours.running_var, plain.running_var)


def test_an_object_without_a_mask_is_left_out_of_the_mask_loss():
    images, targets = make_batch()
    targets = targets._replace(has_mask=torch.zeros_like(targets.valid))
    losses, _ = take_step(make_model(), (images, targets))
    assert losses["loss_mask"] == 0 and losses["loss_class"] > 0
