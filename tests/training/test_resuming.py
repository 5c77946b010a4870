"""A resumed run continues exactly where it stopped."""

import random
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from tests.runs import arguments, finish, launch, lines, losses, snapshot, train, wait_for_step

# Everything that has a state, and checkpoints that fall in the middle of an epoch.
STATEFUL = {
    "train__max_steps": 40,
    "train__validations": 3,
    "train__checkpoint_every_steps": 7,
    "train__ema": 0.9,
    "augment__zoom": [0.8, 1.3],
    "augment__color": 0.2,
}


def events(folder):
    """Return what TensorBoard shows. An interrupted validation is logged twice, identically."""
    shown = EventAccumulator(str(folder)).Reload()
    points = [(tag, e.step, e.value) for tag in shown.Tags()["scalars"] for e in shown.Scalars(tag)]
    return sorted(p for p in points if p[0].startswith("train/")), set(points)


def test_a_killed_and_resumed_run_equals_an_uninterrupted_one(shapes, tmp_path):
    alone, resumed = tmp_path / "alone", tmp_path / "troubled"
    finish(launch("train", *arguments(shapes, alone, **STATEFUL)))
    kills = [(10, signal.SIGKILL, 0), (18, signal.SIGKILL, 2), (24, signal.SIGTERM, 1)]
    for step, number, workers in kills:
        words = arguments(shapes, resumed, resume=True, data__workers=workers, **STATEFUL)
        process = launch("train", *words)
        wait_for_step(process, resumed, step)
        process.send_signal(number)
        output = finish(process, -number if number == signal.SIGKILL else 128 + number)
    saved = read_checkpoint(resumed / "last.pt").training["state"]["step"]
    assert saved == len(losses(resumed)) and "resume=true" in output
    finish(launch("train", "resume=true", f"output_dir={resumed}"))

    assert losses(resumed) == losses(alone)
    assert lines(resumed / "validation.jsonl") == lines(alone / "validation.jsonl")
    assert events(resumed) == events(alone)
    for name in ("best.pt", "last.pt"):
        first, second = (read_checkpoint(folder / name).weights for folder in (alone, resumed))
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_ctrl_c_saves_the_step_it_came_in(shapes, tmp_path):
    class Impatient(detkit.Hook):
        def on_step(self, record):
            if record["step"] == 2:
                signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="Saved at step 2"):
        train(shapes, tmp_path / "stopped", [Impatient()], optim__name="sgd")
    assert signal.getsignal(signal.SIGINT) is handler
    train(shapes, tmp_path / "stopped", resume=True, optim__name="sgd")
    train(shapes, tmp_path / "alone", optim__name="sgd")
    assert losses(tmp_path / "stopped") == losses(tmp_path / "alone")


def test_a_run_that_saved_nothing_starts_again_from_its_config(shapes, tmp_path):
    train(shapes, tmp_path)
    before = losses(tmp_path)
    for name in ("best.pt", "last.pt"):
        (tmp_path / name).unlink()
    assert main(["train", "resume=true", f"output_dir={tmp_path}"]) == 0
    assert losses(tmp_path) == before


def test_changes_are_listed_or_refused(shapes, tmp_path, messages):
    first = train(shapes, tmp_path)
    assert train(shapes, tmp_path, resume=True).metrics == first.metrics
    before = snapshot(tmp_path)
    for key, value in (("train__batch_size", 4), ("model__fpn__channels", 8), ("seed", 1)):
        with pytest.raises(detkit.InputError, match=f"cannot change {key.replace('__', '.')} from"):
            train(shapes, tmp_path, resume=True, **{key: value})
    assert snapshot(tmp_path) == before
    train(shapes, tmp_path, resume=True, train__max_steps=6)
    assert "train.max_steps from 4 to 6" in messages()
    assert [line["step"] for line in lines(tmp_path / "validation.jsonl")] == [4, 6]


def test_weights_start_a_new_run_from_step_one(trained, shapes, tmp_path):
    train(shapes, tmp_path, weights=str(trained.last_checkpoint), model__backbone__norm="batch")
    log, old = losses(tmp_path), losses(trained.output_dir)
    assert log[0]["step"] == 1 and log[0]["lr"] == old[0]["lr"]
    assert log[0]["loss"] < 0.7 * old[0]["loss"]


@pytest.mark.slow
def test_fifty_kills_always_leave_a_checkpoint_that_opens(shapes, tmp_path):
    rng, during_a_save = random.Random(0), 0
    changes = {"train__max_steps": 10**6, "train__checkpoint_every_steps": 1, "resume": True}
    step = 0
    for kill in range(50):
        process = launch("train", *arguments(shapes, tmp_path, **changes))
        wait_for_step(process, tmp_path, step + 2)
        time.sleep(rng.uniform(0, 0.2))
        while kill % 2 and not any(tmp_path.glob("*.partial")):
            assert process.poll() is None
        process.kill()
        finish(process, -signal.SIGKILL)
        during_a_save += any(tmp_path.glob("*.partial"))
        before, step = step, read_checkpoint(tmp_path / "last.pt").training["state"]["step"]
        assert step > before
    assert during_a_save >= 10
