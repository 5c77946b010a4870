"""Tests that need the emulated driver. test_cuda_emulated.py runs them in its child process."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as api

from detkit.ops import backends, primitives, reference, selftest
from detkit.ops.cuda import driver, kernels, suppression
from tests.ops import cases, test_kernels
from tests.ops.cuda import emulator

pytestmark = pytest.mark.usefixtures("device")
LIBRARY = ctypes.CDLL("libcuda.so.1")


def test_a_launch_takes_its_gpus_context_and_stream_from_any_thread():
    gpus = [kernels.Kernels(emulator.image(), index) for index in range(2)]
    case = cases.nms_case(9)

    def launch(index):
        assert torch.equal(gpus[index].nms(*case), reference.nms(*case))
        return (
            ctypes.c_int.in_dll(LIBRARY, "emulator_last_gpu").value,
            ctypes.c_void_p.in_dll(LIBRARY, "emulator_last_stream").value,
            LIBRARY.emulator_context_depth(),
        )

    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(launch, [1, 0])) == [(1, 101, 0), (0, 100, 0)]


def test_pytorchs_default_stream_is_the_legacy_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    primitives.nms(*cases.nms_case(9))
    assert ctypes.c_void_p.in_dll(LIBRARY, "emulator_last_stream").value == api.CU_STREAM_LEGACY


def test_the_drivers_errors_are_raised_and_the_context_is_restored():
    with pytest.raises(driver.DriverError, match=r"cuDeviceGet .* CUDA_ERROR_INVALID_DEVICE"):
        driver.Module(emulator.image(), [], 5)
    with pytest.raises(driver.DriverError, match=r"cuModuleLoadData .* CUDA_ERROR_INVALID_IMAGE"):
        driver.Module(b"/no/such/image", [], 0)
    module = driver.Module(emulator.image(), ["nms_scan"], 0)
    with pytest.raises(driver.DriverError, match=r"cuLaunchKernel .* CUDA_ERROR_INVALID_VALUE"):
        module.launch("nms_scan", (1, 1, 70_000), (256,), suppression.Chunk())
    assert LIBRARY.emulator_context_depth() == 0
    assert driver.version() == 12080


def test_blocks_stride_over_more_tasks_than_the_grid_holds(device, either_backward, monkeypatch):
    monkeypatch.setattr(driver, "MAX_GRID", (2, 65535, 65535))
    test_kernels.assert_near(
        test_kernels.pool(cases.POOLING["7x7"], device), test_kernels.exact("7x7")
    )
    case = cases.MATCHING["shared-candidates"]
    assert all(map(torch.equal, primitives.match(*case), reference.match(*case)))


@pytest.mark.parametrize("channels", [8, 3])
@pytest.mark.parametrize(("side", "channels_last"), [(1, False), (2, True)])
def test_pooled_values_can_be_changed_in_place(channels, side, channels_last):
    features = torch.ones(1, channels, 6, 6, requires_grad=True)
    rois, levels = torch.tensor([[0.0, 1, 1, 5, 5]]), torch.tensor([0])
    pooled = primitives.roi_align(
        [features], rois, levels, [1.0], side, side, 2, True, channels_last
    )
    pooled.mul_(3).sum().backward()
    assert features.grad.sum().item() == pytest.approx(3 * channels * side**2)


@pytest.mark.parametrize("limit", [1500, 400])
@pytest.mark.parametrize("sifting_blocks", [1, 2])
def test_nms_in_many_chunks(monkeypatch, limit, sifting_blocks):
    monkeypatch.setattr(suppression, "CHUNK", 512)
    monkeypatch.setattr(suppression, "SIFTING_BLOCKS", sifting_blocks)
    case = cases.nms_case(1500, clusters=600, threshold=0.6, limit=limit)
    assert torch.equal(primitives.nms(*case), reference.nms(*case))


def test_the_self_test_passes(device):
    assert selftest.find_failures(backends.choose(device).kernels, device) == []
