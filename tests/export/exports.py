"""Helpers that export through the command and compare a file's raw outputs with the predictor's."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import detkit
from detkit.cli import main
from detkit.config import schema
from detkit.export.formats import TRACES_ANY_SIZE

OUTPUTS = ["boxes", "scores", "labels", "count", "masks"]


def export(checkpoint, folder, format="onnx", settings=None):
    if torch.__version__ < TRACES_ANY_SIZE and "export.input_size" not in (settings or {}):
        pytest.skip(f"needs torch {TRACES_ANY_SIZE}")
    values = {"checkpoint": str(checkpoint), "output_dir": str(folder), "format": format}
    words = [f"{key}={schema.show(value)}" for key, value in (values | (settings or {})).items()]
    assert main(["export", *words]) == 0
    return folder / ("model.onnx" if format == "onnx" else "model.pt2")


def open_file(path, format):
    """Return a function from a PIL image to arrays by name, which uses no detkit code."""
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda image: dict(
            zip(names, session.run(None, {"image": np.array(image)}), strict=True)
        )
    if format == "pt2":
        module = torch.export.load(path).module()
    else:
        module = torch._inductor.aoti_load_package(str(path))
    return lambda image: {
        name: value.numpy() for name, value in module(torch.from_numpy(np.array(image))).items()
    }


def scene(shapes, size=None):
    image = Image.open(shapes / "images/val_001.jpg")
    return image.resize(size[::-1]) if size else image


def assert_same_detections(outputs, prediction):
    count = len(prediction)
    assert outputs["count"] == count
    np.testing.assert_array_equal(outputs["labels"][:count], prediction.labels)
    np.testing.assert_allclose(outputs["boxes"][:count], prediction.boxes, atol=0.05, rtol=0)
    np.testing.assert_allclose(outputs["scores"][:count], prediction.scores, atol=1e-3, rtol=0)
    assert not any(value[count:].any() for name, value in outputs.items() if name != "count")


def assert_same_masks(masks, prediction):
    """Compare masks, allowing for pixels whose probability is 0.5 to six decimals."""
    assert len(masks) == len(prediction)
    assert any(mask.any() for mask in masks)
    for mask, expected in zip(masks, prediction.masks, strict=True):
        assert (np.asarray(mask) != expected.numpy()).sum() <= 1 + 1e-3 * int(expected.sum())


def predictor(checkpoint, settings=None):
    settings = {"predict.empty_masks": "keep", **(settings or {})}  # as a file's outputs do
    return detkit.Predictor(checkpoint, 0.05, device="cpu", settings=settings)
