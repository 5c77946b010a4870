"""`train.compile=true` keeps to a few graphs, and gives the eager step."""

import copy
import functools

import pytest
import torch

from detkit.data.pipeline.padding import MAX_CANVASES
from detkit.errors import InputError
from detkit.ops import fast_paths
from detkit.training.row_budget import MIN_STEPS
from detkit.training.step import TrainStep
from tests.models.test_cuda_step import CPU, make_model, make_part


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def test_shapes_beyond_the_limit_run_uncompiled_with_one_warning(monkeypatch, messages):
    compiled = []

    def compile(function, **_):
        return lambda *given: compiled.append(given[0].pixels.shape[3]) or function(*given)

    monkeypatch.setattr(torch, "compile", compile)
    train_step = TrainStep(*make_model({"train.compile": True}), CPU)
    widths = [96 + number for number in range(MAX_CANVASES + 2)]
    for width in [*widths, 96]:
        assert train_step([make_part(64, width)], 0.0)["grad_norm"].isfinite()
    assert compiled == [*widths[:MAX_CANVASES], 96]
    assert messages().count("others run uncompiled") == 1


def test_a_compiler_that_fails_names_the_key(monkeypatch):
    def refuse(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=refuse))
    train_step = TrainStep(*make_model({"train.compile": True}), CPU)
    with pytest.raises(InputError, match=r"(?s)no working C\+\+ compiler.*train\.compile=false"):
        train_step([make_part()], 0.0)


def scrambled(shape, device, dtype):
    """Return fixed stand-ins for random numbers, which Inductor draws in its own way and order."""
    shape = torch.Size([shape] if isinstance(shape, int) else shape)
    return (torch.arange(shape.numel()) * 7919 % 8191 / 8191).reshape(shape)


@pytest.mark.slow
def test_inductor_gives_the_eager_gradients_from_one_graph_for_any_batch_and_budget(monkeypatch):
    monkeypatch.setattr(torch, "rand", scrambled)
    # PyTorch's CPU convolutions compile separately for fewer than 16 rows.
    keys = {"model.box_head.samples": 256, "model.cascade.enabled": True}
    model, settings = make_model(keys | {"train.compile": True})
    plain = copy.deepcopy(model)
    compiled, eager = TrainStep(model, settings, CPU), TrainStep(plain, make_model(keys)[1], CPU)
    budgets = set()
    for seed, peak in enumerate([20, 50, 50]):
        micro_batches = [make_part()._replace(seed=seed)]
        expected = eager(micro_batches, 0.0)
        budgets.add(compiled.budget.rows(images=2))
        with monkeypatch.context() as patch:
            patch.setattr(fast_paths, "_device_types", {"cpu"})  # the graph that a GPU gets
            torch.testing.assert_close(compiled(micro_batches, 0.0), expected, rtol=1e-3, atol=1e-5)
        gradients = [[p.grad for p in own.parameters()] for own in (model, plain)]
        torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)
        for _ in range(MIN_STEPS):
            compiled.budget.adapt(peak)
    assert len(budgets) == 3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
