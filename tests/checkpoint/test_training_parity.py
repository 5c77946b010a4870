"""One training step in float64, beside torchvision's with the same weights and the same samples.

torchvision is handed two things. Its samplers replay our draws, after checking that it labels those
rows as we do. And its mask targets, which it leaves soft and cuts from whole-image bitmaps, are
replaced by a plain statement of our rule.
"""

import pytest
import torch
from torch.nn import functional as F
from torchvision.models.detection import roi_heads

from detkit.checkpoint.convert import from_torchvision
from detkit.checkpoint.convert.importer import import_content
from detkit.checkpoint.restore import restore_model
from detkit.config import schema
from detkit.config.schema import Trait
from detkit.structures import MASK_SIDE, Images, Targets
from tests.checkpoint import peers

SIZES = [(96, 130), (96, 100)]
BOXES = [[[8.3, 10.1, 60.7, 70.2], [70.5, 20.4, 120.2, 50.9]], [[20.6, 30.2, 55.1, 88.4]]]
LABELS = [[3, 1], [2]]


class Recorder:
    def __init__(self, sampler):
        self.sampler, self.max_positives = sampler, sampler.max_positives

    def __call__(self, positive, negative):
        self.positive, self.negative = positive, negative
        self.sample = self.sampler(positive, negative)
        return self.sample

    def replay(self, skip_padding):
        def sampler(labels):
            positives, negatives = [], []
            for image, own in enumerate(labels):
                rows, positive, valid = (field[image] for field in self.sample)
                real = (self.positive[image] | self.negative[image]) | (not skip_padding)
                assert torch.equal(own >= 1, self.positive[image][real])
                assert torch.equal(own == 0, self.negative[image][real])
                for masks, drawn in ((positives, positive), (negatives, valid & ~positive)):
                    masks.append(torch.zeros_like(real).index_fill(0, rows[drawn], True)[real])
            return positives, negatives

        return sampler


def mask_targets(objects):
    """Return a reference for detkit's mask targets: the in-box mask, sampled at cell centres."""

    def project(masks, boxes, matched, side):
        frames, grids = objects[len(masks)]
        frames, steps = frames[matched], (torch.arange(side, dtype=boxes.dtype) + 0.5) / side
        centres = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[:, :, None] * steps
        at = 2 * (centres - frames[:, :2, None]) / (frames[:, 2:] - frames[:, :2])[:, :, None] - 1
        grid = torch.stack(torch.broadcast_tensors(at[:, 0, None], at[:, 1, :, None]), dim=3)
        values = F.grid_sample(
            grids[matched, None].double(), grid, padding_mode="border", align_corners=False
        )
        return ((values[:, 0] >= 127.5) & (grid.abs() <= 1).all(3)).double()

    return project


def make_batch():
    pixels = torch.randint(256, (2, 3, 96, 130), dtype=torch.uint8)
    valid = torch.tensor([[True, True], [True, False]])
    boxes, labels = torch.zeros(2, 2, 4, dtype=torch.float64), torch.zeros(2, 2, dtype=torch.int64)
    boxes[valid] = torch.tensor(BOXES[0] + BOXES[1], dtype=torch.float64)
    labels[valid] = torch.tensor(LABELS[0] + LABELS[1]) - 1
    masks = F.interpolate(torch.rand(2, 2, 5, 5), MASK_SIDE, mode="bilinear").mul(255).byte()
    # A target can be the mean of four cells. At exactly 127.5, a CPU's rounding would decide it.
    masks = masks // 4 * 4
    return Images(pixels, torch.tensor(SIZES)), Targets(boxes, labels, valid, masks)


@pytest.mark.parametrize(
    ("kind", "norm"),
    [
        ("mask_v1", "frozen"),
        ("mask_v2", "batch"),
        pytest.param("mask_v2", "frozen", marks=pytest.mark.slow),
    ],
)
def test_losses_and_gradients_equal_torchvisions(kind, norm, monkeypatch, tmp_path):
    torch.manual_seed(0)
    theirs = peers.torchvision_model(kind, 4, min_size=96, rpn_post_nms_top_n_train=20).double()
    checkpoint = import_content(theirs.state_dict(), tmp_path / "model.pth", None)
    values = checkpoint.settings | {
        "model.backbone.norm": norm,
        "model.backbone.frozen_stages": 0,
        "model.rpn.train_proposals": 20,
        "model.rpn.box_loss_beta": 1 / 9,
        "model.box_head.box_loss_beta": 1 / 9,
        "model.box_head.samples": 22,  # so that the second image has a padded row
    }
    values |= {key: norm for key in schema.keys_with(Trait.HEAD_NORM) if values[key] != "none"}
    ours = restore_model(checkpoint, schema.to_settings(values), "model").double().train()
    # These were rounded to float32 when the model was built.
    for name in ("mean", "std"):
        exact = torch.tensor(values[f"preprocess.pixel_{name}"], dtype=torch.float64)
        getattr(ours.normalize, name).copy_(255 * exact[:, None, None])
    theirs.train()
    for module in theirs.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train(norm == "batch")

    images, targets = make_batch()
    rpn = ours.rpn.sampler = Recorder(ours.rpn.sampler)
    box = ours.roi_heads.box.sampler = Recorder(ours.roi_heads.box.sampler)
    our_losses = ours.losses(images, targets)
    assert not box.sample.valid.all()

    theirs.rpn.fg_bg_sampler = rpn.replay(skip_padding=False)
    theirs.roi_heads.fg_bg_sampler = box.replay(skip_padding=True)
    objects, their_targets = {}, []
    for boxes, labels, valid, masks, size in zip(*targets[:4], SIZES, strict=True):
        count = int(valid.sum())
        objects[count] = boxes[valid], masks[valid]  # the images differ in their counts
        bitmaps = torch.zeros(count, *size, dtype=torch.uint8)
        their_targets.append({"boxes": boxes[valid], "labels": labels[valid] + 1, "masks": bitmaps})
    monkeypatch.setattr(roi_heads, "project_masks_on_boxes", mask_targets(objects))
    # Its objectness labels are float32, which would round that loss.
    bce = F.binary_cross_entropy_with_logits
    monkeypatch.setattr(F, bce.__name__, lambda x, y, **more: bce(x, y.double(), **more))
    pictures = [p[:, :h, :w].double() / 255 for p, (h, w) in zip(images.pixels, SIZES, strict=True)]
    their_losses = theirs(pictures, their_targets)

    names = {
        "loss_rpn_objectness": "loss_objectness",
        "loss_rpn_box": "loss_rpn_box_reg",
        "loss_class": "loss_classifier",
        "loss_box": "loss_box_reg",
        "loss_mask": "loss_mask",
    }
    assert set(our_losses) == set(names)
    errors = {k: abs(our_losses[k].item() / their_losses[v].item() - 1) for k, v in names.items()}
    assert max(errors.values()) < 1e-6, errors

    sum(our_losses.values()).backward()
    sum(their_losses.values()).backward()
    expected = from_torchvision.convert({k: p.grad for k, p in theirs.named_parameters()}).weights
    gradients = {key: parameter.grad for key, parameter in ours.named_parameters()}
    frozen = set(expected) - set(gradients)
    assert all(norm == "frozen" and expected[key].ndim == 1 for key in frozen)
    # A level that no sample reads has a gradient of zero in both.
    gaps = {
        key: float((gradient - expected[key]).norm() / expected[key].norm().clamp(min=1e-30))
        for key, gradient in gradients.items()
    }
    worst = max(gaps, key=gaps.get)
    print(f"losses {max(errors.values()):.1e}; {len(gaps)} gradients {gaps[worst]:.1e} ({worst})")
    assert gaps[worst] < 1e-6, worst
    if norm == "batch":
        statistics = from_torchvision.convert(theirs.state_dict()).weights
        torch.testing.assert_close(ours.state_dict(), statistics)
