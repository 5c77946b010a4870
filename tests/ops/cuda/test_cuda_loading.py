"""Which backend is chosen after each outcome of the CUDA self-test, on a fake GPU."""

import json
import logging
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import detkit
from detkit.commands import doctor
from detkit.errors import InputError
from detkit.ops import backends, reference
from detkit.ops.cuda import compiler, driver, loading, probe
from tests.tiny import TINY

GPU = torch.device("cuda", 0)
PASSES = f"print('{probe.VERDICT}')"
FAILS = f"print('{probe.VERDICT} wrong answers from NMS')"
# The real self-test, run on kernels whose NMS ignores the threshold.
TESTS_WRONG_KERNELS = """
import torch, types
from detkit.ops import reference
from detkit.ops.cuda import probe
wrong = types.SimpleNamespace(**vars(reference))
wrong.nms = lambda boxes, groups, threshold, limit: reference.nms(boxes, groups, 0.5, limit)
probe.print_verdict(lambda: wrong, torch.device("cpu"))
"""


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch, reset_backend_choice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(driver, "version", lambda: 13000)
    monkeypatch.setattr(driver, "Module", lambda *_: None)
    monkeypatch.setattr(compiler, "build", lambda _: b"image")


@pytest.fixture
def choose_after(monkeypatch):
    """A function that chooses a backend as a new process would, with `code` as the self-test."""

    def choose(code):
        monkeypatch.setattr(loading, "_CHILD", ["-c", code])
        backends._choose.cache_clear()
        return backends.choose(GPU)

    return choose


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_cuda_pass_is_cached(choose_after, caplog):
    assert [choose_after(code).name for code in (PASSES, FAILS)] == ["native"] * 2
    assert not warnings(caplog)


def test_cuda_wrong_answer_is_cached(choose_after):
    for code in (FAILS, PASSES):
        choice = choose_after(code)
        assert choice.name == "torchvision"
        assert "wrong answers from NMS" in choice.reasons[0]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (driver, "version", 13010),
        (compiler, "build", b"new image"),
        (torch.cuda, "get_device_name", "Other GPU"),
    ],
)
def test_cuda_verdict_holds_for_one_driver_code_and_gpu(
    choose_after, monkeypatch, owner, name, value
):
    choose_after(FAILS)
    monkeypatch.setattr(owner, name, lambda *_: value)
    assert choose_after(PASSES).name == "native"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise RuntimeError('CUDA error: device busy')", "device busy"),
        ("import os; os._exit(9)", "exit status 9"),
        ("import time; time.sleep(60)", "took over"),
    ],
)
def test_cuda_child_without_a_verdict_is_not_cached(choose_after, monkeypatch, code, reason):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_TIMEOUT_SECONDS", 0.2 if "sleep" in code else 60)
        choice = choose_after(code)
    assert choice.name == "torchvision"
    assert reason in choice.reasons[0]
    assert choose_after(PASSES).name == "native"


def test_cuda_child_that_cannot_start_is_not_cached(choose_after, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "missing"))
        assert "could not start" in choose_after(PASSES).reasons[0]
    assert choose_after(PASSES).name == "native"


def test_cuda_real_child_gives_no_verdict_without_a_gpu(monkeypatch, cache_folder):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(loading.NoVerdictError, match=r"NVIDIA|CUDA|cuda"):
        loading.self_test(0)
    assert not list(cache_folder.glob("*.verdict"))


def test_cuda_illegal_access_is_a_verdict_and_a_full_gpu_is_not(capsys):
    def kernels_that_raise(error):
        def fail(*_):
            raise error

        return lambda: SimpleNamespace(**vars(reference) | {"roi_align": fail})

    cpu = torch.device("cpu")
    for error in (
        torch.OutOfMemoryError("CUDA out of memory"),
        driver.DriverError("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        driver.DriverError("cuLaunchKernel failed with CUDA_ERROR_ECC_UNCORRECTABLE"),
    ):
        with pytest.raises(RuntimeError):
            probe.print_verdict(kernels_that_raise(error), cpu)
    assert probe.VERDICT not in capsys.readouterr().out
    probe.print_verdict(kernels_that_raise(RuntimeError("an illegal memory access")), cpu)
    assert f"{probe.VERDICT} an illegal memory access" in capsys.readouterr().out


def test_cuda_forcing_accepts_untested_kernels_but_not_wrong_ones(choose_after, monkeypatch):
    monkeypatch.setenv("DETKIT_KERNELS", "native")
    assert choose_after("raise SystemExit(1)").name == "native"
    with pytest.raises(InputError, match=r"cannot be used.*wrong answers"):
        choose_after(FAILS)


def test_cuda_first_use_during_a_capture_is_refused(choose_after, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before capturing"):
        choose_after(PASSES)


def test_cuda_without_the_bindings_says_what_to_install(monkeypatch):
    monkeypatch.delattr("detkit.ops.cuda.loading")
    monkeypatch.setitem(sys.modules, "detkit.ops.cuda.loading", None)
    choice = backends.choose(GPU)
    assert choice.name == "torchvision"
    assert "install the package cuda-bindings==" in choice.reasons[0]


def test_cuda_doctor_refreshes_a_verdict(choose_after, monkeypatch, messages):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    choose_after(FAILS)
    doctor.run()
    assert "self-test of the native kernels: FAILED, wrong answers from NMS" in messages()
    assert "  kernels: torchvision\n  The native kernels cannot run on cuda:0" in messages()

    monkeypatch.setattr(loading, "_CHILD", ["-c", PASSES])
    backends._choose.cache_clear()
    doctor.run()
    assert messages().endswith("native kernels: passed\n  kernels: native (CUDA)")


def test_cuda_failed_self_test_leaves_training_to_torchvision_with_one_warning(
    monkeypatch, caplog, shapes, tmp_path
):
    monkeypatch.setattr(loading, "_CHILD", ["-c", TESTS_WRONG_KERNELS])
    # The tensors stay on the CPU, but get the kernels that the GPU would.
    monkeypatch.setitem(backends._LOADERS, "native", lambda _: backends._native(GPU))
    run = {"train.max_steps": 3, "data.root": shapes, "output_dir": tmp_path / "run"}
    detkit.train("quickstart", TINY | run)

    (warning,) = [text for text in warnings(caplog) if "kernels" in text]
    assert "wrong answers from NMS in float32, NMS in float64" in warning
    assert "Using the torchvision kernels" in warning
    records = map(json.loads, (tmp_path / "run" / "log.jsonl").read_text().splitlines())
    losses = {record["step"]: record["loss"] for record in records if "loss" in record}
    assert math.isfinite(losses[3])
