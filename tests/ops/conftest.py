"""The `device` fixture runs a test once on each set of kernels that this machine has.

A child process under the sanitizers is instead given one set, through the environment.
"""

import ctypes
import os

import pytest
import torch

from detkit.ops import backends
from detkit.ops.cpu import library
from tests.ops import sanitizers


def _targets():
    if build := os.environ.get(sanitizers.CPU_BUILD):
        return [pytest.param(("cpu", "native", build), id="sanitized")]
    if os.environ.get(sanitizers.EMULATED_BUILD):
        return [pytest.param(("emulated", "native", None), id="emulated-cuda")]
    targets = [
        pytest.param(("cpu", "native", path), id=width)
        for width, path in library.runnable_builds().items()
    ]
    targets += [pytest.param(("cpu", name, None), id=name) for name in ("torchvision", "reference")]
    if torch.cuda.is_available():
        targets += [
            pytest.param(("cuda", name, None), id=f"cuda-{name}", marks=pytest.mark.gpu)
            for name in ("native", "torchvision")
        ]
    return targets


@pytest.fixture(params=_targets())
def device(request, monkeypatch):
    kind, name, build = request.param
    monkeypatch.setenv(backends.ENV_VAR, name)
    if build:
        loaded = ctypes.CDLL(str(build))
        monkeypatch.setattr(library, "load", lambda: loaded)
    if kind == "emulated":
        from tests.ops.cuda import emulator

        emulator.install(monkeypatch)
    return torch.device("cuda" if kind == "cuda" else "cpu")


@pytest.fixture(params=[False, True], ids=["default", "deterministic"])
def either_backward(request):
    before = torch.are_deterministic_algorithms_enabled()
    # The public setter also imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(request.param)
    yield
    torch._C._set_deterministic_algorithms(before)


@pytest.fixture
def reset_backend_choice(monkeypatch):
    """Clear the cached choice of backend, before the test and after it."""
    monkeypatch.delenv(backends.ENV_VAR, raising=False)
    backends._choose.cache_clear()
    yield
    backends._choose.cache_clear()
