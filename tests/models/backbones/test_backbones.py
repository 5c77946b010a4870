import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from detkit.config.schema import BackboneSettings
from detkit.errors import InputError
from detkit.models.backbones.backbone import Backbone
from detkit.models.layers.conv import Conv
from detkit.models.layers.frozen_batch_norm import FoldedConv, FrozenBatchNorm
from detkit.structures import FeatureSpec


def make_backbone(name="test_resnet", pretrained=False, **more):
    return Backbone(BackboneSettings(name=name, pretrained=pretrained, **more), True)


def scramble_norms(network):
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.2)
    return network


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_folded_frozen_norm_is_batch_norm_in_eval_mode(name):
    live = scramble_norms(make_backbone(name, norm="batch", frozen_stages=0)).double().eval()
    frozen = make_backbone(name, norm="frozen", frozen_stages=0).double().train()
    frozen.load_state_dict(live.state_dict())
    assert any(isinstance(module, FoldedConv) for module in frozen.modules())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in frozen.modules())

    image = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    outputs = [network(image) for network in (frozen, live)]
    torch.testing.assert_close(*outputs)
    for maps in outputs:
        sum(level.mean() for level in maps).backward()
    for key, parameter in frozen.named_parameters():
        torch.testing.assert_close(parameter.grad, live.get_parameter(key).grad)
    torch.testing.assert_close(frozen.state_dict(), live.state_dict())


def test_a_heads_frozen_norm_is_batch_norm_in_eval_mode():
    live, frozen = scramble_norms(Conv(4, 6, 3, "batch")).eval(), Conv(4, 6, 3, "frozen")
    frozen.load_state_dict(live.state_dict())
    x = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(frozen(x), live(x))
    assert [name for name, _ in frozen.named_parameters()] == ["weight"]


@pytest.mark.parametrize(("stages", "first_live"), [(0, "conv1"), (1, "layer1"), (2, "layer2")])
def test_frozen_stages_neither_learn_nor_keep_statistics(stages, first_live):
    body = make_backbone(norm="batch", frozen_stages=stages).body
    learns = [(name.split(".")[0], p.requires_grad) for name, p in body.named_parameters()]
    assert next(name for name, flag in learns if flag) == first_live
    assert [flag for _, flag in learns] == sorted(flag for _, flag in learns)
    assert isinstance(body.bn1, FrozenBatchNorm) == (stages > 0)


def test_the_backbone_describes_its_features():
    backbone = make_backbone("resnet10t")
    assert backbone.specs == [FeatureSpec(16 * stride, stride) for stride in (4, 8, 16, 32)]
    shapes = [level.shape[1:] for level in backbone(torch.zeros(1, 3, 64, 96))]
    assert shapes == [(c, 64 // stride, 96 // stride) for c, stride in backbone.specs]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_weights_from_a_file(suffix, tmp_path):
    state, path = scramble_norms(timm.create_model("test_resnet")).state_dict(), tmp_path / "w"
    path = path.with_suffix(suffix)
    (torch.save if suffix == ".pth" else save_file)(state, path)
    loaded = make_backbone(pretrained=str(path)).body.state_dict()
    torch.testing.assert_close(loaded, {k: v for k, v in state.items() if not k.startswith("fc.")})


def test_a_wrong_file_is_refused(tmp_path):
    path = tmp_path / "weights.pth"
    with pytest.raises(InputError, match=r"pretrained=.*weights\.pth: there is no such file"):
        make_backbone(pretrained=str(path))
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state | {"layer1.7.conv1.weight": torch.zeros(1)}, path)
    with pytest.raises(InputError, match=r"does not hold a test_resnet.*layer1.7"):
        make_backbone(pretrained=str(path))
    with pytest.raises(InputError, match="does not hold a resnet10t"):
        make_backbone("resnet10t", str(path))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        make_backbone(pretrained=str(path))


def test_a_failed_download_names_the_fix(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", fail)
    with pytest.raises(InputError, match=r"(?s)no route.*model\.backbone\.pretrained=FILE"):
        make_backbone("resnet18.a1_in1k", True)


def test_the_stride_can_move_to_the_first_convolution():
    block = make_backbone(norm="batch", stride_in_1x1=True).body.layer3[0]
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))
    with pytest.raises(InputError, match="stride_in_1x1=true needs a ResNet with bottlenecks"):
        make_backbone("resnet10t", stride_in_1x1=True)


def test_eps_reaches_every_norm_and_cannot_be_zero_in_a_live_one():
    assert {
        m.eps for m in make_backbone(norm_eps=0).modules() if isinstance(m, FrozenBatchNorm)
    } == {0}
    with pytest.raises(InputError, match="norm_eps above 0"):
        make_backbone(norm="batch", norm_eps=0)
