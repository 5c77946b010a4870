"""A keypoint model through every command."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.commands.check_data import check_data
from detkit.commands.predict import predict
from detkit.config.compose import Config
from detkit.inference.drawing import Overlay, class_color, draw_overlays
from detkit.inference.tiling import detect_in_tiles
from detkit.structures import Instances
from tests import runs
from tests.skeletons import NAMES, WITH_KEYPOINTS, add_keypoints

BOTH = WITH_KEYPOINTS | {"model.cascade.enabled": True, "model.detections.limit": 5}


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    return add_keypoints(shutil.copytree(shapes, tmp_path_factory.mktemp("marked") / "data"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return runs.train(data, tmp_path_factory.mktemp("run"), **BOTH)


def test_a_resumed_run_is_the_same_run(run, data, tmp_path):
    class Stop(detkit.Hook):
        def on_step(self, record):
            if record["step"] == 3:
                raise KeyError

    with pytest.raises(KeyError):
        runs.train(data, tmp_path, [Stop()], train__checkpoint_every_steps=2, **BOTH)
    resumed = detkit.train("quickstart", {"output_dir": tmp_path, "resume": True})
    assert runs.losses(tmp_path) == runs.losses(run.output_dir) and resumed.metrics == run.metrics
    assert {"loss_keypoint", "loss_box_3"} <= runs.losses(tmp_path)[0].keys()


def test_eval_matches_points_by_name_and_writes_them_in_the_files_order(run, data, tmp_path):
    usual = detkit.evaluate(run.best_checkpoint, {"data.root": data, "output_dir": tmp_path / "a"})
    assert usual == run.metrics and list(usual) == ["bbox", "keypoints"]
    content = json.loads((data / "shape_keypoints_val.json").read_text())
    for category in content["categories"]:
        category["keypoints"] = NAMES[::-1]
    for entry in content["annotations"]:
        entry["keypoints"] = np.reshape(entry["keypoints"], (3, 3))[::-1].ravel().tolist()
    (tmp_path / "turned.json").write_text(json.dumps(content))
    turned = {"data.root": data, "data.val.annotations": tmp_path / "turned.json"}
    assert detkit.evaluate(run.best_checkpoint, turned | {"output_dir": tmp_path / "b"}) == usual
    a, b = (json.loads((tmp_path / name / "results.json").read_text())[0] for name in "ab")
    assert a["keypoints"][:3] == b["keypoints"][6:] != b["keypoints"][:3]


def test_predictions_are_a_keypoint_data_set(run, data, tmp_path):
    image = data / "images/val_001.jpg"
    keys = {"checkpoint": run.best_checkpoint, "input": image, "predict.score_threshold": 0.05}
    predict(Config(None, keys | {"output_dir": tmp_path / "found"}))
    content = json.loads((tmp_path / "found/predictions.json").read_text())
    assert content["categories"][0]["skeleton"] == [[1, 2], [1, 3]]
    predictor = detkit.Predictor(run.best_checkpoint, 0.05)
    found = predictor(image)
    written = torch.tensor([entry["keypoints"] for entry in content["annotations"]])
    expected = found.keypoints - torch.tensor([0.5, 0.5, 0])
    torch.testing.assert_close(written.reshape(5, 3, 3), expected, atol=1e-3, rtol=0)
    assert predictor.keypoint_names == NAMES and found.above(1).keypoints.shape == (0, 3, 3)

    keys = {"data.root": tmp_path / "found", "model.keypoint_head.enabled": True}
    check_data(Config(None, keys | {"output_dir": tmp_path / "check"}))
    assert json.loads((tmp_path / "check/summary.json").read_text())["train"]["keypoints"] == NAMES


def test_tiles_give_each_point_from_the_tile_that_sees_it():
    """A bar across the seam, with a point at each end and a third that its class lacks."""
    pieces = iter(
        [
            ([10, 20, 100, 40], [[12, 30, 0.5], [99, 30, 0.01], [0, 0, 0]]),
            ([0, 20, 90, 40], [[1, 30, 0.01], [88, 30, 0.5], [0, 0, 0]]),
        ]
    )

    def detect(tile):
        box, points = (torch.tensor([part]).float() for part in next(pieces))
        return Instances(box, torch.ones(1), torch.zeros(1).long(), keypoints=points)

    found = detect_in_tiles(detect, Image.new("RGB", (170, 100)), 100, 0.25, 0.5)
    assert found.keypoints.tolist() == [[[12, 30, 0.5], [158, 30, 0.5], [0, 0, 0]]]


def test_pictures_show_the_points_and_edges_that_have_a_score():
    mark = Overlay([5, 5, 95, 95], 0, "", points=[[20, 50, 0.5], [80, 50, 0.5], [50, 80, 0]])
    picture = draw_overlays(Image.new("RGB", (100, 100)), [mark], 200, [(0, 1), (1, 2)])
    colours = [picture.getpixel(at) for at in ((160, 100), (100, 100), (100, 160), (130, 130))]
    assert colours == [class_color(1), (255, 255, 255), (0, 0, 0), (0, 0, 0)]


def test_a_data_set_of_results_is_matched_by_the_names_of_its_points(data, tmp_path):
    ground_truth = data / "shape_keypoints_val.json"
    content = json.loads(ground_truth.read_text())
    for category in content["categories"]:
        category["keypoints"] = NAMES[::-1]
    for entry in content["annotations"]:
        entry["keypoints"] = np.reshape(entry["keypoints"], (3, 3))[::-1].ravel().tolist()
        entry["score"] = 1
    (tmp_path / "found.json").write_text(json.dumps(content))
    keys = {"predictions": tmp_path / "found.json", "data.val.annotations": ground_truth}
    metrics = detkit.evaluate(None, keys | {"output_dir": tmp_path / "eval"})
    assert metrics["keypoints"]["AP"] == pytest.approx(1)


def test_check_data_says_when_there_are_no_keypoints(shapes, tmp_path):
    keys = {"data.root": shapes, "model.keypoint_head.enabled": True, "output_dir": tmp_path}
    with pytest.raises(detkit.InputError, match=r"train\.json.*keypoint"):
        check_data(Config("finetune_lite", keys))
    assert (tmp_path / "report.html").exists()
