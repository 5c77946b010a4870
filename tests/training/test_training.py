"""Whole training runs: their files, hooks, time budget and errors."""

import errno
import json
import re
import shutil
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.models.rcnn import RCNN
from detkit.training import clock
from detkit.training.logs import ProgressLog
from detkit.training.run_folder import RunFolder
from detkit.training.validator import Validation, Validator
from tests.runs import lines, losses, snapshot, train

TERMS = {"loss_rpn_objectness", "loss_rpn_box", "loss_class", "loss_box", "loss_mask"}


class Recorder(detkit.Hook):
    def __init__(self, file=None):
        self.calls, self.file = [], file

    def on_start(self, step, config):
        self.calls.append(["start", step, config["train.max_steps"]])

    def on_step(self, record):
        self.calls.append(["step", record["step"]])

    def on_validation(self, step, metrics, losses):
        self.calls.append(["validation", step, list(metrics), losses["loss"] > 0])

    def on_end(self):
        self.calls.append(["end"])
        if self.file:
            with open(self.file, "w") as file:  # noqa: PTH123
                json.dump(self.calls, file)


class Blind:
    def __call__(self, example, rng):
        return example.select(example.labels < 0)


def test_a_run_learns_and_writes_what_it_promises(trained):
    folder = trained.output_dir
    log = lines(folder / "log.jsonl")
    assert [line["step"] for line in log] == list(range(1, 151))
    assert all(line["loss"] == pytest.approx(sum(line[term] for term in TERMS)) for line in log)
    assert trained.metrics["segm"]["AP50"] > 0.1
    assert json.loads((folder / "metrics.json").read_text()) == trained.metrics
    assert "training" not in torch.load(trained.best_checkpoint, weights_only=True)
    assert "training" in torch.load(trained.last_checkpoint, weights_only=True)
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {"train/loss", "train/lr", "val/loss", "val_segm/AP"} <= set(tags["scalars"])
    assert "predictions/0" in tags["images"]


def test_the_stored_config_repeats_the_run(shapes, tmp_path):
    first = train(shapes, tmp_path / "first")
    detkit.train(first.output_dir / "config.yaml", {"output_dir": tmp_path / "second"})
    assert losses(tmp_path / "second") == losses(tmp_path / "first")


def test_a_single_file_without_masks_trains_a_faster_rcnn(shapes, tmp_path, messages):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "val.json").unlink()
    content = json.loads((root / "train.json").read_text())
    for entry in content["annotations"]:
        del entry["segmentation"]
    (root / "train.json").write_text(json.dumps(content))
    run = train(root, tmp_path / "run", seed=3)
    assert list(run.metrics) == ["bbox"] and "Faster R-CNN" in messages()
    assert len(json.loads((run.output_dir / "held_out.json").read_text())) == 2
    assert detkit.evaluate(run.best_checkpoint, {"data.root": root}) == run.metrics


def test_hooks_and_transforms_from_python_and_from_the_config(shapes, tmp_path):
    given = Recorder()
    named = [{"_target_": "tests.training.test_training.Recorder", "file": str(tmp_path / "calls")}]
    extra = [{"_target_": "tests.training.test_training.Blind"}]
    changes = {"train__max_steps": 2, "train__hooks": named, "augment__extra": extra}
    train(shapes, tmp_path / "run", [given], **changes)
    validation = ["validation", 2, ["bbox", "segm"], True]
    assert given.calls == [["start", 0, 2], ["step", 1], ["step", 2], validation, ["end"]]
    assert json.loads((tmp_path / "calls").read_text()) == given.calls
    assert [line["loss_box"] for line in losses(tmp_path / "run")] == [0, 0]
    with pytest.raises(detkit.InputError, match="a checkpoint alone may not import"):
        train(shapes, tmp_path / "run", resume=True)


def test_a_folder_with_a_run_is_refused_untouched_or_overwritten(shapes, tmp_path):
    train(shapes, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(detkit.InputError, match=r"resume=true.*overwrite=true"):
        train(shapes, tmp_path)
    with pytest.raises(detkit.InputError, match="no such file or folder"):
        train(shapes / "nothing", tmp_path, overwrite=True)
    with RunFolder(tmp_path).lock(), pytest.raises(detkit.InputError, match="still active"):
        train(shapes, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before
    train(shapes, tmp_path, overwrite=True, train__max_steps=1)
    assert len(losses(tmp_path)) == 1 and (tmp_path / "notes.txt").exists()
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_the_schedule_fits_itself_to_the_time_budget(shapes, tmp_path, monkeypatch):
    class Time(detkit.Hook):
        """A step takes 5 seconds and a validation 4, however fast the machine is."""

        now = time.monotonic()

        def on_step(self, record):
            Time.now += 5

        def on_validation(self, step, metrics, losses):
            Time.now += 4

    start = Time.now
    monkeypatch.setattr(clock.time, "monotonic", lambda: Time.now)
    length = {"train__max_steps": None, "train__max_minutes": 2, "train__validations": 3}
    train(shapes, tmp_path, [Time()], **length)
    assert 110 <= Time.now - start <= 125
    lrs = [line["lr"] for line in losses(tmp_path)]
    assert max(lrs) > 2.5e-3 and lrs[-1] < 1e-4
    assert [line["step"] for line in lines(tmp_path / "validation.jsonl")][2:] == [len(lrs)]


def test_a_budget_that_is_already_spent_still_gives_a_model(shapes, tmp_path):
    run = train(shapes, tmp_path, train__max_steps=None, train__max_minutes=0.0001)
    assert len(losses(tmp_path)) == 1 and run.best_checkpoint.exists()


def test_profiling_names_each_part_and_changes_nothing(shapes, tmp_path, messages):
    train(shapes, tmp_path / "plain", train__max_steps=13)
    train(shapes, tmp_path / "profiled", train__max_steps=13, train__profile=True)
    assert losses(tmp_path / "profiled") == losses(tmp_path / "plain")
    events = json.loads((tmp_path / "profiled/trace.json").read_text())["traceEvents"]
    for part in ("backbone", "RoI heads", "backward", "optimiser"):
        assert sum(event["name"] == part for event in events) == 10
        assert re.search(rf"{part} +[\d.]+ +\d+%", messages())


@pytest.mark.parametrize(("waited", "warns"), [(0.5, True), (0.1, False)])
def test_a_slow_loader_gives_one_warning(monkeypatch, messages, waited, warns):
    progress = ProgressLog()
    for step in range(1, 300):
        monkeypatch.setattr(time, "monotonic", lambda step=step: step)
        progress.on_step(
            {"step": step, "loss": 1, "epoch": 0, "progress": 0, "data_seconds": waited}
        )
    assert messages().count("waits for data 50%") == warns


def test_early_stopping_keeps_the_best(shapes, tmp_path, monkeypatch):
    scores, validate = iter([0.1, 0.5, 0.4, 0.3, 0.9]), Validator.__call__

    def scripted(self, model):
        metrics = validate(self, model).metrics
        return Validation({"bbox": {**metrics["bbox"], "AP": next(scores)}}, {}, [])

    monkeypatch.setattr(Validator, "__call__", scripted)
    run = train(shapes, tmp_path, train__max_steps=5, train__validations=5, train__patience=2)
    assert len(losses(tmp_path)) == 4 and run.metrics["bbox"]["AP"] == 0.5
    best, last = (
        read_checkpoint(path).weights for path in (run.best_checkpoint, run.last_checkpoint)
    )
    assert not torch.equal(best["rpn.head.objectness.bias"], last["rpn.head.objectness.bias"])


def test_a_run_that_diverges_stops_and_names_the_term_and_the_images(shapes, tmp_path, monkeypatch):
    original = RCNN.losses
    monkeypatch.setattr(
        RCNN,
        "losses",
        lambda *given: (terms := original(*given)) | {"loss_box": terms["loss_box"] * torch.nan},
    )
    with pytest.raises(
        detkit.InputError, match=r"diverged.*loss_box is not finite on train_0\d\d\.jpg"
    ):
        train(shapes, tmp_path, train__max_steps=50)
    assert [line["loss"] for line in losses(tmp_path)] == [None] * 10


def test_running_out_of_memory_names_the_settings(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(RCNN, "losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(detkit.InputError, match=r"(?s)Out of memory.*train\.accumulate=2"):
        train(shapes, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_intact(shapes, tmp_path, monkeypatch):
    save, saves = torch.save, iter([True])

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    monkeypatch.setattr(
        torch,
        "save",
        lambda content, file: save(content, file if next(saves, False) else Full(file)),
    )
    with pytest.raises(detkit.InputError, match=r"last\.pt could not be written: No space left"):
        train(shapes, tmp_path, train__checkpoint_every_steps=1)
    assert read_checkpoint(tmp_path / "last.pt").training["state"]["step"] == 1
    assert not list(tmp_path.glob("*.partial"))


def truncate(folder, *names):
    for name in names:
        (folder / name).write_bytes((folder / name).read_bytes()[:900])


def test_damaged_images_are_named_and_only_a_few_are_skipped(shapes, tmp_path, messages):
    root = shutil.copytree(shapes, tmp_path / "data")
    truncate(root / "images", "train_001.jpg", "val_002.jpg")
    run = train(root, tmp_path / "few", train__max_steps=6)
    assert "train_001.jpg" in messages() and "val_002.jpg" in messages()
    with pytest.raises(detkit.InputError, match=r"val_002\.jpg"):
        detkit.evaluate(run.best_checkpoint, {"data.root": root})
    truncate(root / "images", *(f"train_00{number}.jpg" for number in range(2, 9)))
    with pytest.raises(detkit.InputError, match="More than 3 training images are damaged"):
        train(root, tmp_path / "many", train__max_steps=6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__accumulate": 4}, "multiple of 4"),
        ({"train__max_steps": None}, "no length limit"),
        ({"device": "gpu"}, "device=gpu is unknown"),
        ({"device": "cuda:99"}, "device=cuda:99"),
        ({"train__hooks": [{"_target_": "no.such.Thing"}]}, "no.such.Thing cannot be imported"),
    ],
)
def test_a_refused_run_leaves_no_folder(shapes, tmp_path, changes, message):
    with pytest.raises(detkit.InputError, match=message):
        train(shapes, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_small_model_overfits_a_few_images(shapes, tmp_path):
    same = {"data__val__annotations": str(shapes / "train.json"), "augment__horizontal_flip": 0}
    run = train(shapes, tmp_path, train__max_steps=700, model__fpn__channels=32, **same)
    assert min(run.metrics[task]["AP50"] for task in ("bbox", "segm")) >= 0.9
