"""Every command keeps its finished work, and replaces only files that detkit wrote."""

import errno
import json
import os
import shutil
import signal

import pytest
import torch
from PIL import Image

from detkit.cli import main
from detkit.inference.runners import ModelRunner
from tests.runs import snapshot

FILES = {
    "predict": ["predictions.json", "predictions.csv", "counts.csv", "pictures/val_002.jpg"],
    "eval": ["results.json", "metrics.json", "report.html"],
    "check_data": ["summary.json", "report.html"],
    "export": ["model.onnx", "model.json"],
    "benchmark": ["benchmark.json"],
}
QUICK = ["predict", "eval", "check_data"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(trained, shapes, out):
    best, data = f"checkpoint={trained.best_checkpoint}", f"data.root={shapes}"
    given = {
        "predict": [best, f"input={shapes}/images/val_*", "predict.score_threshold=0.1"],
        "eval": [best, data],
        "check_data": [data],
        "export": [best],
        "benchmark": [],
    }
    return lambda command, *words: main([command, *given[command], f"output_dir={out}", *words])


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(ModelRunner, "detect_batch", lambda *_: pytest.fail("it has started"))


def before_image(number, action, monkeypatch):
    calls, detect = iter(range(1, 99)), ModelRunner.detect_batch
    monkeypatch.setattr(
        ModelRunner, "detect_batch", lambda *a: (next(calls) == number and action()) or detect(*a)
    )


def predicted(out):
    content = json.loads((out / "predictions.json").read_text())
    rows = (out / "predictions.csv").read_text().splitlines()
    assert len(rows) == 1 + len(content["annotations"])
    return [image["file_name"] for image in content["images"]]


@pytest.mark.parametrize(("command", "name"), [(c, name) for c in FILES for name in FILES[c]])
def test_a_users_file_is_refused_before_any_work(command, name, run, out, no_work, messages):
    (out / name).parent.mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(out / name, "JPEG")
    before = snapshot(out)
    assert run(command, "overwrite=true") == 2
    assert f"{name}, which detkit did not write" in messages() and snapshot(out) == before


@pytest.mark.parametrize("command", FILES)
def test_a_folder_that_cannot_be_written_is_refused_first(
    command, run, no_work, monkeypatch, messages
):
    def deny(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", deny)
    assert run(command) == 2 and "Read-only file system" in messages()


@pytest.mark.parametrize("command", QUICK)
def test_results_are_replaced_until_they_are_edited(command, run, out):
    assert run(command) == run(command) == 0
    for record in out.glob(".detkit-*"):  # as format version 1 left its folders
        record.unlink()
    assert run(command, "overwrite=false") == 2 and run(command) == 0
    with (out / FILES[command][0]).open("a") as file:
        file.write(" ")
    before = snapshot(out)
    assert run(command) == 2 and snapshot(out) == before


@pytest.mark.parametrize("has_record", [True, False])
def test_no_stale_picture_is_left_and_no_photo_is_removed(has_record, run, out, shapes, messages):
    assert run("predict") == 0
    if not has_record:
        (out / ".detkit-predict.jsonl").unlink()
    shutil.copy(shapes / "images/train_001.jpg", out / "pictures/mine.jpg")
    assert run("predict", f"input={shapes}/images/val_001.jpg") == 0
    assert sorted(path.name for path in (out / "pictures").iterdir()) == ["mine.jpg", "val_001.jpg"]
    assert "removed: 3." in messages()


def test_photos_in_the_pictures_folder_are_input_and_drawings_are_not(run, out, shapes):
    (out / "pictures").mkdir(parents=True)
    for name in ("a.jpg", "pictures/b.jpg"):
        shutil.copy(shapes / "images/val_001.jpg", out / name)
    before = snapshot(out)
    for folder in (out, out, out / "more"):
        assert run("predict", f"input={out}", f"output_dir={folder}") == 0
        assert predicted(folder) == ["a.jpg", "pictures/b.jpg"]
    assert before.items() <= snapshot(out).items()


def test_a_record_cannot_reach_outside_its_folder(run, out, tmp_path):
    assert run("predict") == 0
    outside = shutil.copy(out / "predictions.csv", tmp_path / "kept.csv")
    record = out / ".detkit-predict.jsonl"
    text = record.read_text()
    record.write_text(text + text.replace("predictions.csv", "../kept.csv") + '["half')
    assert run("predict") == 0 and outside.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_predict_keeps_its_images(number, run, out, monkeypatch, messages):
    before_image(4, lambda: signal.raise_signal(number), monkeypatch)
    assert run("predict") == 128 + number
    assert len(predicted(out)) == 3 and "3 of 4 images" in messages()
    assert json.loads((out / "predictions.json").read_text())["info"]["images_left_out"] == 1


def test_results_reach_the_disk_while_predict_runs(run, out, monkeypatch):
    monkeypatch.setattr("detkit.inference.writers.writer._MIN_FLUSH_SECONDS", 0)
    monkeypatch.setattr("detkit.inference.writers.writer._FLUSH_SHARE", float("inf"))
    seen = []

    def look():
        seen.extend(json.loads((out / "predictions.json").read_text())["images"])

    before_image(4, look, monkeypatch)
    assert run("predict") == 0 and 1 <= len(seen) <= 3  # two may still be under way


def test_an_unfinished_eval_keeps_its_detections(run, out, shapes, tmp_path, monkeypatch):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "images/val_002.jpg").write_bytes((root / "images/val_002.jpg").read_bytes()[:900])
    assert run("eval", f"data.root={root}") == 2
    unfinished = out / "unfinished_results.json"
    assert {entry["image_id"] for entry in json.loads(unfinished.read_text())} == {1, 3, 4}
    assert run("eval") == 0 and not unfinished.exists()
    before_image(4, lambda: signal.raise_signal(signal.SIGTERM), monkeypatch)
    assert run("eval") == 143
    assert 1 in {entry["image_id"] for entry in json.loads(unfinished.read_text())}


def test_one_bad_image_or_picture_ends_nothing(run, out, shapes, tmp_path, monkeypatch, messages):
    def run_out_of_memory():
        raise MemoryError

    names = ["a.jpg", "b.jpg", "é" * 125 + "m.jpg", "é" * 125 + "m.png"]
    (folder := tmp_path / "in").mkdir()
    for name in names:
        Image.open(shapes / "images/val_001.jpg").save(folder / name)
    before_image(1, run_out_of_memory, monkeypatch)
    saves, save = iter([False]), Image.Image.save
    monkeypatch.setattr(
        Image.Image, "save", lambda *a, **k: save(*a, **k) if next(saves, True) else folder.unlink()
    )
    assert run("predict", f"input={folder}") == 0
    assert predicted(out) == names[1:] and len(list((out / "pictures").iterdir())) == 2
    assert "Images that were skipped: 1 (a.jpg)" in messages()
    assert "Pictures that could not be written: 1" in messages()


def test_an_unfinished_eval_leaves_the_whole_one_before_it(run, out, monkeypatch):
    assert run("eval") == 0
    whole = {name: (out / name).read_bytes() for name in FILES["eval"]}
    before_image(4, lambda: signal.raise_signal(signal.SIGTERM), monkeypatch)
    assert run("eval") == 143 and (out / "unfinished_results.json").exists()
    assert whole == {name: (out / name).read_bytes() for name in whole}


def test_a_tilde_without_a_user_is_a_name(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("check_data", "output_dir=~results") == 0
    assert (tmp_path / "~results/summary.json").exists()
    assert run("check_data", "data.root=~data") == run("predict", "checkpoint=~nobody_/a.pt") == 2


@pytest.mark.parametrize("key", ["output_dir", "checkpoint", "input"])
def test_an_overlong_name_is_the_users_mistake(key, run):
    assert run("predict", f"{key}={'x' * 300}") == 2


@pytest.mark.parametrize("command", ["predict", "eval", "export"])
def test_a_model_that_cannot_fit_is_refused(command, run, no_work, messages):
    assert run(command, "model.detections.limit=100000000") == 2
    assert "model.detections.limit=100000000" in messages()


def test_running_out_of_memory_is_explained_in_any_command(run, monkeypatch, messages):
    monkeypatch.setattr(ModelRunner, "detect_batch", lambda *_: torch.empty(2**60))
    assert run("eval") == 2 and "Out of memory" in messages()


def test_what_a_killed_job_was_writing_is_removed_but_not_another_jobs(run, out):
    (out / "pictures").mkdir(parents=True)
    names = [".detkit-predict-1.partial", "pictures/.detkit-predict-2.partial"]
    killed, other = [out / name for name in names], out / ".detkit-export-3.partial"
    for file in [*killed, other]:
        file.touch()
        os.utime(file, (0, 0))
    assert run("predict") == 0
    assert list(out.rglob("*.partial")) == [other]
