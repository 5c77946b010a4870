"""The few shapes that a run's batches are padded to."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from detkit.autoconfig.rules import resolve
from detkit.config import presets, schema
from detkit.config.compose import Config
from detkit.data.loading import load_training_data
from detkit.data.pipeline import dataset
from detkit.data.pipeline.loader import training_batches
from detkit.data.pipeline.padding import MAX_CANVASES, plan_padding
from detkit.data.pipeline.sampler import BatchSampler
from detkit.data.pipeline.workers import count_workers

CPU = torch.device("cpu")
COCO_SIZES = [[480, 640], [427, 640], [640, 480], [640, 427], [375, 500], [612, 612], [360, 640]]


@pytest.fixture
def photos(shapes, monkeypatch):
    """Twelve images of COCO's sizes, one of them with a crowd."""
    split = load_training_data(schema.to_settings({"data.root": str(shapes)}).data, 0).train
    split.objects["crowd"][0] = True
    monkeypatch.setattr(dataset, "open_image", lambda *given: Image.new("RGB", given[2][::-1]))
    return dataclasses.replace(split, sizes=np.resize(COCO_SIZES, (12, 2)))


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("mask_rcnn_r50_fpn_1x", {}),
        ("mask_rcnn_r50_fpn_100ep_lsj", {}),
        ("mask_rcnn_r50_fpn_1x", {"data.crowds": "ignore", "augment.quarter_turn": 0.5}),
    ],
    ids=["1x", "lsj", "crowds and turns"],
)
def test_a_compiled_recipe_meets_at_most_six_shapes(photos, recipe, changes):
    keys = {"train.compile": True, "train.batch_size": 2, "data.workers": 0}
    settings, _ = resolve(Config(recipe, keys | changes), train=None)
    shapes, pixels, used = set(), 0, 0
    for batch in itertools.islice(training_batches(photos, settings, CPU), 60):
        images, targets, *_ = batch.micro_batches[0]
        shapes.add(tuple(None if part is None else part.shape for part in (*images, *targets)))
        pixels += images.pixels.shape[2:].numel()
        used += int(images.sizes.amax(0).prod())
    assert 1 < len(shapes) <= MAX_CANVASES == 6
    assert used / pixels > 0.75


def test_images_of_one_size_get_one_canvas_that_fits(photos):
    photos.sizes[:] = [480, 640]
    settings = schema.to_settings(presets.compose("augment/jitter"))
    plan = plan_padding(photos, settings, BatchSampler(photos.sizes, 12, seed=0), images=12)
    assert plan.canvases == [(800, 1088)]


def test_a_batch_that_outgrows_the_plan_is_still_padded(photos):
    def enlarge(example, rng):
        return example._replace(image=example.image.resize((1500, 70)))

    settings = schema.to_settings({"train.compile": True, "train.batch_size": 2, "data.workers": 0})
    batch = next(training_batches(photos, settings, CPU, extra=[enlarge]))
    assert batch.micro_batches[0].images.pixels.shape[2:] == (128, 1536)


@pytest.mark.parametrize(("cores", "workers"), [(1, 0), (16, 15), (96, 16)])
def test_a_gpu_gets_a_worker_for_each_spare_core(monkeypatch, cores, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    assert count_workers("auto", torch.device("cuda")) == workers
