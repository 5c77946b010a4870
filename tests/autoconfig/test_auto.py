import numpy as np
import pytest
import torch

from detkit.autoconfig.anchors import coverage
from detkit.autoconfig.rules import resolve
from detkit.config.compose import Config
from detkit.config.schema import AnchorSettings
from detkit.data.statistics import best_anchor_ious, resized_boxes
from detkit.errors import InputError
from detkit.models.rpn.anchors import AnchorGenerator
from detkit.ops.boxes import box_iou
from tests.coco_files import annotation, content, read, read_file

STRIDES = [4, 8, 16, 32, 64]
SMALL = {"model.backbone.name": "test_resnet"}


def scene(tmp_path, width, height, count=20, size=(480, 640), **changes):
    rng = np.random.default_rng(0)
    entries = []
    for number in range(1, count + 1):
        sides = np.array([width, height]) * rng.uniform(0.8, 1.25)
        corner = rng.uniform(0, size[::-1] - sides)
        entries.append(annotation(number, box=(*corner.tolist(), *sides.tolist()), **changes))
    return read(tmp_path, content(entries, size=size))[0]


def resolve_auto(split, overrides=(), preset="finetune_lite", inherited=None):
    return resolve(Config(preset, SMALL | dict(overrides)), split, inherited)


def test_small_objects_get_larger_images(tmp_path):
    large, small = (resolve_auto(scene(tmp_path, s, s))[0].preprocess.short_side for s in (100, 12))
    assert large < small


def test_anchors_that_fit_are_kept_and_the_reason_is_given(tmp_path):
    settings, reasons = resolve_auto(scene(tmp_path, 100, 100))
    assert settings.model.anchors == AnchorSettings()
    assert any(r.startswith("model.anchors.sizes") and "100%" in r for r in reasons)


@pytest.mark.parametrize(("width", "height"), [(9, 9), (300, 24), (20, 200)])
def test_anchors_follow_small_and_thin_objects(tmp_path, width, height):
    split = scene(tmp_path, width, height, count=60)
    inherited = {"model.anchors.sizes": AnchorSettings().sizes}
    settings, _ = resolve_auto(split, inherited=inherited)
    boxes, anchors = resized_boxes(split, settings.preprocess), settings.model.anchors
    assert coverage(boxes, AnchorSettings().sizes, [0.5, 1, 2], STRIDES) < 0.5
    assert coverage(boxes, anchors.sizes, anchors.aspect_ratios, STRIDES) >= 0.95


def test_user_overrides_are_kept(tmp_path):
    overrides = {
        "model.anchors.aspect_ratios": [1],
        "preprocess.short_side": 96,
        "model.detections.limit": 7,
    }
    settings, reasons = resolve_auto(scene(tmp_path, 300, 24), overrides)
    assert settings.model.anchors.aspect_ratios == [1]
    assert (settings.preprocess.short_side, settings.model.detections.limit) == (96, 7)
    assert not any(reason.startswith(tuple(overrides)) for reason in reasons)


def test_coverage_is_that_of_the_models_own_anchors(tmp_path):
    split = scene(tmp_path, 30, 50, count=50, size=(200, 200))
    boxes = split.corners(split.objects) + 30
    settings = AnchorSettings(sizes=[[16, 20], [32], [64], [128], [256]])
    maps = [torch.zeros(1, 1, 320 // stride, 320 // stride) for stride in STRIDES]
    anchors = torch.cat(AnchorGenerator(settings, STRIDES)(maps)).double()
    expected = box_iou(torch.tensor(boxes), anchors).amax(1)
    found = best_anchor_ious(boxes, settings.sizes, settings.aspect_ratios, STRIDES)
    assert found == pytest.approx(expected.numpy(), abs=1e-5)


def test_caps_follow_the_busiest_image(tmp_path):
    model = resolve_auto(scene(tmp_path, 20, 20, count=300))[0].model
    assert model.detections.limit == 450 and model.rpn.test_proposals >= 900


def test_boxes_alone_train_a_faster_rcnn(tmp_path):
    split = scene(tmp_path, 90, 90, segmentation=[])
    settings, reasons = resolve_auto(split)
    assert not settings.model.mask_head.enabled and any("Faster R-CNN" in r for r in reasons)
    with pytest.raises(InputError, match=r"labels\.json has no masks"):
        resolve_auto(split, {"model.mask_head.enabled": True})


def test_the_coco_recipe_and_its_scaling_with_the_batch(tmp_path):
    split, preset = scene(tmp_path, 9, 9), "mask_rcnn_r50_fpn_1x"
    full, _ = resolve_auto(split, preset=preset)
    assert (full.optim.lr, full.train.max_steps, full.optim.warmup_steps) == (0.02, 90_000, 1000)
    assert full.model.anchors == AnchorSettings() and full.preprocess.short_side == 800
    assert (full.data.keep_empty, full.data.crowds) == (False, "drop")
    small, _ = resolve_auto(split, {"train.batch_size": 2}, preset)
    assert (small.optim.lr, small.train.max_steps) == (0.0025, 720_000)
    typed, _ = resolve_auto(
        split, {"train.batch_size": 2, "optim.lr": 0.01, "train.max_steps": 9}, preset
    )
    assert (typed.optim.lr, typed.train.max_steps) == (0.01, 9)


def test_the_lite_preset_is_a_cascade_only_where_its_heads_are_new_and_cheap(tmp_path):
    split, key = scene(tmp_path, 40, 40), "model.cascade.enabled"
    weights = {"model.fpn.channels": 32}

    def is_cascade(*arguments, **keywords):
        return resolve_auto(split, *arguments, **keywords)[0].model.cascade.enabled

    assert is_cascade() and is_cascade({key: True}, inherited=weights)
    assert is_cascade(inherited=weights | {key: True})
    assert not is_cascade(inherited=weights)
    assert not is_cascade({key: False})
    assert not is_cascade({"model.fpn.enabled": False})
    assert not is_cascade(preset="finetune") and not is_cascade(preset="quickstart")


def test_the_largest_preset_has_every_accurate_part(tmp_path):
    settings, _ = resolve(Config("finetune_max"), scene(tmp_path, 40, 40))
    model = settings.model
    assert model.foundation.enabled and model.cascade.enabled and model.detections.soft_nms
    assert (model.foundation.stride, settings.preprocess.short_side) == (14, 800)


def test_crops_keep_the_resolution_and_predict_in_tiles(tmp_path):
    settings, _ = resolve_auto(scene(tmp_path, 40, 40), {"data.crop_size": 128})
    assert (settings.preprocess.short_side, settings.predict.tile_size) == (None, 128)


def test_auto_anchors_cover_the_nuclei(real_data):
    split, _ = read_file(real_data / "data/nuclei/train.json")
    for preset in ("finetune_lite", "finetune"):
        settings, _ = resolve_auto(split, preset=preset)
        anchors, boxes = settings.model.anchors, resized_boxes(split, settings.preprocess)
        assert coverage(boxes, anchors.sizes, anchors.aspect_ratios, STRIDES) >= 0.95
