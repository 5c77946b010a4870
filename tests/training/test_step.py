"""The optimiser step, the learning-rate schedule and the EMA."""

import copy

import pytest
import torch
from torch import nn

from detkit.config import schema
from detkit.config.schema import OptimSettings
from detkit.data.pipeline.loader import MicroBatch
from detkit.structures import Images, Targets
from detkit.training.ema import ModelEMA
from detkit.training.optimizer import learning_rate, make_optimizer
from detkit.training.step import TrainStep

CPU = torch.device("cpu")


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm = nn.Linear(3, 3), nn.LayerNorm(3)

    def forward(self, images, targets):
        # Equal targets would leave the layer a gradient of rounding errors, which Adam blows up.
        loss = (self.norm(self.layer(images.pixels)).float() - torch.arange(3)).square().mean()
        return {"loss_fit": loss, "loss_given": targets.boxes.sum()}


def micro_batch(seed, given=0.0):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))
    return MicroBatch(Images(x, None), Targets(torch.tensor(given), None, None), seed)


def train_step(model, **values):
    return TrainStep(
        model, schema.to_settings({k.replace("__", "."): v for k, v in values.items()}), CPU
    )


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_steps_equal_a_plain_loop_with_clipping_and_accumulation(name):
    ours, plain = Line(), Line()
    step = train_step(ours, optim__name=name, optim__clip_norm=0.5, optim__weight_decay=0.1)
    groups = [
        {"params": plain.layer.parameters()},
        {"params": plain.norm.parameters(), "weight_decay": 0},
    ]
    kind, options = (
        (torch.optim.SGD, {"momentum": 0.9}) if name == "sgd" else (torch.optim.AdamW, {})
    )
    optimizer = kind(groups, lr=0.05, weight_decay=0.1, **options)
    for seed in range(0, 8, 2):
        report = step([micro_batch(seed), micro_batch(seed + 1)], 0.05)
        optimizer.zero_grad()
        loss = sum(plain(*micro_batch(seed + at)[:2])["loss_fit"] for at in range(2)) / 2
        loss.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        torch.testing.assert_close(
            (report["loss"], report["grad_norm"]), (loss, norm), rtol=1e-4, atol=1e-6
        )
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_step_is_skipped(name, bad):
    skipping, reference = Line(), Line()
    steps = [train_step(model, optim__name=name) for model in (skipping, reference)]
    for seed in range(3):
        assert not steps[0]([micro_batch(9, bad)], 0.1)["grad_norm"].isfinite()
        for step in steps:
            step([micro_batch(seed)], 0.1)
    torch.testing.assert_close(skipping.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision):
    half, full = Line(), Line()
    train_step(half, train__precision=precision)([micro_batch(0)], 0.1)
    train_step(full)([micro_batch(0)], 0.1)
    assert not torch.equal(half.layer.weight, full.layer.weight)
    torch.testing.assert_close(half.state_dict(), full.state_dict(), rtol=0, atol=5e-3)


def test_the_fp16_scale_falls_after_an_overflow_and_is_resumed():
    step, resumed = (train_step(Line(), train__precision="fp16") for _ in range(2))
    first = step.state_dict()["scale"].item()
    step([micro_batch(0, torch.inf)], 0.1)
    resumed.load_state_dict(copy.deepcopy(step.state_dict()))
    assert resumed.state_dict()["scale"].item() == first / 2


def test_norms_are_not_decayed():
    model = Line()
    decayed, exempt = make_optimizer(model, OptimSettings()).param_groups
    assert (len(decayed["params"]), exempt["weight_decay"]) == (2, 0)
    assert exempt["params"][0] is model.norm.weight


@pytest.mark.parametrize(
    ("step", "lr"),
    [(0, 2e-5), (500, 0.01001), (1000, 0.02), (59_999, 0.02), (60_000, 2e-3), (80_000, 2e-4)],
)
def test_the_standard_schedule(step, lr):
    assert learning_rate(OptimSettings(), step, step / 90_000) == pytest.approx(lr)


def test_a_short_run_warms_up_in_its_first_tenth_and_cosine_ends_at_zero():
    settings = OptimSettings(schedule="cosine")
    assert learning_rate(settings, 10, 0.1) > 0.97 * settings.lr
    assert learning_rate(settings, 50, 0.5) == pytest.approx(settings.lr / 2)
    assert learning_rate(settings, 100, 1) == 0


def test_the_ema_follows_weights_and_batch_statistics():
    model = nn.BatchNorm1d(2)
    average = ModelEMA(model, 0.75)
    with torch.no_grad():
        model.weight += 4
        model.running_mean += 8
    average.update(step=1000)
    assert (average.model.weight.tolist(), average.model.running_mean.tolist()) == ([2, 2], [2, 2])
