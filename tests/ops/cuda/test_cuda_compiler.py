"""NVRTC's output for the kernels, and whether the launch code matches it. No GPU is needed."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detkit.ops import selftest
from detkit.ops.cuda import compiler, driver, kernels, suppression

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


@pytest.fixture(scope="module", autouse=True)
def supported():
    if not torch.version.cuda:
        pytest.skip("NVRTC comes with PyTorch's CUDA builds")
    return compiler.architectures()


@pytest.fixture(scope="module")
def compiled(supported):
    def compile_for(number):
        return compiler.compile_sources(f"sm_{number}", ["--ptxas-options=-v"])

    numbers = [number for number in ARCHITECTURES if number in supported]
    with ThreadPoolExecutor(4) as threads:
        return dict(zip(numbers, threads.map(compile_for, numbers), strict=True))


@pytest.fixture(scope="module")
def entries(compiled):
    """Each kernel's parameter list and body, from the newest PTX."""
    parts = compiled[max(compiled)].ptx.decode().split(".entry ")[1:]
    return {
        part.split("(")[0]: part.split("(", 1)[1].split(")", 1)  # name(parameters) body
        for part in parts
    }


@pytest.mark.parametrize("number", ARCHITECTURES)
def test_cuda_kernels_compile_without_spills(compiled, number):
    if number not in compiled:
        pytest.skip(f"this NVRTC does not know sm_{number}")
    cubin, _, log = compiled[number]
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    usage = r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores"
    found = {name: (int(stack), int(spilled)) for name, stack, spilled in re.findall(usage, log)}
    assert found == dict.fromkeys(kernels.NAMES, (0, 0))


class Recorder:
    """A stand-in for a loaded module that records its launches."""

    def __init__(self):
        self.launches = []

    def launch(self, name, grid, block, *arguments):
        self.launches.append((name, grid, block, [driver.to_c(value) for value in arguments]))


@pytest.fixture
def recorded(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(driver, "Module", lambda *_: recorder)
    return kernels.Kernels(b"", 0), recorder.launches


def declaration(value, marks_pointers):
    """Return the PTX declaration of a parameter of this C type."""
    if isinstance(value, ctypes.Structure):
        return f".align {ctypes.alignment(value)} .b8 [{ctypes.sizeof(value)}]"
    pointer = ".u64 .ptr" if marks_pointers else ".u64"
    return {ctypes.c_void_p: pointer, ctypes.c_int64: ".u64", ctypes.c_double: ".f64"}[type(value)]


def test_cuda_launches_fit_the_parameter_lists_in_the_ptx(entries, recorded):
    backend, launches = recorded
    selftest.find_failures(backend, torch.device("cpu"))
    assert {name for name, *_ in launches} == set(entries)  # so the self-test runs every kernel
    for name, _, block, values in launches:
        parameters, body = entries[name]
        declared = [
            " ".join(re.sub(rf"\.param|(?<=\.ptr) \.align \d+|{name}_param_\d+", "", text).split())
            for text in parameters.split(",")
        ]
        assert [declaration(value, ".ptr" in parameters) for value in values] == declared, name
        assert torch.Size(block).numel() <= int(re.search(r"\.maxntid (\d+)", body)[1])


def test_cuda_deterministic_backward_has_no_atomics(entries):
    with_atomics = {
        name for name, (_, body) in entries.items() if re.search(r"\b(atom|red)\.", body)
    }
    assert with_atomics == {name for name in entries if re.search("scatter|match_objects", name)}


def test_cuda_features_move_in_vectors(entries):
    for name, (_, body) in entries.items():
        if re.search("pool|gather", name):
            assert re.search(r"ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)", body), name
            assert all(".v4." in store for store in re.findall(r"st\.global\S*", body)), name


@pytest.mark.parametrize(("images", "count"), [(1, 3_000_000), (70_000, 5), (1000, 20_000)])
def test_cuda_nms_keeps_its_workspace_and_its_grid_within_bounds(recorded, images, count):
    backend, launches = recorded
    groups = torch.empty((images, count), dtype=torch.int64, device="meta")
    backend.nms(torch.empty((images, count, 4), device="meta"), groups, 0.5, count)
    assert launches
    for _, grid, _, (chunk, *_) in launches:
        assert isinstance(chunk, suppression.Chunk)
        assert grid[2] * chunk.capacity * (chunk.capacity // 8 + 1) <= 256e6
        assert all(side <= maximum for side, maximum in zip(grid, driver.MAX_GRID, strict=True))


def test_cuda_target_for_old_and_future_gpus(supported):
    assert compiler.choose_target((8, 6)) == "sm_86"
    assert compiler.choose_target((99, 0)) == f"compute_{max(supported)}"
    with pytest.raises(OSError, match="as old as sm_20"):
        compiler.choose_target((2, 0))


def test_cuda_images_are_cached_by_source_options_and_gpu(monkeypatch, cache_folder):
    source = {"one.cu": b'extern "C" __global__ void one(int* x) { *x = 1; }'}
    monkeypatch.setattr(compiler, "sources", lambda: source)
    image = compiler.build((8, 0))
    assert image.startswith(b"\x7fELF")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_sources", None)
        assert compiler.build((8, 0)) == image

    assert re.search(rb"\.entry one.*\0$", compiler.build((99, 0)), re.DOTALL)
    monkeypatch.setattr(compiler, "OPTIONS", ("--std=c++17",))
    compiler.build((8, 0))
    source["one.cu"] = source["one.cu"].replace(b"1", b"2")
    assert compiler.build((8, 0)) != image
    assert len(list(cache_folder.glob("*.image"))) == 4


def test_cuda_compile_errors_give_the_log(monkeypatch, cache_folder):
    monkeypatch.setattr(compiler, "sources", lambda: {"bad.cu": b"int x = missing;"})
    with pytest.raises(OSError, match=r"bad.cu\(1\).*missing"):
        compiler.build((8, 0))
    assert not list(cache_folder.glob("*.image"))
