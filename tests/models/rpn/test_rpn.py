import copy
from types import SimpleNamespace

import pytest
import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator as PeerAnchors

from detkit.config.schema import AnchorSettings
from detkit.models.rpn.anchors import AnchorGenerator
from detkit.models.rpn.head import RPNHead
from detkit.ops.padded import gather_rows
from tests.models.cases import make_batch, make_model, take_step

STRIDES = [4, 8, 16, 32, 64]
UNEVEN = {"model.anchors.sizes": [[8, 12, 16], [32], [64, 96], [128], [256]]}


def maps(height, width):
    return [torch.zeros(1, 1, -(-height // s), -(-width // s)) for s in STRIDES]


def test_anchors_are_exact_and_start_at_the_corner():
    finest = AnchorGenerator(AnchorSettings(), STRIDES)(maps(32, 64))[0].reshape(8, 16, 3, 4)
    wide, flat = 16 * 2**0.5, 16 / 2**0.5
    cell = torch.tensor(
        [[-wide, -flat, wide, flat], [-16, -16, 16, 16], [-flat, -wide, flat, wide]]
    )
    torch.testing.assert_close(finest[0, 0], cell)
    torch.testing.assert_close(finest[2, 5], cell + torch.tensor([20, 8, 20, 8]))


def test_three_options_give_torchvisions_anchors():
    sizes, ratios = [[s, 1.26 * s] for s in (32, 64, 128, 256, 512)], [0.5, 1, 3]
    settings = AnchorSettings(
        sizes=sizes, aspect_ratios=ratios, rounded=True, spacing="fitted", order="by_ratio"
    )
    images = SimpleNamespace(tensors=torch.zeros(1, 3, 800, 96), image_sizes=[(800, 96)])
    (theirs,) = PeerAnchors(sizes, [ratios] * 5)(images, maps(800, 96))
    assert torch.equal(torch.cat(AnchorGenerator(settings, STRIDES)(maps(800, 96))), theirs)


@pytest.mark.parametrize("convs", [1, 2])
@pytest.mark.parametrize("anchors", [{}, UNEVEN], ids=["even", "uneven"])
def test_the_sparse_gradient_is_the_dense_one(convs, anchors, monkeypatch):
    # So many samples that corners, edges and the coarse levels are among them.
    model = make_model(anchors | {"model.rpn.convs": convs, "model.rpn.samples": 1500})
    for parameter in model.rpn.parameters():
        parameter.data.normal_(0, 0.2)  # with biases, padding must be zeroed after each layer
    sparse_losses, sparse = copy.deepcopy(take_step(model, make_batch()))

    def dense_at(head, features, rows):
        logits, deltas = (torch.cat(part, dim=1) for part in zip(*head(features), strict=True))
        return logits.gather(1, rows), gather_rows(deltas, rows)

    monkeypatch.setattr(AnchorGenerator, "locate", lambda self, rows, features: rows)
    monkeypatch.setattr(RPNHead, "at", dense_at)
    dense_losses, dense = take_step(model, make_batch())
    assert sparse_losses == pytest.approx(dense_losses, rel=1e-5)
    worst = max(float((sparse[k] - g).norm() / g.norm().clamp(min=1e-30)) for k, g in dense.items())
    print(f"sparse against dense, {convs} convolutions: {worst:.1e}")
    assert worst < 1e-5


def test_proposals_lie_in_their_own_image_and_keep_the_minimum_size():
    model, (images, _) = make_model({"model.rpn.min_size": 14}), make_batch()
    boxes, valid = model.rpn.train_proposals(model.features(images), images.sizes)
    assert valid.all() and not boxes.requires_grad
    assert (boxes >= 0).all() and (boxes[..., 2:] <= images.sizes.flip(1)[:, None]).all()
    assert (boxes[..., 2:] - boxes[..., :2] > 14).all()
