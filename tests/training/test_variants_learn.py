"""Each variant overfits a few generated images, and its exported file agrees with it."""

import json

import numpy as np
import pytest

import detkit
from detkit.data.synthetic import generate_shapes
from tests import runs
from tests.export.exports import assert_same_detections, export, open_file, predictor, scene
from tests.skeletons import NAMES, WITH_KEYPOINTS, add_keypoints

pytestmark = pytest.mark.slow


def overfit(tmp_path, steps, changes):
    data = add_keypoints(generate_shapes(tmp_path / "data", train=1, val=4, size=(64, 96)))
    name = "shape_keypoints_val.json"
    same = {f"data.{split}.annotations": str(data / name) for split in ("train", "val")}
    length = {"train.max_steps": steps, "augment.horizontal_flip": 0, "model.detections.limit": 20}
    run = runs.train(data, tmp_path / "run", **same, **length, **changes)
    figures = {task: round(own["AP50"], 3) for task, own in run.metrics.items()}
    print(f"AP50 after {steps} steps: {figures}")
    assert len(figures) == 2 and min(figures.values()) >= 0.9

    path = export(run.best_checkpoint, tmp_path, settings={"input": f"{data}/images/val_*"})
    described = json.loads(path.with_name("model.json").read_text())
    print(described["check"])
    outputs, expected = open_file(path, "onnx")(scene(data)), predictor(run.output_dir)(scene(data))
    assert len(expected) > 0
    assert_same_detections(outputs, expected)
    scored = detkit.evaluate(path, same | {"output_dir": tmp_path / "eval"})
    for task, own in run.metrics.items():
        assert scored[task]["AP"] == pytest.approx(own["AP"], abs=0.01)
    return described, outputs, expected


def test_cascade(tmp_path):
    overfit(tmp_path, 200, {"model.cascade.enabled": True})


def test_keypoints(tmp_path):
    described, outputs, expected = overfit(tmp_path, 250, WITH_KEYPOINTS)
    assert described["keypoint_names"] == NAMES
    np.testing.assert_allclose(outputs["keypoints"][: len(expected)], expected.keypoints, atol=0.05)


def test_a_cascade_with_keypoints_as_a_pt2_file(shapes, tmp_path):
    data = add_keypoints(generate_shapes(tmp_path / "data", train=4, val=1, size=(64, 96)))
    changes = WITH_KEYPOINTS | {"model.cascade.enabled": True, "model.detections.limit": 5}
    run = runs.train(data, tmp_path / "run", **changes)
    outputs = open_file(export(run.best_checkpoint, tmp_path, "pt2"), "pt2")(scene(shapes))
    expected = predictor(run.best_checkpoint)(scene(shapes))
    assert len(expected) == 5
    np.testing.assert_allclose(outputs["keypoints"], expected.keypoints, atol=0.05)
