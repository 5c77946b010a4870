"""Batched validation gives the same results as validation image by image."""

import os
import threading

import numpy as np
import pytest
import torch

from detkit.config import schema
from detkit.data.loading import load_training_data
from detkit.evaluation import encoding, evaluator
from detkit.inference.loading import load_runner
from detkit.inference.runners import ModelRunner
from detkit.models.rcnn import RCNN
from detkit.training.validator import Validator
from detkit.utils.distributed import ProcessGroup

CPU = torch.device("cpu")


@pytest.fixture
def setup(trained, shapes):
    """Twelve images of four sizes, which make three canvases."""
    runner, settings, *_ = load_runner(str(trained.best_checkpoint), {"device": "cpu"})
    split = load_training_data(schema.to_settings({"data.root": str(shapes)}).data, 0).train
    split.sizes[:] = np.resize([[64, 96], [144, 96], [68, 96], [96, 96]], (12, 2))
    return runner, split, settings


def predict(runner, split, settings):
    results, damaged = evaluator.predict_split(runner, split, settings, CPU, ProcessGroup())
    assert len(results) > 12
    return results, damaged


def assert_same(found, expected):
    assert [(r["image_id"], r["category_id"]) for r in found] == [
        (r["image_id"], r["category_id"]) for r in expected
    ]
    figures = [[[*r["bbox"], r["score"]] for r in results] for results in (found, expected)]
    np.testing.assert_allclose(*figures, atol=2e-3)
    masks = [a["segmentation"] == b["segmentation"] for a, b in zip(found, expected, strict=True)]
    assert np.mean(masks) > 0.98  # rounding may move a pixel


def watch_passes(monkeypatch, max_batch=99):
    sizes, plain = [], RCNN.predict

    def watched(model, images):
        if len(images.pixels) > max_batch:
            raise torch.OutOfMemoryError
        sizes.append(len(images.pixels))
        return plain(model, images)

    monkeypatch.setattr(RCNN, "predict", watched)
    monkeypatch.setattr(evaluator, "batch_pixels", lambda device: 10**6)
    return sizes


@pytest.mark.parametrize(
    ("max_batch", "passes"), [(99, [6, 3, 3]), (2, [2, 1] * 4)], ids=["all", "oom"]
)
def test_batches_of_equal_canvas_give_the_single_images_results(
    setup, monkeypatch, max_batch, passes
):
    singly, _ = predict(*setup)
    sizes = watch_passes(monkeypatch, max_batch)
    assert_same(predict(*setup)[0], singly)
    assert sizes == passes


def test_a_damaged_image_leaves_its_batch_whole(setup, monkeypatch):
    singly, _ = predict(*setup)
    setup[1].paths[2] = "gone.jpg"
    watch_passes(monkeypatch)
    results, (message,) = predict(*setup)
    assert "gone.jpg" in message
    assert_same(results, [entry for entry in singly if entry["image_id"] != 3])


def test_a_batch_keeps_to_its_pixels():
    canvases = dict.fromkeys(range(5), (10, 20)) | {5: (100, 100)}
    assert evaluator.batches_of_equal_canvas(canvases, 400) == [[0, 1], [2, 3], [4], [5]]


@pytest.mark.parametrize("workers", [0, 2])
def test_masks_are_encoded_off_the_main_thread(setup, monkeypatch, workers):
    runner, split, settings = setup
    expected, plain = predict(*setup)[0], encoding.to_results

    def signed(*given):
        worker = {"worker": (os.getpid(), threading.get_ident())}
        return [entry | worker for entry in plain(*given)]

    monkeypatch.setattr(encoding, "to_results", signed)
    monkeypatch.setattr(encoding, "_WAITING_PER_WORKER", 1)
    monkeypatch.setattr(evaluator, "_IMAGES_PER_ENCODER", 1)
    results, _ = predict(runner, split, schema.update(settings, {"data.workers": workers}))
    workers_seen = {entry.pop("worker") for entry in results}
    assert (os.getpid(), threading.get_ident()) not in workers_seen
    assert {process != os.getpid() for process, _ in workers_seen} == {workers > 0}
    assert_same(results, expected)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("auto", torch.float32)]
)
def test_validation_computes_in_the_training_precision(setup, precision, dtype):
    runner, split, settings = setup
    assert isinstance(runner, ModelRunner)
    model, seen = runner.model, set()
    model.neck.register_forward_hook(lambda _, __, maps: seen.add(maps[0].dtype))
    keys = {"train.precision": precision, "train.validation_loss_images": 2}
    outcome = Validator(split, schema.update(settings, keys), CPU, ProcessGroup())(model)
    assert seen == {dtype}
    assert len(outcome.pictures) == 4
