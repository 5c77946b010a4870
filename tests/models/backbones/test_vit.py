import pytest
import timm
import torch
from safetensors.torch import save_file

from detkit.config.schema import BackboneSettings, OptimSettings
from detkit.errors import InputError
from detkit.models.backbones.backbone import Backbone
from detkit.training.optimizer import make_optimizer
from tests.models.cases import make_model

VIT = {"model.backbone.name": "test_vit"}  # six blocks


def make_vit(name="test_vit", pretrained=False, **more):
    torch.manual_seed(0)
    return Backbone(BackboneSettings(name=name, pretrained=pretrained, **more), True).eval()


def test_the_map_is_timms_last_tokens(tmp_path):
    theirs, image = timm.create_model("test_vit").eval(), torch.randn(2, 3, 48, 80)
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    (found,) = make_vit(pretrained=str(tmp_path / "w.safetensors"))(image)
    assert found.shape == (2, 64, 3, 5)
    torch.testing.assert_close(found.flatten(2).mT, theirs.forward_features(image)[:, 1:])


def test_a_file_with_the_names_of_transformers(tmp_path):
    model = timm.create_model("test_vit", num_classes=0)
    theirs = {
        "embeddings.cls_token": model.cls_token,
        "embeddings.position_embeddings": model.pos_embed,
    }
    layers = {"embeddings.patch_embeddings.projection": model.patch_embed.proj}
    layers["layernorm"] = model.norm
    for number, block in enumerate(model.blocks):
        at = f"encoder.layer.{number}"
        layers |= {f"{at}.layernorm_before": block.norm1, f"{at}.layernorm_after": block.norm2}
        layers |= {f"{at}.intermediate.dense": block.mlp.fc1, f"{at}.output.dense": block.mlp.fc2}
        layers[f"{at}.attention.output.dense"] = block.attn.proj
        for kind, fused in block.attn.qkv.named_parameters():
            for part, value in zip(("query", "key", "value"), fused.chunk(3), strict=True):
                theirs[f"{at}.attention.attention.{part}.{kind}"] = value
    for name, layer in layers.items():
        theirs |= {f"{name}.{kind}": value for kind, value in layer.named_parameters()}
    torch.save({f"vit.{k}": value.detach() for k, value in theirs.items()}, tmp_path / "w.pth")
    loaded = make_vit(pretrained=str(tmp_path / "w.pth")).body.model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="does not hold a test_vit2"):
        make_vit("test_vit2", str(tmp_path / "w.pth"))


def test_a_window_as_large_as_the_image_is_global_attention():
    image = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(make_vit(attention_window=4)(image), make_vit()(image))


def test_four_blocks_see_beyond_their_window():
    backbone = make_vit("test_vit2", attention_window=2)
    assert backbone.body.global_blocks == {1, 3, 5, 7}
    backbone.body.global_blocks = set()
    del backbone.body.model.blocks[
        1:
    ]  # as the register token carries information from block to block
    image = torch.randn(2, 3, 80, 112)
    changed = image.clone()
    changed[1, :, 32:48, 80:96] += 1
    moved = (backbone(image)[0] != backbone(changed)[0]).any(1)
    expected = torch.zeros(2, 5, 7, dtype=torch.bool)
    expected[1, 2:4, 4:6] = True
    assert moved.equal(expected)


@pytest.mark.parametrize(
    ("stages", "first"), [(0, "reg_token"), (1, "blocks.0."), (2, "blocks.2.")]
)
def test_a_quarter_of_the_blocks_is_a_stage(stages, first):
    model = make_vit("test_vit2", frozen_stages=stages).body.model
    learns = {name: p.requires_grad for name, p in model.named_parameters()}
    assert next(name for name, flag in learns.items() if flag).startswith(first)
    assert list(learns.values()) == sorted(learns.values())


def groups_by_name(model, **settings):
    optimizer = make_optimizer(model, OptimSettings(weight_decay=0.1, **settings))
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    return {
        name.removeprefix("backbone.body."): (groups[p]["lr_scale"], groups[p]["weight_decay"])
        for name, p in model.named_parameters()
    }


def test_the_lr_decays_block_by_block():
    groups = groups_by_name(make_model(VIT), layer_decay=0.5, backbone_lr_scale=0.25)
    assert groups["rpn.head.deltas.weight"] == (1, 0.1)
    assert groups["model.norm.weight"] == (0.25 * 0.5, 0)
    assert groups["model.blocks.5.mlp.fc1.weight"] == (0.25 * 0.5, 0.1)
    assert groups["model.blocks.0.norm1.bias"] == (0.25 * 0.5**6, 0)
    assert groups["model.patch_embed.proj.weight"] == (0.25 * 0.5**7, 0.1)
    assert groups["model.pos_embed"] == groups["model.cls_token"] == (0.25 * 0.5**7, 0)


def test_in_other_networks_the_lr_decays_stage_by_stage():
    groups = groups_by_name(make_model(), layer_decay=0.5)
    scales = [groups[f"layer{stage}.0.conv1.weight"][0] for stage in (4, 3, 2, 1)]
    assert scales == [0.5, 0.25, 0.125, 0.0625]


def test_without_decay_there_are_two_groups_as_stored_runs_expect():
    groups = make_optimizer(make_model(VIT), OptimSettings()).param_groups
    assert [(g["lr_scale"], g["weight_decay"]) for g in groups] == [(1, 1e-4), (1, 0)]
