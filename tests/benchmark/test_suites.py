"""The benchmarks at toy sizes: that they run and check their answers, never how fast."""

import json

import pytest
import torch

from detkit import ops
from detkit.benchmark import data, models, timing
from detkit.benchmark import ops as ops_suite
from detkit.cli import main

CPU = torch.device("cpu")


def run(suite, folder):
    assert main(["benchmark", f"suite={suite}", "device=cpu", f"output_dir={folder}"]) == 0
    content = json.loads((folder / "benchmark.json").read_text())
    assert content["machine"]["kernels"] == "native"
    for case in content["cases"]:
        assert case["peer"] and case["speedup"] == case["peer_seconds"] / case["seconds"]
    return {case["name"]: case for case in content["cases"]}


def test_sides_take_turns_and_medians_are_compared(monkeypatch):
    seconds, order = {"ours": iter([1, 9, 2]), "theirs": iter([6, 6, 6])}, []
    monkeypatch.setattr(
        timing, "time_call", lambda work, *_: order.append(work) or next(seconds[work])
    )
    case = timing.compare("case", "ours", {"baseline": "theirs"}, CPU, rounds=3, warm_up=False)
    assert order == ["ours", "theirs"] * 3
    assert (case["seconds"], case["spread"], case["speedup"]) == (2, 4, 3)


def test_a_wrong_answer_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "nms", lambda boxes, scores, threshold: scores.argsort()[:5])
    with pytest.raises(AssertionError):
        ops_suite._suppression(
            "nms", "nms", ops_suite.clustered_boxes(100, 5), torch.rand(100), 0.5
        )


def test_both_readers_see_the_generated_file_alike(tmp_path):
    case = data._annotations_case(data.write_like_coco(tmp_path / "labels.json", 118), 118)
    assert case["objects"] == 860


@pytest.mark.slow
def test_the_model_suites(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_MODELS", {"r18": ("resnet18", (128, 160))})
    assert run("train", tmp_path)["train_step_r18"]["foreground_rois"] > 14
    assert run("infer", tmp_path)["infer_r18"]["detections"] == 30


@pytest.mark.slow
def test_the_data_suite(tmp_path):
    assert run("data", tmp_path)["load_images"]["images"] == 48
