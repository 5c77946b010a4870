"""Fine masks, from a label's outline to a prediction's pixels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import detkit
from detkit.autoconfig.rules import resolve
from detkit.cli import main
from detkit.config.compose import Config
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.data.pipeline.mask_points import sample_mask_points
from detkit.data.statistics import grid_ious
from tests import runs
from tests.coco_files import annotation, content, load, square, write
from tests.tiny import TINY

SIDE = 128


def draw_wires(folder, name, count, rng):
    """Write images of one zigzag wire, 2 pixels thick, which a 28 x 28 grid cannot hold."""
    entries = []
    for number in range(1, count + 1):
        x = np.linspace(rng.uniform(2, 10), rng.uniform(118, 126), 4)
        line = np.column_stack(
            [x, [rng.uniform(2, 10), *rng.uniform(30, 90, 2), rng.uniform(115, 122)]]
        )
        ring = np.concatenate([line, np.add(line[::-1], (0, 2.5))])
        image = Image.new("RGB", (4 * SIDE, 4 * SIDE))
        ImageDraw.Draw(image).polygon((4 * ring).ravel().tolist(), "white")
        image.reduce(4).save(folder / f"images/{name}{number}.png")
        box = [*ring.min(0).tolist(), *np.ptp(ring, axis=0).tolist()]
        entries.append(annotation(number, number, box=box, segmentation=[ring.ravel().tolist()]))
    write(folder / f"{name}.json", content(entries, count, ["wire"], name, (SIDE, SIDE)))


@pytest.fixture(scope="module")
def wires(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("wires"), np.random.default_rng(0)
    (folder / "images").mkdir()
    draw_wires(folder, "train", 12, rng)
    draw_wires(folder, "val", 4, rng)
    return folder


@pytest.fixture(scope="module")
def wire_run(wires, tmp_path_factory):
    keys = {"preprocess.short_side": SIDE, "train.max_steps": 150, "model.mask_head.samples": 4}
    return runs.train(wires, tmp_path_factory.mktemp("run"), auto__prefer="accuracy", **keys)


def test_they_are_chosen_for_thin_objects_alone(wires, shapes):
    def chosen(root, prefer="accuracy"):
        head = resolve(Config("finetune_lite", TINY | {"auto.prefer": prefer}), load(root).train)
        return head[0].model.mask_head.detail, head[0].model.mask_head.scoring

    assert chosen(wires) == (True, True)
    assert chosen(shapes) == chosen(wires, "speed") == (False, False)


@pytest.mark.parametrize(("prefer", "side"), [("speed", 64), ("accuracy", SIDE)])
def test_thin_masks_keep_their_resolution_and_are_not_enlarged(wires, prefer, side):
    keys = {"auto.prefer": prefer, "auto.short_sides": [64, 512], "preprocess.short_side": "auto"}
    settings, _ = resolve(Config("finetune_lite", TINY | keys), load(wires).train)
    assert settings.preprocess.short_side == side


def test_the_grids_iou_is_measured_for_each_class(tmp_path):
    stripes = [[x, 0, x + 1, 0, x + 1, 112, x, 112] for x in (*range(0, 112, 4), 111)]
    entries = [
        annotation(1, 1, 1, (0, 0, 112, 112), segmentation=[square(0, 0, 112)]),
        annotation(2, 2, 2, (0, 0, 112, 112), segmentation=stripes),
    ]
    write(tmp_path / "train.json", content(entries, size=(112, 112)), tmp_path / "images")
    split = load(tmp_path, val_fraction=0.5).train
    assert grid_ious(split, 112) == dict.fromkeys(split.non_crowd["label"].tolist(), 1)
    assert main(["check_data", f"data.root={tmp_path}", f"output_dir={tmp_path / 'out'}"]) == 0
    kept = json.loads((tmp_path / "out/summary.json").read_text())["grid_iou"]
    assert kept == {"cat": 1, "dog": pytest.approx(0, abs=0.05)}
    assert "What a 28 x 28 mask grid would lose" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("turned", [False, True])
def test_points_lie_on_the_wire_after_any_augmentation(wires, turned):
    keys = {"preprocess.short_side": SIDE, "augment.zoom": [1, 2], "augment.vertical_flip": 0.5}
    keys |= {"model.mask_head.detail": True, "augment.color": 0}
    split, rng = load(wires).train, np.random.default_rng(0)
    settings, _ = resolve(Config("quickstart", TINY | keys), split)
    examples = TrainingSet(split, settings)
    for index in range(len(split)):
        example = examples.example(index, BatchStyle(turned=turned), rng)
        if len(example.boxes):
            points = (
                sample_mask_points([example], settings.model.mask_head, rng).points[0, 0].numpy()
            )
            low, high = example.boxes[0].reshape(2, 2)
            shifts = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])[:, None]
            xy = (low + points[:, :2] * (high - low) + shifts).astype(int).clip(0, SIDE - 1)
            pixels, is_on = np.asarray(example.image)[..., 0] / 255, points[:, 2] == 1
            seen = pixels[xy[..., 1], xy[..., 0]]
            # A zoom blurs the edges, so the error is never 0; but any shift makes it larger.
            assert np.abs(seen - is_on).mean(1).argmin() == 0 and seen[0, is_on].mean() > 0.7
            area = points[is_on, 3].sum() * (high - low).prod()
            assert area == pytest.approx(pixels.sum(), rel=0.3)


def test_a_wire_is_learnt_that_no_grid_could_hold(wire_run, wires):
    assert grid_ious(load(wires).val, 28)[0] < 0.5
    assert wire_run.metrics["segm"]["AP50"] > 0.7


def best_iou(prediction, image):
    truth = torch.from_numpy(np.asarray(image)[..., 0] > 127)
    masks = prediction.masks
    return float(((masks & truth).sum((1, 2)) / (masks | truth).sum((1, 2))).max())


def test_a_mask_follows_the_wire_in_a_larger_image_and_through_tiles(wire_run, wires):
    image = Image.open(wires / "images/val1.png")
    large = image.resize((3 * SIDE, 3 * SIDE), Image.Resampling.BILINEAR)
    assert best_iou(detkit.Predictor(wire_run.best_checkpoint, 0.2)(large), large) > 0.6
    raster = Image.new("RGB", (SIDE + 96, SIDE))
    raster.paste(image, (96, 0))
    tiled = detkit.Predictor(wire_run.best_checkpoint, 0.2, tile_size=SIDE)
    assert best_iou(tiled(raster), raster) > 0.6
