"""A run folder that commit ad35fc9 wrote, which every later release must resume and open.

It trained a tiny cascade on `train.json` of the `shapes` fixture, and was interrupted after 5 of
8 steps. `uninterrupted.jsonl` is that commit's log of the same run without the interruption.
"""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from tests.runs import lines

STORED = Path(__file__).with_name("version_1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def assert_like_the_uninterrupted_run(folder):
    log, expected = lines(folder / "log.jsonl"), lines(STORED / "uninterrupted.jsonl")
    assert [list(line) for line in log] == [list(line) for line in expected]
    assert [line["lr"] for line in log] == pytest.approx([line["lr"] for line in expected])
    # Rounding on another processor can change which RoIs are sampled, but not which anchors.
    for name in ("loss_rpn_objectness", "loss_rpn_box"):
        assert [line[name] for line in log] == pytest.approx([e[name] for e in expected], rel=5e-3)


def test_it_resumes(folder, shapes):
    words = ["resume=true", f"output_dir={folder}", f"data.root={shapes / 'train.json'}"]
    assert main(["train", *words]) == 0
    assert_like_the_uninterrupted_run(folder)
    assert lines(folder / "log.jsonl")[:5] == lines(STORED / "run/log.jsonl")
    assert [line["step"] for line in lines(folder / "validation.jsonl")] == [4, 8]
    last = read_checkpoint(folder / "last.pt")
    assert {int(own["step"]) for own in last.training["stepper"]["optimizer"].values()} == {8}
    assert last.held_out == json.loads((STORED / "run/held_out.json").read_text())
    curve = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
    assert [point.step for point in curve] == [*range(1, 9)]


def test_its_config_repeats_it(shapes, tmp_path):
    overrides = {"data.root": shapes / "train.json", "output_dir": tmp_path}
    detkit.train(STORED / "run/config.yaml", overrides)
    assert_like_the_uninterrupted_run(tmp_path)


def test_its_best_model_is_scored_on_its_held_out_images(folder, shapes):
    metrics = detkit.evaluate(folder, {"data.root": shapes / "train.json"})
    stored = json.loads((folder / "metrics.json").read_text())
    for name, own in stored["bbox"]["per_class"].items():
        assert metrics["bbox"]["per_class"][name]["objects"] == own["objects"]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (detkit, "Hook Images InputError Prediction Predictor Run Targets"),
        (detkit, "build_model evaluate train"),
        (detkit.ops, "RoIAlign batched_nms multilevel_roi_align nms roi_align"),
    ],
)
def test_the_released_names_import(module, names):
    assert set(names.split()) <= set(module.__all__)
    assert all(callable(getattr(module, name)) for name in module.__all__)
