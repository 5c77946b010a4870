import pytest
import timm
import torch
from PIL import Image
from torchvision.ops import roi_align

import detkit
from detkit.errors import InputError
from detkit.models.roi_heads.c4_head import C4BoxHead
from tests import runs
from tests.models.backbones.test_backbones import scramble_norms
from tests.models.cases import make_batch, make_model, take_step

C4 = {"model.fpn.enabled": False, "model.anchors.sizes": [[16, 32, 64]]}


def test_a_roi_goes_through_the_last_stage_of_the_pretrained_network(tmp_path):
    theirs = scramble_norms(timm.create_model("test_resnet")).eval()
    torch.save(theirs.state_dict(), tmp_path / "w.pth")
    model = make_model(C4 | {"model.backbone.pretrained": str(tmp_path / "w.pth")})
    images, targets = make_batch()
    features = model.features(images)
    assert [level.shape[2:] for level in features] == [(5, 6)]

    x = theirs.forward_intermediates(model.normalize(images), [3], intermediates_only=True)[0]
    x = roi_align(x, list(targets.boxes), 7, 1 / 16, aligned=True)
    found, expected = (
        model.roi_heads.box.embed(features, targets.boxes),
        theirs.layer4(x).mean((2, 3)),
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not any("layer4" in key for key in model.backbone.state_dict())


def test_padded_rows_do_not_reach_batch_norm():
    model = make_model(C4 | {"model.backbone.norm": "batch"})
    images, targets = make_batch(counts=(1, 1), rows=2)
    features, head = model.features(images), model.roi_heads.box
    padded = head.embed(features, targets.boxes, targets.valid)[targets.valid.flatten()]
    alone = head.embed(features, targets.boxes[:, :1])
    torch.testing.assert_close(padded, alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "stage_heads", "stride"),
    [
        ({"model.backbone.name": "test_convnext"}, 1, 16),
        ({"model.backbone.name": "test_mambaout"}, 1, 16),
        ({"model.cascade.enabled": True, "model.backbone.gradient_checkpointing": True}, 3, 16),
        ({"model.backbone.name": "test_efficientnet"}, 0, 32),
        ({"model.backbone.name": "test_vit"}, 0, 16),
    ],
)
def test_other_backbones_and_heads(changes, stage_heads, stride):
    model = make_model(C4 | changes)
    assert sum(isinstance(module, C4BoxHead) for module in model.modules()) == stage_heads
    assert model.rpn.anchor_generator.strides == (stride,)
    assert "loss_mask" in take_step(model, make_batch())[0]
    take_step(model, make_batch(counts=(0, 0)))


def test_a_stage_that_cannot_take_the_rois_is_refused():
    with pytest.raises(InputError, match=r"cannot run on RoIs of model\.box_head\.pool_size=1"):
        make_model(C4 | {"model.backbone.name": "test_convnext", "model.box_head.pool_size": 1})


def test_the_preset_has_2048_wide_region_features(shapes, tmp_path):
    quick = {"model.backbone.pretrained": False, "preprocess.short_side": 64}
    quick |= {"model.rpn.test_proposals": 4, "model.box_head.samples": 4, "train.batch_size": 2}
    quick |= {"train.max_steps": 1, "train.validation_loss_images": 0, "optim.momentum": 0}
    run = detkit.train(
        "faster_rcnn_r50_c4_1x", quick | {"data.root": shapes, "output_dir": tmp_path}
    )
    image = Image.open(shapes / "images/val_001.jpg")
    found = detkit.Predictor(run.best_checkpoint).region_features(image, [[2, 3, 40, 50]] * 2)
    assert found.shape == (2, 2048) and found.isfinite().all() and found.std() > 0


def test_its_weights_start_a_c4_model_under_any_preset(shapes, tmp_path):
    first = runs.train(shapes, tmp_path / "first", **C4)
    model = detkit.build_model("quickstart", {"weights": first.best_checkpoint}, num_classes=2)
    assert isinstance(model.roi_heads.box, C4BoxHead)
    assert model.rpn.anchor_generator.counts == (9,)
