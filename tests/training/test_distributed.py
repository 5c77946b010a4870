"""Training and evaluation in two CPU processes."""

import json

import pytest

import detkit
from tests.runs import arguments, finish, launch, losses


def test_two_processes_train_and_score_as_one_does(shapes, tmp_path):
    """Each batch is one image with objects and one without, so one process always has none."""
    content = json.loads((shapes / "train.json").read_text())
    content["images"] = content["images"][:2]
    content["annotations"] = [e for e in content["annotations"] if e["image_id"] == 1]
    (tmp_path / "two.json").write_text(json.dumps(content))
    changes = {
        "data__train__annotations": str(tmp_path / "two.json"),
        "optim__name": "sgd",
        "optim__lr": 0.02,
        "train__max_steps": 5,
    }
    finish(launch("train", *arguments(shapes, tmp_path / "one", train__accumulate=2, **changes)))
    output = finish(launch("train", *arguments(shapes, tmp_path / "two", **changes), processes=2))
    assert output.count("The best model is") == 1
    assert len(list((tmp_path / "two").glob("events.*"))) == 1
    for one, two in zip(losses(tmp_path / "one"), losses(tmp_path / "two"), strict=True):
        assert two == pytest.approx(one, rel=1e-4)  # the gradient's norm is among these


def test_sharded_evaluation_scores_each_image_once(trained, shapes, tmp_path):
    content = json.loads((shapes / "train.json").read_text())
    content["images"] = content["images"][:11]  # which two processes cannot share evenly
    (tmp_path / "odd.json").write_text(json.dumps(content))
    data = {"data.root": shapes, "data.val.annotations": tmp_path / "odd.json", "device": "cpu"}
    alone = detkit.evaluate(trained.best_checkpoint, {**data, "output_dir": tmp_path / "one"})
    words = [f"{key}={value}" for key, value in data.items()]
    words += [f"checkpoint={trained.best_checkpoint}", f"output_dir={tmp_path / 'two'}"]
    finish(launch("eval", *words, processes=2))
    shared = json.loads((tmp_path / "two/metrics.json").read_text())
    for task in ("bbox", "segm"):
        assert alone[task]["AP"] > 0
        assert shared[task]["AP"] == pytest.approx(alone[task]["AP"], abs=1e-9)
