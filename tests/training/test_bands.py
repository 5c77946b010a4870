"""A model of five 16-bit bands, from training to prediction, evaluation and export."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from detkit.errors import InputError
from detkit.reports import pictures
from tests.band_files import no_data_tag, scene, write_set, write_tiff
from tests.export.exports import assert_same_detections, export, predictor
from tests.runs import train

STEPS = {"train__max_steps": 100, "train__batch_size": 4, "model__mask_head__enabled": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("bands"), [scene(n) for n in range(48)])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("run"), **STEPS)


def test_an_object_that_only_the_fifth_band_shows_is_learnt(run, data, tmp_path):
    def ap50(**keys):
        own = {"data.root": str(data), "output_dir": str(tmp_path), **keys}
        return detkit.evaluate(run.best_checkpoint, own)["bbox"]["AP50"]

    assert ap50() > 0.7
    assert ap50(**{"preprocess.bands": [1, 2, 3, 4, 4]}) < 0.1


def test_files_arrays_and_tensors_take_the_stored_levels(run, data):
    predict, (values, _) = predictor(run.best_checkpoint), scene(47)
    expected = predict(data / "images/47.tif").boxes
    assert len(expected)
    for image in (values, values.astype(np.float64), torch.tensor(values).permute(2, 0, 1)):
        assert predict(image).boxes.equal(expected)
    levels = read_checkpoint(run.best_checkpoint).settings["preprocess.levels"]
    doubled = predictor(run.best_checkpoint, {"preprocess.levels": np.multiply(levels, 2).tolist()})
    assert doubled(values * 2).boxes.equal(expected)


def test_other_bands_or_another_scale_are_pointed_out(run, messages):
    predict, (values, _) = predictor(run.best_checkpoint), scene(47)
    with pytest.raises(InputError, match="has 3 bands, but the model takes images of 5"):
        predict(values[..., :3])
    with pytest.raises(InputError, match="takes 5 bands"):
        predictor(run.best_checkpoint, {"preprocess.bands": [1, 2], "preprocess.levels": [0, 9]})
    predict(values / 65535)
    assert "all black or all white" in messages()


@pytest.mark.parametrize("tile_size", [None, 48])
def test_nothing_is_detected_on_no_data(run, tmp_path, messages, tile_size):
    keys = {"predict.tile_size": tile_size, "predict.score_threshold": 0.0}
    predict, (values, _) = predictor(run.best_checkpoint, keys), scene(47, size=(64, 128))
    values[:, 64:] = 0
    assert (predict(write_tiff(tmp_path / "a.tif", values)).boxes[:, 0] > 64).any()
    found = predict(write_tiff(tmp_path / "b.tif", values, extratags=no_data_tag(0)))
    assert len(found) and (found.boxes[:, 0] < 64).all()
    assert re.search(r"lie on no-data: \d+", messages())


def test_reports_show_the_images_under_the_same_levels(run, data, tmp_path, monkeypatch):
    means = []
    draw = pictures.draw_overlays
    monkeypatch.setattr(
        pictures, "draw_overlays", lambda *given: means.append(np.mean(given[0])) or draw(*given)
    )
    (results := tmp_path / "results.json").write_text(
        json.dumps([{"image_id": 47, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.9}])
    )
    for command, *words in (
        ["check_data", "config=quickstart"],
        ["eval", f"predictions={results}"],
        ["eval", f"checkpoint={run.best_checkpoint}", "preprocess.bands=[1,2,3,4,4]"],
    ):
        means.clear()
        assert main([command, f"data.root={data}", f"output_dir={tmp_path / command}", *words]) == 0
        assert means and np.abs(np.subtract(means, 127)).max() < 5


@pytest.mark.slow
def test_resuming_keeps_the_levels_though_the_data_changes(tmp_path):
    data = write_set(tmp_path / "data", [scene(n, 2) for n in range(4)])
    before = read_checkpoint(train(data, tmp_path / "run", train__max_steps=1).last_checkpoint)
    write_tiff(data / "images/0.tif", scene(0, 2)[0] * 4)
    assert main(["train", "resume=true", f"output_dir={tmp_path}/run", "train.max_steps=2"]) == 0
    assert read_checkpoint(tmp_path / "run/last.pt").settings == before.settings


@pytest.mark.slow
def test_every_augmentation_takes_bands(data, tmp_path):
    keys = {"copy_paste": 1, "vertical_flip": 0.5, "color": 0.3, "hue": 0.1, "zoom": [0.5, 2]}
    keys = {f"augment__{key}": value for key, value in keys.items()}
    done = train(data, tmp_path, data__crop_size=48, train__max_steps=2, **keys)
    assert read_checkpoint(done.best_checkpoint).settings["preprocess.bands"] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_an_export_takes_raw_values(run, data, tmp_path):
    path = export(run.best_checkpoint, tmp_path, settings={"input": f"{data}/images/4?.tif"})
    described = json.loads((tmp_path / "model.json").read_text())["input"]
    assert (described["dtype"], described["shape"][2]) == ("float32", 5)
    values, session = scene(99, size=(80, 110))[0], onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"image": values.astype(np.float32)})
    named = {own.name: value for own, value in zip(session.get_outputs(), outputs, strict=True)}
    assert named["count"] > 0
    assert_same_detections(named, predictor(run.best_checkpoint)(values))
    assert_same_detections(named, predictor(path)(values))
