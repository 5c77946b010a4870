"""Videos, stacks and folders of frames, and the ids that last through them."""

import itertools
import sys

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detkit
from detkit.config.schema import PredictSettings
from detkit.images import video
from detkit.inference.results import Prediction
from detkit.inference.tracking import Tracker
from tests.predictions import find_colours, predict, table

FRAMES = 30


def scene():
    """A red and a blue square that cross, and pass behind a wall for some frames before."""
    frames = np.zeros((FRAMES, 64, 160, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[20:36, 4 + 4 * number : 20 + 4 * number, 0] = 255
        frame[24:40, 140 - 4 * number : 156 - 4 * number, 2] = 255
    frames[6:10, :, :, 0] = frames[22:25, :, :, 2] = 0
    return frames


def write_video(path, frames, codec="FFV1"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, frames.shape[2:0:-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


@pytest.fixture(params=["video", "stack", "folder"])
def source(request, tmp_path):
    if request.param == "video":
        return write_video(tmp_path / "clip.mkv", scene())
    if request.param == "stack":
        tifffile.imwrite(tmp_path / "clip.tif", scene(), imagej=True, metadata={"axes": "TYXS"})
        return tmp_path / "clip.tif"
    (tmp_path / "clip").mkdir()
    for number, frame in enumerate(scene()):
        Image.fromarray(frame).save(tmp_path / f"clip/{number}.png")  # 10 sorts before 2
    return tmp_path / "clip"


def test_ids_last_through_crossing_and_hiding(source, trained, tmp_path, monkeypatch):
    find_colours(monkeypatch)
    out, formats = tmp_path / "out", ["csv", "label_images", "yolo"]
    keys = {"predict__track": True, "predict__formats": formats}
    assert predict(trained.best_checkpoint, source, out, **keys) == 0
    rows = table(out / "predictions.csv")
    assert {(row["class"], row["track"]) for row in rows} == {("circle", "1"), ("star", "2")}
    assert [int(row["frame"]) for row in table(out / "counts.csv")] == list(range(FRAMES))
    assert len(rows) == 2 * FRAMES - 7 and rows[0]["mean_1"] == "255.0"
    assert len(list(video.read_frames(out / "videos/clip.mp4", pytest.fail))) == FRAMES
    assert len(list(out.glob("yolo/images/train/*"))) == FRAMES
    last = tifffile.imread(out / f"label_images/{29 if source.is_dir() else 'clip'}.tif")
    assert last.ndim == 3 - source.is_dir() and last.reshape(-1, 64, 160)[
        -1, 30, [130, 30]
    ].tolist() == [1, 2]

    settings = {"predict.track": True, "preprocess.short_side": None}
    predictor = detkit.Predictor(trained.best_checkpoint, settings=settings)
    for frames in (source, scene(), iter(scene())):
        found = [
            (r["frame"], r["track"]) for own in predictor.stream(frames) for r in own.records()
        ]
        assert found == [(int(row["frame"]), int(row["track"])) for row in rows]


def track(boxes_by_frame, **settings):
    tracker = Tracker(PredictSettings(**settings))
    for boxes in boxes_by_frame:
        boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
        ones = torch.ones(len(boxes))
        yield tracker(Prediction(boxes, ones, ones.long(), [], None, (999, 999))).tracks.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_alike_objects_keep_their_ids_when_they_cross(seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 6) + np.arange(3) * 2.1
    speeds = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(3, 8, (3, 1))
    frames, shown = [], []
    for time in range(-20, 20):
        centres = 400 + speeds * time + rng.normal(0, 0.7, (3, 2))
        shown.append(rng.permutation(3) if abs(time) > 2 else [0])  # two hide behind the first
        frames.append(np.hstack([centres - 15, centres + 15])[shown[-1]])
    in_view = [own for own in zip(shown, track(frames), strict=True) if len(own[0]) == 3]
    pairs = {pair for rows, ids in in_view for pair in zip(rows, ids, strict=True)}
    assert len(pairs) == len({id for _, id in pairs}) == 3


@pytest.mark.parametrize(("gap", "id"), [(3, 1), (4, 2)])
def test_an_id_ends_after_its_patience(gap, id):
    box = [[10, 10, 30, 30]]
    assert list(track([box] * 3 + [[]] * gap + [box], track_patience=3))[-1] == [id]


def test_a_small_object_may_move_by_its_own_size():
    assert list(track([[[8 * n, 0, 8 * n + 8, 8]] for n in range(9)])) == [[1]] * 9


def test_a_live_source_is_not_read_ahead(trained):
    counter, buffer = itertools.count(), np.zeros((32, 32, 3), np.uint8)
    stream = detkit.Predictor(trained.best_checkpoint).stream(buffer for _ in counter)
    assert [found.frame for found in itertools.islice(stream, 3)] == [0, 1, 2]
    assert next(counter) == 3


def test_a_stream_yields_all_before_a_bad_image(trained, shapes):
    predictor, photo = detkit.Predictor(trained.best_checkpoint), shapes / "images/val_001.jpg"
    stream = predictor.stream([photo, photo, "gone.jpg"])
    assert len(list(itertools.islice(stream, 2))) == 2
    with pytest.raises(detkit.InputError, match=r"gone\.jpg"):
        next(stream)
    with pytest.raises(detkit.InputError, match="stream"):
        predictor("clip.mp4")


def test_a_bad_video_costs_only_its_own_result(trained, tmp_path, monkeypatch, messages):
    find_colours(monkeypatch)
    whole = write_video(tmp_path / "50% é.avi", scene(), "MJPG").read_bytes()
    (tmp_path / "cut.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile cut.avi\n")
    assert predict(trained.best_checkpoint, tmp_path, tmp_path / "out") == 0
    rows = table(tmp_path / "out/counts.csv")
    assert (rows[29]["image"], rows[29]["seconds"]) == ("50% é.avi#frame=29", "2.9")
    assert FRAMES < len(rows) < 2 * FRAMES and "cut.avi may be cut short" in messages()
    assert "skipped: 2 (empty.mp4, list.mp4)" in messages()
    assert predict(trained.best_checkpoint, tmp_path / "empty.mp4", tmp_path / "out") == 2
    assert table(tmp_path / "out/counts.csv") == rows


def test_a_missing_extra_is_named(trained, tmp_path, monkeypatch, messages):
    clip = write_video(tmp_path / "clip.mkv", scene()[:2])
    tifffile.imwrite(tmp_path / "a.tif", scene()[:2], imagej=True, metadata={"axes": "TYXS"})
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setitem(sys.modules, "trackforge", None)
    video.opencv.cache_clear()
    run = trained.best_checkpoint
    assert predict(run, clip, tmp_path / "out") == 2
    assert predict(run, tmp_path / "a.tif", tmp_path / "out", predict__track=True) == 2
    assert predict(run, tmp_path / "a.tif", tmp_path / "out") == 0
    assert messages().count("`video` extra") == 3
