"""Tests that need a GPU. With one, every test in tests/ops runs on it as well."""

import copy
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from detkit.ops import backends, primitives, reference
from detkit.training import fast_path_check
from detkit.training.step import TrainStep
from tests.models.test_cuda_step import make_model, make_part
from tests.ops import cases
from tests.ops.test_kernels import assert_near, dense_match, exact, pool

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def native(monkeypatch):
    """Force the native kernels, or torchvision's could pass instead after a failed self-test."""
    monkeypatch.setenv(backends.ENV_VAR, "native")
    fast_path_check.enable_fast_paths(GPU)


def test_the_fast_paths_pass_their_self_test():
    assert fast_path_check.find_failure(GPU) == ""


def test_the_self_test_passes_in_its_child():
    assert backends.cuda_loading().self_test(0, refresh=True) == ""


def test_an_illegal_access_in_the_self_test_leaves_this_process_intact(monkeypatch, tmp_path):
    child = (
        "from detkit.ops.cuda import compiler, probe\n"
        "sources = compiler.sources()\n"
        "wild = sources['roi_align.cu'].replace(b'visit(map + ', b'visit(map + (1ll << 44) + ')\n"
        "compiler.sources = lambda: sources | {'roi_align.cu': wild}\n"
        "probe.main(0)"
    )
    loading = backends.cuda_loading()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(loading, "_CHILD", ["-c", child])
    with pytest.raises(OSError, match="failed their self-test"):
        loading.load(0, forced=False)
    assert torch.ones(3, device=GPU).sum().item() == 3


def test_every_gpu_from_a_new_thread():
    for index in range(torch.cuda.device_count()):
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(pool, cases.POOLING["7x7"], torch.device("cuda", index)).result()
        assert_near(found, exact("7x7"))


def test_launches_wait_for_earlier_work_on_the_current_stream():
    case = cases.NMS["limit"]
    boxes, groups = case.boxes.to(GPU), case.groups.to(GPU)
    late = torch.zeros_like(boxes)
    backends.choose(GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # clock cycles
        kept = primitives.nms(late.copy_(boxes), groups, *case[2:]).cpu()
    assert torch.equal(kept, reference.nms(*case))


def test_a_captured_graph_replays_on_new_values():
    pooling, suppression = cases.POOLING["7x7"], cases.NMS["4500-boxes"]
    matching = cases.MATCHING["shared-candidates"]
    values = [pooling.rois, pooling.levels, pooling.gradient(), *suppression[:2], *matching]
    values += pooling.features
    inputs = [torch.zeros_like(value, device=GPU) for value in values]
    rois, levels, grad, boxes, groups, candidates, objects, *features = inputs
    sizes = [side for level in features for side in level.shape[2:]]
    scales, _, _, ratio, aligned = pooling.pooling

    def run():
        return [
            primitives.roi_align(features, rois, levels, *pooling.pooling, True),
            *primitives.roi_align_backward(
                grad, rois, levels, scales, 2, sizes, ratio, aligned, True
            ),
            primitives.nms(boxes, groups, *suppression[2:]),
            *primitives.match(candidates, objects),
        ]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()
    for target, value in zip(inputs, values, strict=True):
        target.copy_(value)
    graph.replay()
    graph.replay()
    expected = [*exact("7x7"), reference.nms(*suppression), *dense_match(*matching)]
    assert_near([output.cpu() for output in outputs], expected)


def test_the_deterministic_backward_repeats_bit_for_bit():
    case = cases.pyramid(channels=64, count=3000, size=(7, 7))
    torch.use_deterministic_algorithms(True)
    try:
        runs = [pool(case, GPU) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(runs[1:], runs[:1] * 2, atol=0, rtol=0)


def test_nms_of_many_images_stays_within_its_workspace():
    boxes = cases.random_boxes(20_000, 5000, largest=0.01).to(GPU).repeat(200, 1, 1)
    groups = torch.zeros(boxes.shape[:2], dtype=torch.int64, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = primitives.nms(boxes, groups, 0.5, 20_000)
    assert torch.cuda.max_memory_allocated() - before - kept.nbytes <= 256e6
    assert torch.equal(kept, kept[:1].expand_as(kept))


def test_the_model_finds_on_the_gpu_what_it_finds_on_the_cpu():
    model, images = make_model()[0].double(), make_part().images
    with torch.no_grad():
        expected = model.eval().predict(images)
        found = copy.deepcopy(model).to(GPU).predict(images.to(GPU))
    assert expected.valid.any()
    assert_close(list(found), list(expected), atol=1e-5, rtol=1e-5, check_device=False)


@pytest.mark.parametrize(
    "overrides",
    [{"train.precision": "auto"}, {"train.precision": "fp16", "optim.name": "sgd"}],
    ids=["adamw-auto", "sgd-fp16"],
)
def test_a_step_never_synchronises(overrides):
    model, settings = make_model(overrides)
    train_step, parts = TrainStep(model.to(GPU).train(), settings, GPU), [make_part()]
    train_step(parts, 1e-3)  # loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = train_step(parts, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report["loss"].isfinite()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_silent(tool):
    probe = backends.cuda_loading().probe
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # CUDA's libraries probe for functions that are missing.
    sanitizer += ["--report-api-errors", "no"]
    child = subprocess.run(
        [*sanitizer, sys.executable, "-m", probe.__name__, "0"],
        # Each tensor gets its own allocation, so that an access just past it is an error.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stdout[-4000:]
    assert probe.VERDICT in [line.strip() for line in child.stdout.splitlines()]
