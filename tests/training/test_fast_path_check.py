"""The fast paths' self-test passes correct code and catches each broken path, on the CPU."""

import contextlib

import pytest
import torch

from detkit.models.backbones import backbone as backbones
from detkit.models.layers.frozen_batch_norm import precompute_norms
from detkit.models.necks import fpn
from detkit.models.roi_heads import heads
from detkit.models.rpn import head as rpn_head
from detkit.ops import fast_paths, primitives
from detkit.training import ema, fast_path_check
from detkit.training import step as step_module

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_switch(monkeypatch):
    monkeypatch.setattr(fast_paths, "_device_types", set())
    fast_path_check._enable_once.cache_clear()


def test_correct_paths_are_enabled_and_the_random_state_is_kept(messages):
    state = torch.get_rng_state()
    with torch.inference_mode():
        fast_path_check._enable_once(CPU)
    assert fast_paths.is_enabled(CPU)
    assert not messages()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_cpu_keeps_its_plain_paths():
    fast_path_check.enable_fast_paths(CPU)
    assert not fast_paths.is_enabled(CPU)


def refuse(*_):
    raise RuntimeError("no such kernel")


def doubled(values, device):
    return 2 * torch.tensor(values)


@contextlib.contextmanager
def without_shifts(norms):
    with precompute_norms(norms):
        for norm in norms:
            norm.precomputed[1].zero_()
        yield


BUGS = {
    "shared gradient": (primitives, "roi_align_accumulate", lambda *_: None, "they change loss"),
    "row budget": (heads, "sample_rows", lambda valid, slots: slots * 0, "they change grad_norm"),
    "lrs": (step_module, "send_scalars", doubled, "they change loss"),
    "average": (ema, "send_scalars", doubled, "they change the moving average"),
    "error": (rpn_head.RPNHead, "_joined_outputs", refuse, "no such kernel"),
    "not a number": (
        fpn,
        "_add_upsampled",
        lambda fine, *_: fine * torch.nan,
        "they change loss",
    ),
    "frozen norms": (backbones, "precompute_norms", without_shifts, "they change the detections"),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_broken_path_falls_back_to_the_plain_ones_with_one_warning(monkeypatch, messages, name):
    *patch, symptom = BUGS[name]
    monkeypatch.setattr(*patch)
    for _ in range(2):
        fast_path_check._enable_once(CPU)
    assert not fast_paths.is_enabled(CPU)
    assert messages().count("Using the plain ones") == 1
    assert symptom in messages()
