"""The benchmarks at toy sizes: that they run and check their answers, never how fast."""

import json
import shutil

import pytest
import timm
import torch

from detkit import ops
from detkit.benchmark import (
    baselines,
    data,
    finetune,
    finetune_baseline,
    models,
    scaling,
    suites,
    timing,
)
from detkit.benchmark import ops as ops_suite
from detkit.cli import main
from detkit.config.compose import Config
from detkit.config.schema import PreprocessSettings
from tests.coco_files import annotation, content, load, write
from tests.runs import lines
from tests.tiny import TINY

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


@pytest.mark.parametrize(
    ("dtype", "has_bf16", "others"),
    [
        (torch.float32, False, {"channels last, compiled": torch.float32}),
        (
            torch.float32,
            True,
            dict.fromkeys(["channels last, bf16", "channels last, bf16, compiled"], torch.bfloat16),
        ),
        (torch.bfloat16, True, {"fp32": torch.float32, "channels last, compiled": torch.bfloat16}),
    ],
)
def test_torchvision_is_also_timed_at_its_best(dtype, has_bf16, others, monkeypatch):
    monkeypatch.setattr(baselines, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(baselines, "_compile", lambda model: model)
    made = baselines.make_baselines(torch.nn.Conv2d(3, 4, 3), dtype, CPU, compiled=True)
    dtypes = {name.removeprefix("torchvision, "): own.dtype for name, own in made.items()}
    assert dtypes == {"torchvision": dtype, "channels last": dtype} | others
    for name, own in made.items():
        assert own.model.weight.is_contiguous() != ("channels last" in name)


def test_a_wrong_answer_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "nms", lambda boxes, scores, threshold: scores.argsort()[:5])
    with pytest.raises(AssertionError):
        ops_suite._suppression(
            "nms", "nms", ops_suite.clustered_boxes(100, 5), torch.rand(100), 0.5
        )


def test_the_ops_suite_times_the_cpus_layers_against_torchs(monkeypatch):
    plain, x = torch.nn.Linear(256, 128), torch.randn(128, 256)
    case = ops_suite._layer("linear", plain, x)
    assert (case["name"], case["peer"]) == ("linear", "torch")
    monkeypatch.setattr(ops_suite.layers, "linear", lambda x, weight, bias: x @ weight.T)
    with pytest.raises(AssertionError, match="not close"):
        ops_suite._layer("linear", plain, x)


def test_both_readers_see_the_generated_file_alike(tmp_path):
    case = data._annotations_case(data.write_like_coco(tmp_path / "labels.json", 118), 118)
    assert case["objects"] == 860


@pytest.mark.parametrize(
    ("job", "sizes"),
    [
        (scaling._merge_tiles, (4, 9)),
        (scaling._find_images, (6, 12)),
        (lambda count, folder: scaling._score(folder, count, 2, 3), (10, 20)),
        (scaling._load_crops, (100_000, 200_000)),
        pytest.param(scaling._validate_in_a_budget, (50_000, 100_000), marks=pytest.mark.slow),
    ],
)
def test_a_scaling_job_is_measured_at_two_sizes(job, sizes, monkeypatch):
    seconds = iter([3, 2, 4, 9, 8, 10])
    monkeypatch.setattr(scaling, "_cpu_seconds", lambda work: next(seconds))
    case = scaling.measure("job", job, *sizes)
    assert (case["sizes"], case["time_ratio"]) == (list(sizes), 4)
    assert "time_ratio 4" in suites._show(case)


@pytest.mark.slow
def test_the_model_suites(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_MODELS", {"r18": ("resnet18", (128, 160))})
    assert run("train", tmp_path)["train_step_r18"]["foreground_rois"] > 14
    assert run("infer", tmp_path)["infer_r18"]["detections"] == 30


@pytest.mark.slow
def test_the_data_suite(tmp_path):
    assert run("data", tmp_path)["load_images"]["images"] == 48


def test_the_baseline_trains_on_the_true_masks(tmp_path):
    stripes = [[x, 0, x + 1, 0, x + 1, 300, x, 300] for x in range(0, 300, 2)]
    entry = annotation(box=(0, 0, 299, 300), segmentation=stripes)
    for name in ("train", "val"):
        labels = content([entry], 1, prefix=name, size=(300, 300))
        write(tmp_path / f"{name}.json", labels, tmp_path / "images")
    preprocess = PreprocessSettings(short_side=300)
    item = finetune_baseline._resized_example(load(tmp_path).train, 0, preprocess)
    assert item["masks"][0].equal(torch.tensor([1, 0], dtype=torch.uint8).repeat(300, 150))


@pytest.mark.slow
def test_finetune_compares_on_each_set(shapes, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda n, **k: create(n, **k | {"pretrained": False}))
    other = shutil.copytree(shapes, tmp_path / "other")
    monkeypatch.setattr(finetune, "Config", lambda name, keys: Config(name, TINY | keys))
    words = ["suite=finetune", "train.max_minutes=0.1", f"output_dir={tmp_path / 'out'}"]
    assert main(["benchmark", *words, f"sets=[{shapes},{tmp_path / 'missing'}]"]) == 2
    assert not list(tmp_path.glob("out/*"))
    assert main(["benchmark", *words, f"sets=[{shapes},{other}]"]) == 0
    cases = json.loads((tmp_path / "out/benchmark.json").read_text())["cases"]
    assert [case["name"] for case in cases] == [str(shapes), str(other)]
    for number, case in enumerate(cases, 1):
        last = lines(tmp_path / f"out/finetune_{number}/validation.jsonl")[-1]
        assert case["steps"] == last["step"] and case["peer_steps"] > 0
        assert sum(case["last_AP"].values()) <= sum(case["AP"].values())


def test_the_predict_suite_runs_the_command_on_copies(
    trained, shapes, tmp_path, monkeypatch, messages
):
    monkeypatch.setattr("detkit.benchmark.prediction._PHOTOS", 6)
    words = ["benchmark", "suite=predict", f"output_dir={tmp_path}"]
    assert main(words) == 2
    assert main([*words, f"checkpoint={trained.best_checkpoint}", f"input={shapes}/*/val_*"]) == 0
    (case,) = json.loads((tmp_path / "benchmark.json").read_text())["cases"]
    assert case["images_per_second"] == 6 / case["seconds"] and "in 6 images" in messages()
