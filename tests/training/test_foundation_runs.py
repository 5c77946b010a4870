"""Runs with a foundation model, fine masks and Muon."""

import numpy as np
import pytest
import timm
import torch

import detkit
from detkit.autoconfig.rules import resolve
from detkit.checkpoint.reading import read_checkpoint
from detkit.config.compose import Config
from detkit.images.resizing import to_tensor
from detkit.models.backbones.foundation import Foundation, WarpedTokens
from detkit.training import starting_weights
from detkit.training.token_cache import TokenCache
from tests.export.exports import scene
from tests.extending.parts import entry
from tests.runs import arguments, finish, launch, losses, train
from tests.tiny import ACCURATE, FOUNDATION, TINY

MOVED = {"augment.zoom": [0.7, 1.4], "augment.vertical_flip": 0.5, "augment.quarter_turn": 0.5}


@pytest.fixture
def vit_file(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    return tmp_path / "vit.pth"


def test_it_learns(trained_fine):
    assert trained_fine.metrics["segm"]["AP50"] > 0.2


def test_the_vit_stays_as_loaded_and_the_checkpoint_holds_it(shapes, tmp_path, vit_file):
    given = torch.load(vit_file)
    run = train(
        shapes, tmp_path / "run", **ACCURATE | {"model.foundation.pretrained": str(vit_file)}
    )
    vit_file.unlink()
    weights, prefix = read_checkpoint(run.best_checkpoint).weights, "backbone.foundation.vit."
    kept = {key.removeprefix(prefix): v for key, v in weights.items() if key.startswith(prefix)}
    assert "blocks.1.attn.qkv.weight" in kept and "blocks.2.attn.qkv.weight" not in kept
    assert all(value.equal(given[key]) for key, value in kept.items())
    assert len(detkit.Predictor(run.best_checkpoint, 0.0)(scene(shapes))) > 0
    train(shapes, tmp_path / "next", weights=str(run.best_checkpoint))
    assert read_checkpoint(tmp_path / "next/best.pt").settings["model.foundation.enabled"]


def test_a_resumed_run_is_exact_although_its_cache_is_empty(shapes, tmp_path):
    class Stop(detkit.Hook):
        def on_step(self, record):
            if record["step"] == 9:
                raise RuntimeError("power cut")

    keys = ACCURATE | MOVED | {"train.max_steps": 14, "train.checkpoint_every_steps": 7}
    with pytest.raises(RuntimeError, match="power cut"):
        train(shapes, tmp_path / "cut", [Stop()], **keys)
    train(shapes, tmp_path / "cut", resume=True, **keys)
    train(shapes, tmp_path / "whole", **keys)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
    first, second = (read_checkpoint(tmp_path / n / "last.pt").weights for n in ("cut", "whole"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_train_as_one_does(shapes, tmp_path):
    keys = ACCURATE | {"optim.lr": 1e-4}
    finish(launch("train", *arguments(shapes, tmp_path / "one", train__accumulate=2, **keys)))
    finish(launch("train", *arguments(shapes, tmp_path / "two", **keys), processes=2))
    for one, two in zip(losses(tmp_path / "one"), losses(tmp_path / "two"), strict=True):
        assert two == pytest.approx(one, rel=1e-3)


def test_cached_tokens_move_with_their_image_and_are_computed_once(shapes, tmp_path, monkeypatch):
    """With the pixels themselves as tokens, the warped tokens must show the augmented image."""
    computed, errors, warp = [], [], TokenCache.__call__

    def pixels_as_tokens(self, images):
        computed.append(images.shape)
        return images.permute(0, 2, 3, 1)

    def compare(self, batch):
        with monkeypatch.context() as patch:
            patch.setattr(Foundation, "tokens", pixels_as_tokens)
            tokens, grid = warp(self, batch)
        found = torch.grid_sampler(tokens.permute(0, 3, 1, 2), grid, 0, 1, False)
        shown = torch.nn.functional.avg_pool2d(self._model.normalize(batch.images), 2, 1)
        for own, expected, (height, width) in zip(found, shown, batch.images.sizes, strict=True):
            expected = expected[:, 7 : height - 2 : 16, 7 : width - 2 : 16]
            errors.append(
                (own[:, : expected.shape[1], : expected.shape[2]] - expected).abs().mean()
            )
        return WarpedTokens(tokens.new_zeros(*tokens.shape[:3], 128), grid)

    monkeypatch.setattr(TokenCache, "__call__", compare)
    train(shapes, tmp_path, **FOUNDATION | MOVED, augment__color=0, train__max_steps=18)
    assert len(errors) == 36 and len(computed) == 12
    assert np.max(errors) < 0.1


def test_parts_that_are_added_to_trained_weights_start_as_the_identity(trained, shapes, vit_file):
    keys = {"weights": trained.best_checkpoint, "preprocess.short_side": 64}
    added = ACCURATE | {"model.foundation.pretrained": str(vit_file)}
    plain, extended = (
        detkit.build_model("quickstart", keys | own, num_classes=3).eval() for own in ({}, added)
    )
    assert extended.backbone.foundation.vit.cls_token.equal(torch.load(vit_file)["cls_token"])
    images = detkit.Images(to_tensor(scene(shapes))[None], torch.tensor([[64, 96]]))
    with torch.no_grad():
        before, after = plain.predict(images), extended.predict(images)
    count = int(before.valid.sum())
    assert count > 1 and not after.fine_masks.bases.any()
    for field in ("boxes", "labels", "masks"):
        torch.testing.assert_close(
            getattr(after, field)[0, :count], getattr(before, field)[0, :count]
        )


@pytest.mark.parametrize(
    "keys",
    [
        {"auto.prefer": "speed"},
        {"model.foundation.enabled": False},
        {"preprocess.band_count": 4, "preprocess.levels": [[0, 255]] * 4},
    ],
)
def test_starting_weights_can_lose_their_foundation_model(trained_fine, keys):
    start = read_checkpoint(trained_fine.best_checkpoint)
    keys = keys | {"weights": trained_fine.best_checkpoint, "model.backbone.pretrained": False}
    model = detkit.build_model("quickstart", keys, num_classes=3)
    assert start.settings["model.foundation.replaces_stages"] and model.backbone.foundation is None
    kept = "backbone.body.layer2.0.conv1.weight"
    assert model.state_dict()[kept].equal(start.weights[kept])


def test_a_custom_neck_gets_the_backbones_usual_widths():
    keys = TINY | FOUNDATION | {"model.fpn.custom": entry("Neck")}
    assert not resolve(Config("finetune_lite", keys), None)[0].model.foundation.replaces_stages


@pytest.mark.parametrize("preset", ["finetune_lite", "finetune_max"])
@pytest.mark.parametrize("keys", [{}, {"model.foundation.enabled": "auto"}])
def test_without_the_download_it_warns_and_goes_on(preset, keys, messages, monkeypatch):
    def offline(source):
        raise detkit.InputError(f"{source} could not be downloaded.")

    monkeypatch.setattr(starting_weights, "locate_weights", offline)
    monkeypatch.setattr(starting_weights, "can_download", lambda _: False)
    starting_weights.find_starting_weights(config := Config(preset, keys | {"weights": None}))
    assert config.values()["model.foundation.enabled"] is False
    assert "goes without the foundation model" in messages()
    asked = Config("finetune_lite", {"model.foundation.enabled": True})
    starting_weights.find_starting_weights(asked)
    assert asked.values()["model.foundation.enabled"] is True


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.foundation.name": "resnet18"}, "not a plain ViT"),
        ({"model.foundation.blocks": [99]}, "has 6 blocks"),
        ({"model.foundation.pretrained": "missing.pth"}, "missing.pth: there is no such file"),
    ],
)
def test_a_wrong_foundation_model_is_named(keys, message, shapes, tmp_path):
    with pytest.raises(detkit.InputError, match=message):
        train(shapes, tmp_path, **FOUNDATION | keys)
