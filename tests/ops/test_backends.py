"""Which kernels are chosen, and what the user is told."""

import pytest
import torch
import torchvision

from detkit import ops
from detkit.errors import InputError
from detkit.ops import backends
from detkit.ops.cpu import library
from tests.ops import cases

pytestmark = pytest.mark.usefixtures("reset_backend_choice")
CPU = torch.device("cpu")


@pytest.fixture
def not_built(monkeypatch):
    monkeypatch.setattr(library, "runnable_builds", dict)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)


def test_our_kernels_are_the_default(caplog):
    assert backends.choose(CPU).name == "native"
    assert not caplog.records


def test_without_a_build_torchvision_takes_over_with_one_warning(not_built, caplog):
    boxes, scores = cases.clustered_boxes(50, 3), cases.random_map(50)
    for _ in range(2):
        assert torch.equal(ops.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))
    (warning,) = caplog.messages
    assert "install a C++ compiler" in warning
    assert "Using the torchvision kernels" in warning


def test_the_reference_is_the_last_resort(not_built, monkeypatch, caplog):
    monkeypatch.setattr(torchvision.extension, "_has_ops", lambda: False)
    assert backends.choose(CPU).name == "reference"
    (warning,) = caplog.messages
    assert "torchvision's operators do not load" in warning


@pytest.mark.parametrize("name", ["native", "torchvision", "reference"])
def test_the_variable_forces_a_backend(monkeypatch, caplog, name):
    monkeypatch.setenv("DETKIT_KERNELS", name)
    assert backends.choose(CPU).name == name
    assert not caplog.records


def test_a_forced_backend_is_never_replaced(not_built, monkeypatch):
    monkeypatch.setenv("DETKIT_KERNELS", "native")
    with pytest.raises(InputError, match=r"cannot be used.*not built"):
        backends.choose(CPU)


def test_a_misspelt_backend_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("DETKIT_KERNELS", "torchvison")
    with pytest.raises(InputError, match="Did you mean 'torchvision'"):
        backends.choose(CPU)
