"""Whatever a network's strides, levels, layout and permitted sizes, it trains by config alone."""

import copy

import pytest
import torch
from torch import nn

import detkit
from detkit.autoconfig.rules import resolve
from detkit.config import presets
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.models.backbones.feature_maps import find_reader
from detkit.models.backbones.strided_conv import patch_strided_convolutions
from detkit.models.builder import pyramid_strides
from tests.models.cases import SMALL, make_batch, make_model, take_step
from tests.models.networks import Coordinates, custom

NAME = "model.backbone.name"
CUSTOM = "model.backbone.custom"
NARROW = {key: value for key, value in SMALL.items() if key not in (NAME, "model.anchors.sizes")}
NARROW |= {"model.keypoint_head.convs": 1, "model.keypoint_head.channels": 8}
FIVE = [4, 8, 16, 32, 64]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def train_and_predict(preset, overrides):
    """Run one step and one prediction, and return the strides of the pyramid's levels."""
    overrides = NARROW | overrides
    model = detkit.build_model(preset, overrides, num_classes=3)
    images, targets = make_batch()
    if "keypoint" in model.roi_heads.branches:
        points = torch.cat([targets.boxes[..., :2] + 5, torch.full((2, 3, 1), 2)], dim=2)
        targets = targets._replace(keypoints=points[:, :, None].expand(-1, -1, 17, -1))
    take_step(model, (images, targets))
    with torch.no_grad():
        found, features = model.eval().predict(images), model.features(images)
    assert found.valid.any() and found.boxes.isfinite().all()
    height, width = model.normalize(images).shape[2:]
    for spec, level in zip(model.neck.pooled, features, strict=False):
        assert level.shape[1:] == (spec.channels, height / spec.stride, width / spec.stride)
    strides = [spec.stride for spec in model.neck.specs]
    assert strides == pyramid_strides(resolve(Config(preset, overrides), None)[0].model)
    return strides


@pytest.mark.parametrize(
    "name",
    [
        "test_byobnet",
        "test_convnext",
        "test_efficientnet",
        "test_mambaout",  # channels last
        "test_nfnet",
        "test_vit",
        "test_vit3",  # with registers, and a pooling head that must go
        "efficientvit_b0",
        "mobilenetv3_small_050",
        "regnetx_002",
        slow("resnext26ts"),
        slow("densenet121"),
        slow("hrnet_w18_small"),
        slow("pvt_v2_b0"),
        slow("mobilevit_xxs"),
        slow("fastvit_t8"),
        slow("swin_tiny_patch4_window7_224"),
        slow("inception_v3"),  # without padding, and from 75 pixels up
        slow("maxvit_rmlp_pico_rw_256"),  # in multiples of 256
        slow("hiera_tiny_224"),  # at one size
        slow("xcit_nano_12_p16_224"),
        slow("vit_small_patch14_dinov2"),
        slow("vit_pe_core_tiny_patch16_384"),  # with rotary positions
    ],
)
def test_timms_families(name):
    assert train_and_predict("mask_rcnn_r50_fpn_1x", {NAME: name}) == FIVE


@pytest.mark.parametrize("preset", presets.names())
@pytest.mark.parametrize(
    "backbone",
    [{NAME: "test_vit"}, {CUSTOM: custom()}, slow({NAME: "test_resnet"}), slow({})],
    ids=["vit", "three_maps", "resnet", "its_own"],
)
def test_every_preset_takes_any_backbone(preset, backbone):
    train_and_predict(preset, backbone)


@pytest.mark.parametrize(
    ("arguments", "levels"),
    [
        ({"strides": [4, 16]}, [4, 16, 32]),
        ({"strides": [2, 4, 8, 16, 32, 64]}, [4, 8, 16, 32, 64, 128]),
        ({"strides": [6, 18]}, [6, 18, 36]),
        ({"strides": [8, 8, 16], "layout": "nhwc"}, [8, 16, 32]),
        ({"strides": [7]}, FIVE),
        ({"strides": [32], "act": {"_target_": "torch.nn.GELU"}}, FIVE),
    ],
)
def test_any_strides(arguments, levels):
    assert train_and_predict("mask_rcnn_r50_fpn_1x", {CUSTOM: custom(**arguments)}) == levels


@pytest.mark.parametrize(
    ("network", "stride", "in_tiles"),
    [
        (Coordinates(14), 16, False),
        (Coordinates(8, kernel=24), 8, False),
        (Coordinates(8, only=32), 8, True),
        (Coordinates(14, only=28), 16, True),
    ],
    ids=["odd_stride", "no_padding", "one_size", "both"],
)
def test_a_cell_lies_where_its_stride_says(network, stride, in_tiles):
    reader = find_reader(network, network.only, "it")
    assert (reader.specs, reader.in_tiles) == ([(3, stride)], in_tiles)

    def coordinates(step):
        y, x = torch.meshgrid(torch.arange(96 // step), torch.arange(160 // step), indexing="ij")
        image = (torch.stack([y, x, x]) + 0.5) * step
        return torch.stack([image, 2 * image])

    (found,), expected = reader(network, coordinates(1)), coordinates(stride)
    assert found.shape == expected.shape
    torch.testing.assert_close(found[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({CUSTOM: custom(claims=[4, 8, 16])}, r"map of stride 4 is \[1, 8, 8, 16\]"),
        ({CUSTOM: custom(claims=[8, 16])}, "returns 3 maps"),
        ({CUSTOM: custom(claims=[8, 12, 32])}, "multiple of the one before"),
        ({CUSTOM: custom(claims=[8, 0, 32])}, "positive whole numbers"),
        ({CUSTOM: custom(strides=[2])}, "from 4 up"),
        ({CUSTOM: custom(layout="tokens")}, r"and not \[1, C"),
        ({CUSTOM: custom("Coordinates", stride=8, only=200)}, "wrong size"),
        ({CUSTOM: custom(depth=3)}, "cannot be built.*depth"),
        ({CUSTOM: custom("Missing")}, "cannot be imported.*PYTHONPATH"),
        ({CUSTOM: {"_target_": "torch.nn.ReLU"}}, "needs an attribute `strides`"),
        ({CUSTOM: {"_target_": "builtins.dict"}}, "not a torch.nn.Module"),
        ({CUSTOM: {"width": 8}}, "needs a _target_"),
        ({CUSTOM: custom(), "model.backbone.drop_path": 0.1}, "for timm's models"),
        ({NAME: "test_resnet", "model.backbone.attention_window": 7}, "needs a plain ViT"),
        ({NAME: "crossvit_tiny_240"}, r"they are \[12, 17\]"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(InputError, match=rf"model\.backbone.*{reason}"):
        detkit.build_model("quickstart", NARROW | overrides, num_classes=3)


def test_timms_own_arguments_come_in_by_target():
    entry = {"_target_": "timm.create_model", "model_name": "test_resnet", "features_only": True}
    overrides = {CUSTOM: entry | {"out_indices": [2, 3]}}
    assert train_and_predict("quickstart", overrides) == [8, 16, 32]


def saved_bytes_and_gradients(model):
    sizes = {}

    def keep(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    images = make_batch(size=(128, 128))[0]
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        maps = model.backbone(model.normalize(images))
    sum(level.sin().sum() for level in maps).backward()
    learnt = {name: p.grad for name, p in model.backbone.named_parameters()}
    learnt |= {name: b for name, b in model.named_buffers() if b.is_floating_point()}
    return sum(sizes.values()), learnt


@pytest.mark.parametrize(
    "backbone",
    [
        {"name": "test_resnet", "norm": "batch"},
        {"name": "test_efficientnet", "norm": "frozen"},
        {"name": "test_vit", "drop_path": 0.5, "attention_window": 3},
    ],
    ids=lambda backbone: backbone["name"],
)
def test_gradient_checkpointing_keeps_less_and_changes_nothing(backbone):
    overrides = {f"model.backbone.{key}": value for key, value in backbone.items()}
    plain = make_model(overrides)
    saving = make_model(overrides | {"model.backbone.gradient_checkpointing": True})
    saving = copy.deepcopy(saving)  # as the moving average does; it must run its own weights
    (more, expected), (less, found) = (
        saved_bytes_and_gradients(plain),
        saved_bytes_and_gradients(saving),
    )
    assert less < 0.75 * more
    torch.testing.assert_close(found, expected)


def test_gradient_checkpointing_is_refused_where_it_would_do_nothing():
    with pytest.raises(InputError, match=r"gradient_checkpointing=true.*has no blocks"):
        make_model({CUSTOM: custom("Flat"), "model.backbone.gradient_checkpointing": True})


def test_a_narrow_strided_convolution_is_unchanged_and_survives_its_backward_pass():
    conv, x = nn.Conv2d(3, 48, 1, stride=2), torch.randn(2, 3, 95, 96)
    expected = conv(x)
    patch_strided_convolutions(conv.to(memory_format=torch.channels_last))
    torch.testing.assert_close(conv(x), expected)
    conv(x).sum().backward()
    torch.testing.assert_close(
        conv.weight.grad[0, :, 0, 0], x[:, :, ::2, ::2].sum((0, 2, 3)), atol=1e-2, rtol=0
    )


def test_freezing_early_stages_leaves_hrnet_learning():
    overrides = NARROW | {NAME: "hrnet_w18_small", "model.backbone.frozen_stages": 2}
    body = detkit.build_model("mask_rcnn_r50_fpn_1x", overrides, num_classes=3).backbone.body
    assert not body.conv1.weight.requires_grad
    assert all(parameter.requires_grad for parameter in body.stage3.parameters())
