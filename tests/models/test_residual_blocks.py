"""ResNet blocks that run fused on the CPU give what timm's give."""

import weakref

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from detkit.config.schema import BackboneSettings
from detkit.models.backbones.backbone import Backbone
from detkit.models.backbones.gradient_checkpointing import checkpoint_blocks
from detkit.models.backbones.residual_blocks import fuse_residual_block


def make_block(name):
    """Return the first block of the second stage, with norms that are no identity, and an input."""
    torch.manual_seed(0)
    settings = BackboneSettings(name=name, pretrained=False, norm="frozen", frozen_stages=0)
    block = Backbone(settings, load_pretrained=False).body.layer2[0]
    for buffer in block.buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 1.5)
    fuse_residual_block(block)
    return block, torch.randn(2, block.conv1.weight.shape[1], 24, 20, requires_grad=True)


def assert_as_in_timm(block, x):
    """Return the name of the last operation."""
    found, expected = block(x), type(block).__bases__[1].forward(block, x)
    leaves, grad = [x, *block.parameters()], torch.randn_like(found)
    for ours, theirs in zip(
        *([y, *torch.autograd.grad(y, leaves, grad)] for y in (found, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())
    return found.grad_fn.name()


@pytest.mark.parametrize(
    ("name", "last"), [("resnet18", "Conv3x3"), ("resnet26", "Pointwise"), ("seresnet18", "Relu")]
)
def test_the_output_and_the_gradients_are_timms(name, last):
    assert last in assert_as_in_timm(*make_block(name))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("act1", nn.Tanh()), ("aa", nn.Tanh()), ("drop_path", DropPath()), ("bn2", nn.GELU())],
)
def test_a_replaced_layer_runs(name, layer):
    block, x = make_block("resnet18")
    setattr(block, name, layer)
    assert "Relu" in assert_as_in_timm(block, x)


def test_a_hook_sees_the_convolution_before_its_relu():
    (block, x), seen = make_block("resnet18"), []
    block.conv2.register_forward_hook(lambda *call: seen.append(call[2].min().item()))
    block(x)
    assert seen[0] < 0


def test_the_stems_map_is_freed_before_the_later_stages_run():
    backbone = Backbone(BackboneSettings(name="resnet18", pretrained=False), load_pretrained=False)
    stem, seen = [], []
    backbone.body.act1.register_forward_hook(lambda *own: stem.append(weakref.ref(own[2])))
    backbone.body.layer2.register_forward_pre_hook(lambda *_: seen.append(stem[0]()))
    with torch.no_grad():
        maps = backbone(torch.rand(1, 3, 64, 64))
    assert seen == [None] and [x.shape[1:3] for x in maps] == [(64 << n, 16 >> n) for n in range(4)]
    assert len(backbone.body(torch.rand(1, 3, 64, 64))) == len(backbone.body.feature_info) == 5


def test_a_global_hook_and_a_replaced_forward_take_effect():
    (block, x), seen = make_block("resnet18"), {}
    with register_module_forward_hook(lambda layer, _, y: seen.update({layer: y.min().item()})):
        block(x)
    assert seen[block.conv2] < 0 == seen[block.act2]
    block.act2.forward = torch.sigmoid
    assert "Sigmoid" in assert_as_in_timm(block, x)


def test_a_checkpointed_block_is_recomputed_alike_and_more_than_once():
    block, x = make_block("resnet18")
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    assert checkpoint_blocks(nn.Sequential(block)) == 1
    with block.conv1.register_forward_hook(lambda *_: None):
        total = block(x).sum()
    for _ in range(2):
        (found,) = torch.autograd.grad(total, x, retain_graph=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
