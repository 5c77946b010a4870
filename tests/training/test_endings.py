"""However a run ends, its work is saved, and nothing unsound is."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.data.synthetic import generate_shapes
from detkit.models.layers.normalize import Normalize
from detkit.models.rcnn import RCNN
from detkit.training import last_checkpoint, trainer
from tests import runs
from tests.runs import lines, losses, snapshot, train

LONG = {"train__max_steps": 500}


class At(detkit.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, record):
        if record["step"] == self.step:
            self.action()


def saved_step(folder):
    return read_checkpoint(folder / "last.pt").training["state"]["step"]


@pytest.fixture(autouse=True)
def no_earlier_loader():
    """A plain DataLoader of another test leaves PyTorch's handler, which raises at any line."""
    before = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGCHLD, before)


def signal_workers(number):
    # From another process, as systemd does: PyTorch's workers treat their parent's signals apart.
    workers = [str(child.pid) for child in multiprocessing.active_children()]
    assert workers
    subprocess.run(["sh", "-c", f"kill -{int(number)} {' '.join(workers)}"], check=True)
    for child in multiprocessing.active_children():
        child.join(10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_saves(number, shapes, tmp_path):
    def stop_all():
        signal.raise_signal(number)
        signal_workers(signal.SIGTERM)

    before = signal.signal(number, signal.SIG_DFL), signal.getsignal(signal.SIGCHLD)
    with pytest.raises(KeyboardInterrupt, match="Saved at step 3") as raised:
        train(shapes, tmp_path, [At(3, stop_all)], data__workers=2, **LONG)
    assert raised.value.number == number and saved_step(tmp_path) == 3
    assert signal.signal(number, before[0]) == signal.SIG_DFL
    assert signal.getsignal(signal.SIGCHLD) == before[1]


def test_a_dead_worker_is_named_and_the_run_saved(shapes, tmp_path, messages, monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    with pytest.raises(detkit.InputError, match="worker process has died"):
        train(shapes, tmp_path, [At(3, lambda: signal_workers(9))], data__workers=1, **LONG)
    assert saved_step(tmp_path) == len(losses(tmp_path)) >= 3
    assert f"Continue with resume=true output_dir={tmp_path}" in messages()


def test_images_that_vanish_end_the_run_after_a_save(shapes, tmp_path):
    root, folder = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run"
    vanish = At(2, lambda: shutil.rmtree(root / "images"))
    with pytest.raises(detkit.InputError, match="no such image"):
        train(root, folder, [vanish], data__cache_megabytes=0, **LONG)
    assert saved_step(folder) == 2


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit, KeyboardInterrupt, MemoryError])
def test_an_error_in_mid_step_leaves_a_state_that_resumes_exactly(
    error, shapes, tmp_path, monkeypatch
):
    calls, forward = iter(range(99)), RCNN.forward

    def fail_once(*given):
        terms = forward(*given)  # which has changed BatchNorm's statistics
        if next(calls) == 2:
            raise error
        return terms

    monkeypatch.setattr(RCNN, "forward", fail_once)
    with pytest.raises((error, detkit.InputError)):
        train(shapes, tmp_path / "a")
    assert saved_step(tmp_path / "a") == 2
    resumed, alone = train(shapes, tmp_path / "a", resume=True), train(shapes, tmp_path / "b")
    weights = [read_checkpoint(run.last_checkpoint).weights for run in (resumed, alone)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_ctrl_c_in_the_last_validation_still_stops_the_caller(shapes, tmp_path):
    class Late(detkit.Hook):
        def on_validation(self, *_):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(shapes, tmp_path, [Late()])
    assert (tmp_path / "best.pt").exists() and saved_step(tmp_path) == 4


def test_a_slow_run_is_saved_by_the_clock(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(last_checkpoint, "_MIN_SECONDS", 0)
    seen = []
    train(shapes, tmp_path, [At(2, lambda: seen.append(saved_step(tmp_path)))])
    assert seen == [1] and not (tmp_path / "healthy.pt").exists()


def test_an_overflow_changes_nothing(shapes, tmp_path, monkeypatch, messages):
    calls, forward, states = iter(range(99)), Normalize.forward, []

    def overflow_once(*given):
        return forward(*given) * (torch.inf if next(calls) == 2 else 1)

    class Watch(detkit.Hook):
        def on_step(self, record):
            if record["step"] > 2:  # so the files of steps 2, 3 and 4
                content = torch.load(tmp_path / "last.pt")
                training = content["training"]
                states.append([content["weights"], training["raw_weights"], training["stepper"]])

    monkeypatch.setattr(Normalize, "forward", overflow_once)
    train(shapes, tmp_path, [Watch()], train__ema=0.9, train__checkpoint_every_steps=1)
    assert [line["grad_norm"] is None for line in losses(tmp_path)] == [False, False, True, False]
    assert any("running_mean" in key for key in states[0][0])
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    assert "Steps that were skipped, as their gradient was not finite: 1." in messages()


@pytest.mark.parametrize(("every", "healthy"), [(1, 5), (4, 4), (1000, 0)])
@pytest.mark.parametrize("lr", [1e6, 1e38])
def test_a_diverged_run_resumes_from_its_last_healthy_state(
    every, healthy, lr, shapes, tmp_path, monkeypatch, messages
):
    changes = {"train__max_steps": 20, "train__checkpoint_every_steps": every}
    schedule = trainer.learning_rate
    with monkeypatch.context() as patch, pytest.raises(detkit.InputError, match="diverged"):
        patch.setattr(trainer, "learning_rate", lambda *a: lr if a[1] == 5 else schedule(*a))
        train(shapes, tmp_path, **changes)
    assert f"healthy state is that of step {healthy}." in messages()
    assert saved_step(tmp_path) == healthy if healthy else not list(tmp_path.glob("*.pt"))
    train(shapes, tmp_path, resume=True, optim__lr=1e-3, **changes)
    assert [line["loss"] < 20 for line in losses(tmp_path)] == [True] * 20


def test_a_run_that_blows_up_in_its_last_steps_does_not_succeed(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "learning_rate", lambda *given: 1e6 if given[1] == 2 else 1e-3)
    with pytest.raises(detkit.InputError, match="diverged"):
        train(shapes, tmp_path)
    assert not (tmp_path / "best.pt").exists()


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    model = detkit.build_model("quickstart", runs.TINY, num_classes=1)
    model.rpn.head.objectness.bias.data[0] = torch.inf
    with pytest.raises(detkit.InputError, match=r"objectness\.bias"):
        detkit.save(model, tmp_path / "model.pt", ["a"])
    assert not list(tmp_path.iterdir())


def test_patience_does_not_count_a_validation_without_objects(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    content = json.loads((root / "val.json").read_text())
    (root / "val.json").write_text(json.dumps(content | {"annotations": []}))
    train(root, tmp_path / "run", train__validations=4, train__patience=1)
    assert len(lines(tmp_path / "run/validation.jsonl")) == 4


def test_resuming_with_the_lrs_batch_size_alone(shapes, tmp_path):
    first = train(shapes, tmp_path)
    given = {"output_dir": tmp_path, "resume": True, "optim.lr_batch_size": 8}
    assert detkit.train("quickstart", given).metrics == first.metrics


@pytest.mark.parametrize("flag", ["overwrite", "resume"])
@pytest.mark.parametrize("name", ["best.pt", "last.pt", "metrics.json", "log.jsonl"])
def test_another_tools_file_is_not_taken_for_a_runs(flag, name, shapes, tmp_path):
    torch.save({"epoch": 3}, tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(detkit.InputError, match=f"{name}, which detkit did not write"):
        train(shapes, tmp_path, **{flag: True})
    assert snapshot(tmp_path) == before


def test_drawn_shapes_do_not_replace_a_data_set(tmp_path):
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes/train.json").write_text("mine")
    with pytest.raises(detkit.InputError, match="did not write"):
        detkit.train("quickstart", {"output_dir": tmp_path})


SCRIPT = """
import multiprocessing
import detkit
multiprocessing.set_start_method({method!r}, force=True)
if {guard}:
    detkit.train("quickstart", {values!r})
"""


@pytest.mark.parametrize(
    ("method", "is_guarded"),
    [
        ("spawn", False),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("forkserver", False, marks=pytest.mark.slow),
        pytest.param("forkserver", True, marks=pytest.mark.slow),
    ],
)
def test_a_script_whose_workers_are_spawned(method, is_guarded, shapes, tmp_path):
    values = runs.values(shapes, "", data__workers=1) | {"output_dir": None}
    guard = '__name__ == "__main__"' if is_guarded else "True"
    (tmp_path / "job.py").write_text(SCRIPT.format(method=method, guard=guard, values=values))
    env = os.environ | {"PYTHONPATH": str(runs.ROOT)}
    done = subprocess.run(
        [sys.executable, "job.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert len(list(tmp_path.glob("runs/*"))) == is_guarded, done.stderr
    assert done.returncode == (not is_guarded), done.stderr
    assert done.stderr.count('if __name__ == "__main__":') == (not is_guarded)


@pytest.fixture
def finished(shapes, tmp_path):
    return train(shapes, tmp_path, train__max_steps=2)


def resume(shapes, run):
    return train(shapes, run.output_dir, train__max_steps=2, resume=True)


def test_an_edited_config_is_kept(finished, shapes, tmp_path, messages):
    resume(shapes, finished)
    assert not list(tmp_path.glob("config.original*"))
    edited = (tmp_path / "config.yaml").read_text().replace("max_steps: 2", "max_steps: 9")
    (tmp_path / "config.yaml").write_text(edited)
    resume(shapes, finished)
    assert (tmp_path / "config.original.yaml").read_text() == edited
    assert "only if config= names it" in messages()


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 999)])
def test_resuming_restores_a_lost_best_model(damage, finished, shapes):
    damage(finished.best_checkpoint)
    assert resume(shapes, finished).metrics == finished.metrics
    best, last = map(read_checkpoint, (finished.best_checkpoint, finished.last_checkpoint))
    torch.testing.assert_close(best.weights, last.weights, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["stepper", "state", "settings"])
def test_an_incomplete_training_state_is_named(part, finished, shapes):
    content = torch.load(finished.last_checkpoint)
    del content["training"][part]
    torch.save(content, finished.last_checkpoint)
    with pytest.raises(detkit.InputError, match=rf"last.pt cannot be restored.*{part}"):
        resume(shapes, finished)


def test_weights_cast_to_integers_are_refused(trained, tmp_path):
    content = torch.load(trained.best_checkpoint)
    content["weights"] = {name: value.char() for name, value in content["weights"].items()}
    torch.save(content, tmp_path / "small.pt")
    with pytest.raises(detkit.InputError, match=r"small.pt holds .* as torch.int8"):
        detkit.Predictor(tmp_path / "small.pt")


def test_drawn_shapes_replace_only_their_own_images(tmp_path):
    generate_shapes(tmp_path, 2, 1)
    for labels in tmp_path.glob("*.json"):  # as after a kill
        labels.unlink()
    (photo := tmp_path / "images/train_002.jpg").write_bytes(b"a photo")
    with pytest.raises(detkit.InputError, match=r"would replace .*train_002.jpg"):
        generate_shapes(tmp_path, 2, 1)
    assert photo.read_bytes() == b"a photo"
