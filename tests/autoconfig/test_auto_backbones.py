"""The `auto` values that follow the backbone."""

import pytest

import detkit
from detkit.autoconfig.anchors import coverage
from detkit.autoconfig.rules import resolve
from detkit.config.compose import Config
from detkit.data.statistics import resized_boxes
from detkit.errors import InputError
from detkit.models.builder import pyramid_strides
from tests.autoconfig.test_auto import scene
from tests.models.networks import custom

PINNED = "mask_rcnn_r50_fpn_1x"
THREE_MAPS = {"model.backbone.custom": custom()}
SIX_LEVELS = {"model.backbone.custom": custom(strides=[4, 8, 16, 32, 64])}
C4 = {"model.backbone.name": "test_resnet", "model.fpn.enabled": False}
VIT = {"model.backbone.name": "vit_tiny_patch16_224"}


def resolve_auto(preset, overrides, split=None):
    return resolve(Config(preset, overrides), split)[0]


@pytest.mark.parametrize(
    ("preset", "overrides", "sizes"),
    [
        (PINNED, THREE_MAPS, [[32, 64], [128], [256], [512]]),
        (PINNED, SIX_LEVELS, [[32], [64], [128], [256], [512], [1024]]),
        (PINNED, C4 | {"model.anchors.sizes": "auto"}, [[32, 64, 128, 256, 512]]),
        ("faster_rcnn_r50_c4_1x", C4 | {"model.fpn.enabled": True}, [[32 << n] for n in range(5)]),
    ],
)
def test_a_presets_sizes_are_spread_over_the_levels(preset, overrides, sizes):
    assert resolve_auto(preset, overrides).model.anchors.sizes == sizes


@pytest.mark.parametrize("overrides", [THREE_MAPS, SIX_LEVELS, C4])
def test_auto_anchors_fit_any_number_of_levels(overrides, tmp_path):
    split = scene(tmp_path, 400, 50, count=40)
    settings = resolve_auto("finetune_lite", overrides | {"preprocess.short_side": 480}, split)
    anchors, strides = settings.model.anchors, pyramid_strides(settings.model)
    assert len(anchors.sizes) == len(strides) and anchors.aspect_ratios != [0.5, 1, 2]
    boxes = resized_boxes(split, settings.preprocess)
    assert coverage(boxes, anchors.sizes, anchors.aspect_ratios, strides) >= 0.95


@pytest.mark.parametrize("key", ["sizes", "aspect_ratios"])
def test_a_typed_number_of_levels_is_refused(key):
    typed = {f"model.anchors.{key}": [[1], [2], [3], [4], [5]]}
    with pytest.raises(InputError, match=rf"{key} has 5 lists, but the pyramid has 4 levels"):
        detkit.build_model(PINNED, THREE_MAPS | typed, num_classes=1)


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("finetune_lite", VIT, (0.7, 0.05)),
        ("finetune_lite", VIT | {"optim.layer_decay": 0.9, "optim.lr": 5e-5}, (0.9, 1)),
        ("finetune_lite", VIT | {"model.backbone.pretrained": False}, (1, 1)),
        ("finetune_lite", {"model.backbone.name": "test_convnext"}, (1, 1)),
        ("mask_rcnn_vitdet_b_100ep", {}, (0.7, 1)),
    ],
)
def test_a_pretrained_vit_gets_a_lower_lr(preset, overrides, expected):
    optim = resolve_auto(preset, overrides).optim
    assert (optim.layer_decay, optim.backbone_lr_scale) == expected


def test_pixel_statistics_are_the_backbones():
    assert resolve_auto(PINNED, VIT).preprocess.pixel_std == [0.5] * 3
    assert resolve_auto(PINNED, VIT | THREE_MAPS).preprocess.pixel_std == [0.229, 0.224, 0.225]


def test_a_custom_network_counts_as_pretrained_only_if_set():
    pretrained = THREE_MAPS | {"model.backbone.pretrained": True}
    backbones = [
        resolve_auto(PINNED, overrides).model.backbone for overrides in (THREE_MAPS, pretrained)
    ]
    assert [(b.norm, b.frozen_stages) for b in backbones] == [("batch", 0), ("frozen", 2)]
