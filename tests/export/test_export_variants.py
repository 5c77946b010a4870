"""Other models and options. Each is an export of its own, with its own check."""

import json
import subprocess
import sys

import onnx
import pytest
import torch
from PIL import Image

import detkit
from tests import runs
from tests.checkpoint import peers
from tests.export.exports import (
    OUTPUTS,
    assert_same_detections,
    assert_same_masks,
    export,
    open_file,
    predictor,
    scene,
)

pytestmark = pytest.mark.slow

SMALL = {"preprocess.short_side": 150, "model.rpn.test_proposals": 40, "model.detections.limit": 15}


def description(path):
    return json.loads(path.with_name("model.json").read_text())


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_a_fixed_size(format, trained, shapes, tmp_path):
    settings = {"export.input_size": [100, 150], "input": f"{shapes}/images/val_*"}
    path, image = (
        export(trained.best_checkpoint, tmp_path, format, settings),
        scene(shapes, (100, 150)),
    )
    assert description(path)["input"]["shape"] == [100, 150, 3]
    expected = predictor(trained.best_checkpoint)(image)
    assert len(expected) > 0
    assert_same_detections(open_file(path, format)(image), expected)
    if format == "onnx":
        graph = onnx.load(path).graph
        assert [d.dim_value for d in graph.input[0].type.tensor_type.shape.dim] == [100, 150, 3]
        assert len(predictor(path)(image)) == len(expected)
        with pytest.raises(detkit.InputError, match=r"\[100,150\] only, not \[64,96\]"):
            predictor(path)(scene(shapes))


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_an_untrained_faster_rcnn_that_does_not_resize(format, shapes, tmp_path):
    """Its scores are all alike, and on a blank image they tie."""
    changes = {"model__mask_head__enabled": False, "preprocess__short_side": None}
    checkpoint = runs.train(shapes, tmp_path / "run", **changes).best_checkpoint
    path = export(checkpoint, tmp_path, format)
    assert description(path)["paste"] == "none"
    assert description(path)["check"]["detections"] > 100
    assert list(open_file(path, format)(scene(shapes))) == OUTPUTS[:4]


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_fine_masks_a_foundation_model_and_soft_nms(format, trained_fine, shapes, tmp_path):
    keys = {"model.detections.soft_nms": True, "model.detections.class_agnostic_nms": True}
    path = export(trained_fine.best_checkpoint, tmp_path, format, keys)
    image = scene(shapes, (150, 130))
    outputs = open_file(path, format)(image)
    assert list(outputs) == [*OUTPUTS, "mask_coefficients", "mask_bases", "mask_scale"]
    assert description(path)["outputs"][-2]["shape"] == [8, "canvas_height", "canvas_width"]
    expected = predictor(trained_fine.best_checkpoint, keys)(image)
    assert_same_detections({name: outputs[name] for name in OUTPUTS}, expected)
    if format == "onnx":
        assert_same_masks(predictor(path)(image).masks, expected)


def test_onnx_remembers_the_held_out_images(shapes, tmp_path, messages):
    run = runs.train(shapes / "train.json", tmp_path / "run")
    path = export(run.best_checkpoint, tmp_path)
    detkit.evaluate(path, {"data.root": shapes / "train.json", "output_dir": tmp_path / "eval"})
    assert f"the {len(description(path)['held_out'])} images that training held out" in messages()


@pytest.mark.parametrize(("kind", "format"), [("mask_v1", "pt2"), ("mask_v2", "onnx")])
def test_torchvision(kind, format, shapes, tmp_path):
    limits = {"min_size": 150, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 15}
    model, image = peers.torchvision_model(kind, **limits), peers.drawn_image(shapes)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    path = export(tmp_path / "model.pth", tmp_path, format, SMALL)
    assert description(path)["paste"] == "whole_pixels"
    expected = predictor(tmp_path / "model.pth", SMALL)(image)
    assert len(expected) == 15
    assert_same_detections(open_file(path, format)(image), expected)
    if format == "onnx":
        assert peers.matched_share(peers.torchvisions(model, image), peers.ours(path, image)) == 1


def test_detectron2_at_full_size(real_data, tmp_path):
    folder, checkpoint = real_data / "reference/detectron2", tmp_path / "model.pkl"
    words = [sys.executable, folder / "make_checkpoint.py", "mask_rcnn_R_50_FPN", checkpoint]
    subprocess.run(words, check=True)
    path, image = export(checkpoint, tmp_path), Image.open(folder / "image.png")
    expected = peers.ours(checkpoint, image)
    assert len(expected.scores) > 10
    assert peers.matched_share(expected, peers.ours(path, image)) >= 0.98
