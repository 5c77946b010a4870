"""timm's `hf-hub:` and `local-dir:` names."""

import json
import shutil

import huggingface_hub
import pytest
import timm
import torch

import detkit
from detkit.config.compose import Config
from tests.tiny import TINY

NAME, PRETRAINED = "model.backbone.name", "model.backbone.pretrained"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model's files, which also stand in for the hub's repository `owner/net` at `v2`."""
    (folder := tmp_path / "net").mkdir()
    pixels = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    described = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": pixels}
    described["model_args"] = {"in_chans": 3, "num_classes": 3}  # as timm writes them
    (folder / "config.json").write_text(json.dumps(described))
    network = timm.create_model("test_resnet", num_classes=3)
    network.bn1.bias.data.fill_(0.25)
    torch.save(network.state_dict(), folder / "pytorch_model.bin")

    def download(repository, name, revision):
        if (repository, revision) != ("owner/net", "v2") or not (folder / name).exists():
            raise OSError("not found")
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return folder


@pytest.mark.parametrize("source", ["local-dir:{}", "hf-hub:owner/net@v2", "hf_hub:owner/net@v2"])
def test_the_weights_load_and_the_checkpoint_needs_no_source(folder, tmp_path, source):
    settings = TINY | {NAME: source.format(folder), PRETRAINED: True}
    model = detkit.build_model("quickstart", settings, num_classes=1)
    assert (model.state_dict()["backbone.body.bn1.bias"] == 0.25).all()
    detkit.save(model, tmp_path / "a.pt", ["nut"])
    shutil.rmtree(folder)
    stored = torch.load(tmp_path / "a.pt")["settings"]
    assert (stored[NAME], stored["preprocess.pixel_mean"]) == ("test_resnet", [0.1, 0.2, 0.3])
    assert detkit.Predictor(tmp_path / "a.pt")(torch.zeros(3, 64, 64)).size == (64, 64)


def test_the_users_own_keys_win(folder):
    own = {PRETRAINED: False, "preprocess.pixel_std": [1, 1, 1]}
    settings = Config(None, {NAME: f"local-dir:{folder}", **own}).settings()
    assert (settings.model.backbone.pretrained, settings.preprocess.pixel_std) == (False, [1, 1, 1])


@pytest.mark.parametrize(
    ("source", "described", "cause"),
    [
        ("local-dir:{}/missing", {}, "there is no config.json"),
        ("hf-hub:owner/other", {}, "could not be downloaded"),
        ("local-dir:{}", {"model_type": "dinov2"}, "is not a timm model"),
        ("local-dir:{}", {"architecture": "resnet18", "model_args": {"act_layer": "elu"}}, "act_l"),
        ("local-dir:{}", {"architecture": "resnet18"}, "does not hold a resnet18"),
    ],
)
def test_an_unusable_source_names_its_cause(folder, source, described, cause):
    (folder / "config.json").write_text(json.dumps(described))
    with pytest.raises(detkit.InputError, match=cause):
        detkit.build_model("finetune_lite", {NAME: source.format(folder)}, num_classes=1)
