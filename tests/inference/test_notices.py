"""Prediction says what it caps or leaves out, and claims no mask that it has not learnt."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from detkit.inference import fonts
from detkit.inference.detecting import _has_pixels
from detkit.inference.drawing import Overlay, draw_overlays
from detkit.inference.results import make_prediction
from detkit.structures import Instances
from tests import runs


@pytest.fixture
def photo(shapes):
    return shapes / "images/val_001.jpg"


def with_bias(checkpoint, value, folder):
    content = torch.load(checkpoint)
    content["weights"]["roi_heads.branches.mask.classes.bias"] += torch.tensor(value)
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.detections.limit": 2}, "Images that reached the limit of 2 detections"),
        ({"model.detections.limit": 1, "predict.tile_size": 48}, "Tiles that reached the limit"),
        ({"model.rpn.test_proposals": 3}, "too many objects for 3 proposals"),
    ],
)
def test_a_cap_is_named_without_flooding_the_log(settings, words, trained, photo, messages):
    detkit.Predictor(trained.best_checkpoint, 0.2)(photo)
    assert "Raise" not in messages()
    detkit.Predictor(trained.best_checkpoint, 0.01, settings=settings)([photo] * 12)
    assert messages().count(words) == 2


def test_the_limit_raises_the_proposals_unless_they_are_given(trained, shapes, tmp_path):
    def proposals(**more):
        settings = {"model.detections.limit": 2000} | more
        return detkit.Predictor(trained.best_checkpoint, settings=settings)._settings.model.rpn

    assert proposals().test_proposals == 8000
    assert proposals(**{"model.rpn.test_proposals": 50}).test_proposals == 50
    data = detkit.load_data(
        "quickstart", runs.values(shapes, tmp_path, model__detections__limit=2000)
    )
    rpn = data.build_model().rpn.settings
    assert rpn.test_proposals == 8000 > rpn.train_proposals


def test_a_detection_with_an_empty_mask_is_no_object(trained, photo, tmp_path, messages):
    file = with_bias(trained.best_checkpoint, [-99.0, 0, 0], tmp_path)
    kept = detkit.Predictor(file, 0.01, settings={"predict.empty_masks": "keep"})(photo)
    has_pixels = torch.tensor([mask.any() for mask in kept.masks])
    assert (kept.labels == 0).any() and has_pixels.any() and "is empty" not in messages()
    assert torch.equal(detkit.Predictor(file, 0.01)(photo).boxes, kept.boxes[has_pixels])
    assert f"as their mask is empty: {int((~has_pixels).sum())}." in messages()


def test_the_shortcut_agrees_with_pasting(trained):
    model, rng = detkit.Predictor(trained.best_checkpoint)._model, np.random.default_rng(0)
    grids = torch.zeros(300, 28, 28)
    for grid in grids:
        (top, left), (height, width) = rng.integers(0, 28, 2), rng.integers(0, 6, 2)
        grid[top : top + height, left : left + width] = rng.uniform(0.45, 0.7)
    corners = torch.tensor(rng.uniform(0, 20, (300, 2))).float()
    boxes = torch.cat([corners, corners + torch.tensor(rng.uniform(0.5, 60, (300, 2))).float()], 1)
    objects = Instances(boxes, torch.ones(300), torch.zeros(300, dtype=torch.int64), grids)
    expected = [bool(m.any()) for m in make_prediction(objects, model.classes, (80, 80)).masks]
    assert _has_pixels(objects, model, (80, 80)).tolist() == expected and 50 < sum(expected) < 250


def test_a_class_without_masks_gets_boxes_alone(trained, shapes, photo, tmp_path, messages):
    root = shutil.copytree(shapes, tmp_path / "data")
    content = json.loads((root / "train.json").read_text())
    for entry in content["annotations"]:
        entry["segmentation"] = [] if entry["category_id"] == 2 else entry["segmentation"]
    (root / "train.json").write_text(json.dumps(content))
    start = str(with_bias(trained.best_checkpoint, [0, -99.0, 0], tmp_path))
    best = runs.train(root, tmp_path / "run", weights=start, optim__lr=1e-6).best_checkpoint
    assert read_checkpoint(best).settings["model.mask_head.box_only_labels"] == [1]
    assert "triangle will get boxes alone" in messages()

    found = detkit.Predictor(best, 0.05)(photo)
    assert torch.equal(found.has_mask, found.labels != 1) and not found.has_mask.all()
    words = [f"input={photo}", "predict.score_threshold=0.05", f"output_dir={tmp_path}"]
    assert main(["predict", f"checkpoint={best}", *words]) == 0
    written = json.loads((tmp_path / "predictions.json").read_text())["annotations"]
    for entry, mask in zip(written, found.masks, strict=True):
        assert bool(entry["segmentation"]) == (entry["category_id"] != 2)
        if entry["category_id"] == 2:
            assert entry["area"] == pytest.approx(entry["bbox"][2] * entry["bbox"][3], abs=0.01)
            assert int(mask.sum()) == pytest.approx(entry["area"], rel=0.3)
    scored = {"predictions": tmp_path / "predictions.json", "output_dir": tmp_path / "eval"}
    assert "segm" in detkit.evaluate(None, scored | {"data.root": shapes})


def test_an_upload_is_one_image_wherever_its_position_is(trained, photo):
    predictor, upload = detkit.Predictor(trained.best_checkpoint, 0.1), io.BytesIO()
    upload.write(photo.read_bytes())
    with photo.open("rb") as file:
        for found in (predictor(upload), *predictor([upload, file, photo.read_bytes()])):
            assert len(found) and torch.equal(found.boxes, predictor(photo).boxes)
    assert upload.tell() == photo.stat().st_size
    upload = io.BytesIO(b"no image")
    upload.name = "sent.png"
    for bad, words in (
        (upload, "sent.png cannot be read"),
        (file, "closed"),
        (io.StringIO(), "binary"),
    ):
        with pytest.raises(detkit.InputError, match=words):
            predictor(bad)


def test_names_that_no_font_can_draw_become_numbers(monkeypatch, messages):
    monkeypatch.setattr(fonts, "_installed", lambda: [""])
    fonts._warn.cache_clear()

    def draw(text):
        return draw_overlays(Image.new("RGB", (640, 99)), [Overlay([9, 40, 80, 90], 3, text)])

    assert draw("划痕 0.91") == draw("#3 0.91") != draw("nut 0.91")
    assert messages().count("No installed font can draw '划痕'") == 1
