"""A `predict` job in batches, stopped and resumed, and shared among processes."""

import gc
import shutil
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.cli import main
from detkit.inference.runners import ModelRunner, full_runner
from detkit.models.rcnn import RCNN
from detkit.utils.console import Progress
from tests import runs
from tests.inference.test_video import scene, write_video
from tests.predictions import find_colours, load, predict, table

FORMATS = ["coco", "csv", "coco_polygons", "yolo", "labelme", "label_images", "geojson"]


def results(folder):
    files = runs.snapshot(folder).items()
    return {path.relative_to(folder): own for path, own in files if path.name[0] != "."}


@pytest.mark.parametrize("tile_size", [None, 48])
def test_batches_give_the_detections_of_single_images(tile_size, trained, shapes, monkeypatch):
    images = [Image.open(path) for path in sorted(shapes.glob("images/val_*"))]
    images[1:2] = [images[1].rotate(90, expand=True), images[0].resize((90, 64))]

    def detect(**settings):
        predictor = detkit.Predictor(
            trained.best_checkpoint, 0.2, tile_size=tile_size, settings=settings
        )
        return list(predictor.stream(images))

    singly, sizes, plain = detect(), [], RCNN.predict
    monkeypatch.setattr(
        RCNN, "predict", lambda m, own: sizes.append(len(own.sizes)) or plain(m, own)
    )
    for found, expected in zip(detect(predict={"batch_size": 4}), singly, strict=True):
        torch.testing.assert_close(found.boxes, expected.boxes, atol=1e-3, rtol=0)
        assert (found.label_image() != expected.label_image()).sum() <= 2
    assert sum(map(len, singly)) and max(sizes) == (4 if tile_size else 3)


@pytest.mark.parametrize("run", ["trained", "trained_fine"])
def test_half_precision_finds_the_same_objects(run, request, shapes):
    checkpoint, photo = request.getfixturevalue(run).best_checkpoint, shapes / "images/val_001.jpg"
    full, half = (
        detkit.Predictor(checkpoint, 0.1, settings={"predict.precision": own})(photo)
        for own in ("auto", "bf16")
    )
    assert half.boxes.dtype == half.scores.dtype == torch.float32 and half.records()
    assert 0 < (half.boxes - full.boxes[0]).abs().amax(1).min() < 1


def test_an_image_that_fails_spares_its_batch(trained, tmp_path, monkeypatch):
    for number in range(3):
        Image.new("RGB", (32, 32), (number,) * 3).save(tmp_path / f"{number}.png")
    plain = ModelRunner.detect_batch

    def fail_on_ones(runner, batch):
        return torch.empty(2**60) if (batch.images.pixels == 1).any() else plain(runner, batch)

    monkeypatch.setattr(ModelRunner, "detect_batch", fail_on_ones)
    assert predict(trained.best_checkpoint, tmp_path, tmp_path / "out", predict__batch_size=3) == 0
    assert [row["image"] for row in table(tmp_path / "out/counts.csv")] == ["0.png", "2.png"]


@pytest.fixture
def videos(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in "abc":
        write_video(folder / f"{name}.mkv", scene()[:12])
    return folder


def stop_at(number, monkeypatch):
    calls, detect = iter(range(1, 999)), ModelRunner.detect_batch

    def stopping(*given):
        return signal.raise_signal(signal.SIGTERM) if next(calls) == number else detect(*given)

    monkeypatch.setattr(ModelRunner, "detect_batch", stopping)


def test_a_resumed_job_gives_the_files_of_a_whole_one(trained, videos, tmp_path, monkeypatch):
    calls, keys = find_colours(monkeypatch), {"predict__track": True, "predict__formats": FORMATS}
    assert predict(trained.best_checkpoint, videos, tmp_path / "whole", **keys) == 0
    out = tmp_path / "out"
    calls.clear()
    for number in (20, 8):  # in the second video while an object is hidden, and in the third
        stop_at(number, monkeypatch)
        assert predict(trained.best_checkpoint, videos, out, resume=True, **keys) == 143
        for journal in out.glob(".*.journal"):
            with journal.open("ab") as file:
                file.write(b'["half a li')
    assert load(out / "predictions.json")["info"]["images_left_out"] == 10
    for _ in range(2):
        assert predict(trained.best_checkpoint, videos, out, resume=True, **keys) == 0
        assert len(calls) == 36 and results(out) == results(tmp_path / "whole")


def test_resuming_redoes_what_changed_and_refuses_other_settings(
    trained, trained_fine, shapes, tmp_path, monkeypatch, messages
):
    folder, out = shutil.copytree(shapes / "images", tmp_path / "in"), tmp_path / "out"
    calls, model = find_colours(monkeypatch), trained.best_checkpoint
    (folder / "bad.jpg").touch()
    assert predict(model, folder, out) == 0
    for name in ("bad.jpg", "new.jpg", "val_002.jpg"):
        Image.new("RGB", (9, 9), "red").save(folder / name)
    (folder / "val_001.jpg").unlink()
    before = results(out)
    assert predict(model, folder, out, resume=True, predict__score_threshold=0.7) == 2
    assert predict(trained_fine.best_checkpoint, folder, out, resume=True) == 2
    assert "had predict.score_threshold=0.5" in messages() and results(out) == before
    calls.clear()
    assert predict(model, folder, out, resume=True) == 0 and len(calls) == 3
    assert predict(model, folder, tmp_path / "anew") == 0
    assert results(tmp_path / "anew").items() <= results(out).items()
    assert predict(model, folder, out) == 0 and len(list(out.glob(".*.journal"))) == 1


def test_processes_write_one_result(trained, shapes, tmp_path):
    keys = [f"checkpoint={trained.best_checkpoint}", f"input={shapes}/images"]
    keys += ["predict.score_threshold=0.1", "predict.formats=[coco,csv,yolo]"]
    for processes in (1, 2):
        folder = f"output_dir={tmp_path / str(processes)}"
        runs.finish(runs.launch("predict", *keys, folder, processes=processes))
    assert results(tmp_path / "2") == results(tmp_path / "1")
    assert len(list(tmp_path.glob("2/.*.journal"))) == 2
    assert predict(trained.best_checkpoint, shapes / "images/val_001.jpg", tmp_path / "2") == 0
    assert not (tmp_path / "2/yolo").exists()  # both have recorded their files


@pytest.mark.slow
def test_memory_does_not_grow_with_a_video(trained, tmp_path, monkeypatch, request):
    find_colours(monkeypatch)
    # The ranking holds a fixed number of frames, which both lengths must exceed.
    monkeypatch.setattr("detkit.inference.active_learning._CANDIDATES", 10)
    # Python keeps thousands of freed tuples until a collection, and tracemalloc counts them.
    monkeypatch.setattr(Progress, "update", lambda *_: gc.collect())
    gc.freeze()  # which makes those collections quick
    request.addfinalizer(gc.unfreeze)
    frame, peaks = np.zeros((32, 32, 3), np.uint8), []
    frame[::16, ::16] = 255
    for count in (20, 20, 120):
        clip = write_video(tmp_path / "clip.mkv", frame[None].repeat(count, 0))
        monkeypatch.setattr("detkit.inference.job.file_hash", lambda _: tracemalloc.start() or "")
        assert (
            predict(trained.best_checkpoint, clip, tmp_path / "out", predict__pictures=False) == 0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.5 * (tmp_path / "out/predictions.json").stat().st_size


@pytest.mark.parametrize("run", ["trained", "trained_fine"])
def test_tiles_give_what_eval_scores(run, request, shapes):
    checkpoint = request.getfixturevalue(run).best_checkpoint
    image = Image.open(shapes / "images/val_001.jpg")
    keys = {"tile_size": 48, "settings": {"predict.empty_masks": "keep"}}
    scored = full_runner(*detkit.Predictor(checkpoint, **keys)._model[:3])(image)
    threshold = float(scored.scores.median())
    found = detkit.Predictor(checkpoint, threshold, **keys)(image)
    assert 0 < len(found) < len(scored.boxes)
    assert torch.equal(found.boxes, scored.boxes[scored.scores > threshold])


def test_progress_moves_within_a_tiled_image(trained, shapes, tmp_path, monkeypatch):
    shares = []
    monkeypatch.setattr(Progress, "update", lambda _, done, note: shares.append(done))
    words = [f"checkpoint={trained.best_checkpoint}", f"input={shapes}/images/val_001.jpg"]
    assert main(["predict", *words, "predict.tile_size=64", f"output_dir={tmp_path}"]) == 0
    assert shares == [0.5, 1, 1]
