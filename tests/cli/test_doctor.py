"""The doctor's report on the CPU. tests/ops/cuda/test_cuda_loading.py covers GPUs."""

import pytest
import torch

import detkit
from detkit.cli import main
from detkit.commands import doctor
from detkit.ops.cpu import kernels


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("DETKIT_KERNELS", raising=False)


def test_versions_kernels_and_self_test(messages):
    assert doctor.run()
    for fact in (
        f"detkit {detkit.__version__}",
        "torchvision 0.",
        "kernels: native (C++",
        "No GPU",
    ):
        assert fact in messages()
    assert "self-test: passed" in messages()


def test_a_forced_backend_is_explained(monkeypatch, messages):
    monkeypatch.setenv("DETKIT_KERNELS", "torchvision")
    doctor.run()
    assert "DETKIT_KERNELS=torchvision is set" in messages()
    assert "kernels: torchvision\n  self-test: passed" in messages()


def test_a_wrong_kernel_is_named(monkeypatch, messages):
    match = kernels.match
    monkeypatch.setattr(kernels, "match", lambda boxes, objects: match(boxes + 1, objects))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert "FAILED, wrong answers from matching in float32, matching in float64" in messages()
