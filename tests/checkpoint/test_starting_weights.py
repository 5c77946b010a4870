"""Which weights a run starts from, and whole runs from other frameworks' files."""

import io
import json
import resource
import subprocess
import sys

import pytest
import torch

import detkit
from detkit.autoconfig.rules import resolve
from detkit.checkpoint.convert.coco_classes import COCO_CLASSES
from detkit.checkpoint.reading import read_checkpoint
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import Trait
from detkit.errors import InputError
from detkit.training import starting_weights
from detkit.training.starting_weights import find_starting_weights
from tests import runs
from tests.checkpoint import peers

pytestmark = pytest.mark.usefixtures("mirror")

DEFAULT = "torchvision/mask_rcnn_r50_fpn_v2"
SHORT = {
    "train.max_steps": 1,
    "train.batch_size": 2,
    "train.validation_loss_images": 0,
    "preprocess.short_side": 64,
    "model.box_head.samples": 8,
    "model.rpn.test_proposals": 10,
    "model.detections.limit": 2,
    "device": "cpu",
}


@pytest.fixture
def with_norms(monkeypatch, trained):
    """Stand in for the default weights, where only their settings are read."""
    checkpoint = read_checkpoint(trained.best_checkpoint)
    checkpoint.settings.update(dict.fromkeys(schema.keys_with(Trait.HEAD_NORM), "frozen"))
    monkeypatch.setattr(starting_weights, "locate", lambda name: None)
    monkeypatch.setattr(starting_weights, "read_checkpoint", lambda name, names: checkpoint)


def test_finetune_starts_from_coco_weights(state, mirror, shapes, tmp_path, messages):
    torch.save(peers.with_classes(state, 90), content := io.BytesIO())
    entry = mirror.publish(DEFAULT, content.getvalue())
    run = detkit.train("finetune", SHORT | {"data.root": shapes, "output_dir": tmp_path / "run"})
    best = read_checkpoint(run.best_checkpoint)
    assert best.licence == entry.licence and entry.licence in messages()
    assert best.weights["backbone.body.conv1.weight"].equal(state["backbone.body.conv1.weight"])
    assert len(best.classes) == 3 and "segm" in run.metrics
    # What the weights depend on is taken over, and the rules that training cannot follow are not.
    assert not best.settings["model.roi_align.aligned"] and best.settings["model.anchors.rounded"]
    assert best.settings["preprocess.resize"] == "antialiased"
    assert best.settings["model.mask_head.paste"] == "exact"


def test_an_imported_file_is_scored_by_category_id(state, shapes, tmp_path):
    torch.save(state, tmp_path / "model.pth")
    overrides = {k: v for k, v in SHORT.items() if not k.startswith(("train", "model.box"))}
    overrides |= {"data.root": shapes, "output_dir": tmp_path}
    assert detkit.evaluate(tmp_path / "model.pth", overrides).keys() == {"bbox", "segm"}
    results = json.loads((tmp_path / "results.json").read_text())
    assert results and {row["category_id"] for row in results} <= {1, 2, 3}


def test_a_failed_download_of_default_weights_falls_back_to_imagenet(mirror, messages):
    config = Config("finetune")
    assert find_starting_weights(config) is None and len(mirror.requests) == 3
    for words in (
        DEFAULT,
        "could not be downloaded",
        "save it as",
        "starts from ImageNet weights",
    ):
        assert words in messages()
    settings = config.settings()
    assert settings.weights is None and settings.model.backbone.pretrained is True


def test_a_run_that_fell_back_says_so_last_and_in_its_files(
    mirror, shapes, tmp_path, monkeypatch, messages
):
    monkeypatch.setattr(starting_weights, "_overrides_backbone", lambda config: False)
    values = runs.values(shapes, tmp_path / "run")
    said = f"random weights of test_resnet, and not from the preset's COCO weights {DEFAULT}"
    for more in ({}, {"resume": True, "train.max_steps": 5}):
        run = detkit.train("finetune", values | more)
        assert said in messages().splitlines()[-2]
        assert said in (run.output_dir / "config.yaml").read_text()
        assert read_checkpoint(run.best_checkpoint).started_from == said


@pytest.mark.parametrize("name", [DEFAULT, "no_such_file.pth"])
def test_weights_that_the_user_named_are_never_replaced(name, shapes, tmp_path):
    overrides = {"weights": name, "data.root": shapes, "output_dir": tmp_path / "run"}
    with pytest.raises(InputError, match=name):
        detkit.train("finetune", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "choice",
    [
        {"backbone": "resnet18"},
        {"model.backbone.name": "convnext_tiny"},
        {"model.backbone.pretrained": False},
        {"weights": None},
    ],
)
def test_another_backbone_drops_the_default_weights_unfetched(choice, mirror, messages):
    config = Config("finetune", choice)
    assert find_starting_weights(config) is None and not mirror.requests
    assert config.settings().weights is None
    assert (f"COCO weights ({DEFAULT}) are not used" in messages()) == ("weights" not in choice)


@pytest.mark.usefixtures("with_norms")
@pytest.mark.parametrize(
    ("choice", "is_kept"),
    [
        ({"backbone": "resnet50"}, True),
        ({"model.anchors.aspect_ratios": [1]}, True),
        ({"model.fpn.norm": "batch"}, True),
        ({"model.fpn.norm": "none"}, False),
        ({"model": "slim"}, False),
    ],
)
def test_the_default_weights_stay_while_they_fit(choice, is_kept):
    assert (find_starting_weights(Config("finetune", choice)) is not None) == is_kept


@pytest.mark.usefixtures("with_norms")
@pytest.mark.parametrize(
    ("choice", "norm"),
    [
        ({}, "frozen"),
        ({"train.batch_size": 16}, "batch"),
        ({"train.batch_size": 16, "train.accumulate": 4}, "frozen"),
        ({"model.fpn.norm": "batch"}, "batch"),
    ],
)
def test_batch_norm_is_frozen_at_small_batches(choice, norm):
    config = Config("finetune", choice)
    settings, _ = resolve(config, None, find_starting_weights(config).settings)
    assert (settings.model.fpn.norm, settings.model.backbone.norm) == (norm, "frozen")


@pytest.mark.parametrize("kind", ["mask", "faster"])
@pytest.mark.parametrize(
    ("schedule", "start", "optimiser", "lr", "drops"),
    [
        ("1x", "resnet50.tv_in1k", "sgd", 0.005, [60_000, 80_000]),
        ("3x", "resnet50.a1_in1k", "adamw", 1e-4, [210_000, 250_000]),
    ],
)
def test_each_coco_recipe_has_a_start_that_suits_it(kind, schedule, start, optimiser, lr, drops):
    settings, _ = resolve(Config(f"{kind}_rcnn_r50_fpn_{schedule}", {"train.batch_size": 4}), None)
    assert settings.weights is None and settings.model.backbone.name == start
    assert (settings.optim.name, settings.optim.lr) == (optimiser, lr)
    assert [round(drop * settings.train.max_steps) for drop in settings.optim.drops] == drops


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "detkit", *map(str, arguments)], check=True)


@pytest.mark.slow
def test_finetune_from_a_v2_file_on_real_photos(real_data, tmp_path):
    torch.save(peers.torchvision_model("mask_v2").state_dict(), tmp_path / "v2.pth")
    nuts, run = real_data / "data/nuts", tmp_path / "run"
    data = f"data.root={nuts}"
    start = f"weights={tmp_path / 'v2.pth'}"
    run_command("train", "config=finetune", start, data, "train.max_steps=2", f"output_dir={run}")
    run_command("eval", f"checkpoint={run}", data)
    run_command("predict", f"checkpoint={run}", f"input={nuts / 'images/0.jpg'}")
    assert json.loads((run / "eval/metrics.json").read_text()).keys() == {"bbox", "segm"}
    assert len(json.loads((run / "predict/predictions.json").read_text())["categories"]) == 3
    if sys.platform == "linux":  # which counts in kilobytes
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        print(f"peak memory: {peak / 1e9:.1f} GB")
        assert peak < 8e9


@pytest.mark.slow
def test_the_coco_recipe_runs_on_coco_images(real_data, tmp_path):
    """Train from random weights at a small size, which needs no download and little time."""
    data = {"data.root": real_data / "data/coco_tiny"}
    overrides = SHORT | {"model.backbone.pretrained": False, "model.detections.score_threshold": 0}
    run = detkit.train("mask_rcnn_r50_fpn_1x", overrides | data | {"output_dir": tmp_path})
    assert read_checkpoint(run.best_checkpoint).classes == COCO_CLASSES
    detkit.evaluate(run.best_checkpoint, data)
    ids = {row["category_id"] for row in json.loads((tmp_path / "eval/results.json").read_text())}
    assert ids and ids <= {category.id for category in COCO_CLASSES}


@pytest.mark.parametrize("typed", [{}, {"model.backbone.name": "resnet50.tv_in1k"}])
def test_only_a_presets_imagenet_weights_have_a_fallback(typed, monkeypatch, messages):
    monkeypatch.setattr(starting_weights, "can_download", lambda name: "tv_in1k" not in name)
    config = Config("mask_rcnn_r50_fpn_1x", typed)
    assert starting_weights.find_starting_weights(config) is None
    name = config.settings().model.backbone.name
    assert name == ("resnet50.tv_in1k" if typed else "resnet50.a1_in1k")
    assert ("could not be downloaded" in messages()) == (not typed)
