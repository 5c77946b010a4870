import json
import sys

import onnx
import pytest
import torch

import detkit
from detkit.cli import main
from tests.export.exports import assert_same_masks, predictor, scene


@pytest.mark.parametrize(
    "settings", [{}, {"predict.tile_size": 96}, {"model.mask_head.paste": "whole_pixels"}], ids=str
)
def test_predictor(settings, onnx_file, trained, shapes):
    image = scene(shapes, (100, 150))
    found, expected = (predictor(f, settings)(image) for f in (onnx_file, trained.best_checkpoint))
    assert found.names == expected.names
    torch.testing.assert_close(found.boxes, expected.boxes, atol=0.05, rtol=0)
    assert_same_masks(found.masks, expected)


def test_eval(onnx_file, trained, shapes, tmp_path):
    metrics = detkit.evaluate(onnx_file, {"data.root": shapes, "output_dir": tmp_path})
    for task in ("bbox", "segm"):
        assert metrics[task]["AP"] > 0.05
        assert metrics[task]["AP"] == pytest.approx(trained.metrics[task]["AP"], abs=0.005)


def test_predict(onnx_file, trained, shapes, tmp_path):
    def predict(checkpoint):
        words = [f"input={shapes}/images/val_*", "predict.score_threshold=0.2"]
        assert main(["predict", f"checkpoint={checkpoint}", f"output_dir={tmp_path}", *words]) == 0
        content = json.loads((tmp_path / "predictions.json").read_text())
        return content["categories"], [row["category_id"] for row in content["annotations"]]

    categories, found = predict(onnx_file)
    assert found and (categories, found) == predict(trained.best_checkpoint)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.detections.limit": 5}, "was exported with 100"),
        ({"preprocess.short_side": 128}, "was exported with 64"),
        ({"class_names": ["a", "b", "c"]}, "names its own classes"),
        ({"device": "cuda"}, "on the CPU"),
    ],
)
def test_what_the_graph_holds_cannot_change(settings, message, onnx_file):
    with pytest.raises(detkit.InputError, match=message):
        predictor(onnx_file, settings)


def test_a_threshold_below_the_files_is_warned_of(onnx_file, messages):
    detkit.Predictor(onnx_file, 0.05)
    assert messages() == ""
    detkit.Predictor(onnx_file, 0.01)
    assert "no detections that score 0.05 or less" in messages()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("description_version", None, "not written by `detkit export`"),
        ("description_version", "2", "upgrade it"),
        ("classes", "[{", "metadata of .* is damaged"),
        ("classes", "[1]", "not a complete"),
        ("settings", '{"model.fpn.channels": -1}', "model.fpn.channels=-1"),
    ],
)
def test_foreign_or_damaged_metadata(key, value, message, onnx_file, tmp_path):
    model = onnx.load(onnx_file)
    metadata = {entry.key: entry.value for entry in model.metadata_props} | {key: value}
    onnx.helper.set_model_props(model, {k: v for k, v in metadata.items() if v is not None})
    model.doc_string = ""  # its checksum would be refused first
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(detkit.InputError, match=message):
        predictor(tmp_path / "model.onnx")


def test_files_that_cannot_run(onnx_file, tmp_path, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(onnx_file.read_bytes()[:5000])
    faults = {"cut.onnx": "is damaged", "none.onnx": "no such file", "model.pt2": "take ONNX"}
    for name, message in faults.items():
        with pytest.raises(detkit.InputError, match=f"{name}.*{message}"):
            predictor(tmp_path / name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(detkit.InputError, match="pip install onnxruntime"):
        predictor(onnx_file)


def test_there_are_no_region_features(onnx_file, shapes):
    with pytest.raises(detkit.InputError, match="Use its checkpoint"):
        predictor(onnx_file).region_features(scene(shapes))
