"""`Prediction`'s pictures, label images and polygons, and the image that it refers to."""

import dataclasses
import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from skimage import draw

import detkit
from detkit.data.contours import bridge
from detkit.images import origin
from detkit.inference.drawing import Overlay, draw_overlays
from detkit.inference.shapes import label_strips
from detkit.ops.masks import MaskPatch, MaskRuns
from tests.predictions import blobs, prediction


def filled(parts, size):
    rings = [bridge(rings).ravel().tolist() for rings in parts]
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, *size))).astype(bool)


def test_runs_give_any_window_of_their_mask():
    for mask in [*blobs(12), np.ones((60, 80), bool), np.zeros((60, 80), bool)]:
        runs = MaskRuns.from_rle(MaskPatch(mask, 0, 0).to_rle(60, 80))
        assert np.array_equal(runs.crop(60).to_full(60, 80), mask)
        assert np.array_equal(runs.crop(60, (35, 7, 50, 41)).pixels, mask[7:41, 35:50])


def test_polygons_have_the_masks_pixels_and_never_touch():
    masks = list(blobs(12))
    for mask, parts in zip(masks, prediction(masks).polygons(), strict=True):
        assert np.array_equal(filled(parts, mask.shape), mask)
        points = np.concatenate([ring for rings in parts for ring in rings])
        assert len(np.unique(points, axis=0)) == len(points)


@pytest.mark.parametrize("radius", [2, 5, 10, 20, 40, 90])
def test_simplified_polygons_keep_their_shape(radius):
    mask = np.zeros((200, 200), bool)
    mask[draw.ellipse(100.3, 99.6, radius * 0.7, radius, rotation=0.5)] = True
    found = prediction([mask])
    (parts,), (exact,) = found.polygons(1), found.polygons()
    pixels = filled(parts, mask.shape)
    assert (pixels & mask).sum() / (pixels | mask).sum() > 0.98
    assert len(parts[0][0]) <= len(exact[0][0]) * (0.6 if radius >= 20 else 1)


def test_the_better_detection_is_on_top_of_a_label_image():
    masks = list(blobs(5))
    found, expected = prediction(masks), np.zeros((60, 80), np.uint16)
    for row in reversed(range(5)):
        expected[masks[row]] = row + 1
    np.testing.assert_array_equal(found.label_image(), expected, strict=True)
    np.testing.assert_array_equal(np.vstack(list(label_strips(found, 7))), expected)
    tracked = dataclasses.replace(found, tracks=torch.arange(1, 6) * 20_000)
    np.testing.assert_array_equal(tracked.label_image(), expected.astype(int) * 20_000)
    assert not found[:0].label_image().any() and found[:0].polygons() == found[:0].records() == []


def test_a_detection_without_a_mask_is_its_box():
    mask = np.eye(20, 30, dtype=bool)[:, ::-1].copy()
    mask[10:] = False
    found = dataclasses.replace(prediction([mask]), masks=None)
    assert found.polygons()[0][0][0].tolist() == [[20, 0], [30, 0], [30, 10], [20, 10]]
    assert found.label_image()[:10, 20:].all() and found.label_image().sum() == 100
    (record,) = found.records(mask * np.uint8(200))
    assert [record[key] for key in ("perimeter", "length", "orientation", "mean_1")] == [
        40,
        10,
        None,
        20,
    ]


@pytest.fixture
def predictor(trained):
    return detkit.Predictor(trained.best_checkpoint, 0.1)


def test_any_input_is_drawn_and_measured_as_it_was_when_predicted(predictor, shapes):
    photo = shapes / "images/val_001.jpg"
    expected, array = predictor(photo), np.array(Image.open(photo))
    with photo.open("rb") as file:
        others = predictor([array, torch.tensor(array).permute(2, 0, 1), Image.open(photo), file])
    array[:] = 0
    assert expected.plot() != expected[:0].plot() and max(expected.plot(long_side=99).size) == 99
    for found in others:
        assert found[:2].plot().tobytes() == expected[:2].plot().tobytes()
        assert found.records() == [own | {"image": None} for own in expected.records()]
    assert Image.open(io.BytesIO(expected._repr_png_())).width == 800
    assert pickle.loads(pickle.dumps(expected)).plot() == expected.plot()
    with pytest.raises(detkit.InputError, match="size"):
        expected.plot(array[1:])


def test_an_image_that_is_gone_is_asked_for(predictor, shapes, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(origin, "MAX_KEPT_BYTES", 1 << 19)
    photo = shutil.copy(shapes / "images/val_001.jpg", tmp_path / "latest.jpg")
    image = Image.open(photo)
    first, _, last, from_file = *predictor([image] * 3), predictor(photo)
    shutil.copy(shapes / "images/val_002.jpg", photo)
    for found in (first, from_file):
        with pytest.raises(detkit.InputError, match="Pass the image"):
            found.plot()
        assert found.plot(image) == last.plot() and found._repr_png_() is None
        assert "mean_1" not in found.records()[0] and "mean_1" in found.records(image)[0]
    assert "lack the bands' means" in messages()


def test_names_do_not_bury_the_specks_in_an_overview():
    boxes = [(x, y, x + 2, y + 2) for x in range(0, 2000, 100) for y in range(0, 2000, 100)]
    picture = draw_overlays(Image.new("RGB", (2000, 2000)), [Overlay(b, 0, "cell") for b in boxes])
    assert 0 < np.asarray(picture).any(2).sum() <= 25 * len(boxes)
