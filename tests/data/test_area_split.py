import json

import numpy as np
import pytest

import detkit
from detkit.autoconfig.rules import resolve
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import DataSettings, KeypointHeadSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import load_evaluation_data, load_training_data
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.errors import InputError
from detkit.images.parts import ImagePart
from tests.coco_files import annotation, check, content, load, read, write
from tests.noise import noise
from tests.raster_files import building, geojson, geotiff, masks_of, save
from tests.tiny import TINY

SIZE = (300, 400)


def boxes(size=SIZE, count=60, seed=0):
    corners = np.random.default_rng(seed).integers(np.subtract(size[::-1], 24), size=(count, 2))
    return np.hstack([corners, corners + 24]).tolist()


def scene(root, size=SIZE, name="scene"):
    geotiff(root / f"{name}.tif", pixels=np.zeros(size, np.uint8))
    long = [(0, 2, size[1], 4), (2, 0, 4, size[0])]  # one is cut, wherever the edge is
    geojson(root / f"{name}.geojson", [building(*box) for box in [*boxes(size), *long]])
    return root


def cells(root):
    labels = np.zeros(SIZE, np.uint8)
    for number, (x1, y1, x2, y2) in enumerate(boxes(), 1):
        labels[y1:y2, x1:x2] = number
    labels[:, 395:], labels[295:] = 100, 101  # one of these is cut, wherever the edge is
    save(root / "a.png", noise(0, SIZE))
    save(root / "a_masks.png", labels)
    return root


def window(split, image=0):
    x1, y1, x2, y2 = ImagePart.parse(split.paths[image]).window
    return np.s_[y1:y2, x1:x2]


@pytest.mark.parametrize("make", [scene, cells])
def test_each_side_has_exactly_the_labels_that_it_shows(tmp_path, make):
    whole, data = masks_of(check(make(tmp_path))[0]), load(tmp_path)
    cover = np.zeros(SIZE, int)
    for side in (data.train, data.val):
        cover[window(side)] += 1
        shown = whole[:, *window(side)]
        is_seen, is_cut = shown.any((1, 2)), shown.sum((1, 2)) < whole.sum((1, 2))
        assert (masks_of(side) == shown[is_seen]).all()
        assert (side.objects["crowd"] == is_cut[is_seen]).all()
        for mask, box in zip(masks_of(side), side.corners(side.objects), strict=True):
            x1, y1, x2, y2 = box.astype(int).tolist()
            assert mask[y1:y2, x1:x2].sum() == mask.sum()
    assert (cover == 1).all() and data.val.objects["crowd"].any()
    assert 0.13 < len(data.val.non_crowd) / len(whole) < 0.27


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_no_training_crop_holds_a_validation_pixel(tmp_path, monkeypatch, is_on_disk):
    if is_on_disk:
        monkeypatch.setattr("detkit.images.decoding.MAX_LOADED_VALUES", 1000)
    pixels = np.zeros(SIZE, np.uint8)
    pixels[window(load(scene(tmp_path)).val)] = 255
    geotiff(tmp_path / "scene.tif", pixels=pixels)
    keys = {"data.crop_size": 128, "preprocess.short_side": None, "augment.zoom": [0.3, 2]}
    settings, data = schema.to_settings(keys), load(tmp_path)
    for side, value in ((data.train, 0), (data.val, 255)):
        examples, rng = TrainingSet(side, settings), np.random.default_rng(0)
        for _ in range(60):
            assert (np.asarray(examples.example(0, BatchStyle(), rng).image) == value).all()


def test_the_strip_leaves_each_class_to_training(tmp_path):
    geotiff(tmp_path / "scene.tif", SIZE)
    rare = building(2, 250, 12, 260, label="rare")
    geojson(tmp_path / "a.geojson", [rare, *(building(*box, label="usual") for box in boxes())])
    assert load(tmp_path).train.objects_per_class()[0] == 1


def test_resuming_and_scoring_keep_the_area_when_the_labels_change(tmp_path, messages):
    first, settings = load(scene(tmp_path)), DataSettings(root=str(tmp_path), val_fraction=0.5)
    geojson(tmp_path / "scene.geojson", [building(*box) for box in boxes(seed=1)])
    assert load_training_data(settings, 0).held_out != first.held_out
    resumed = load_training_data(settings, 3, first.held_out)
    scored = load_evaluation_data(settings, "headers", Problems(), first.held_out)
    assert scored.paths.tolist() == resumed.val.paths.tolist() == first.val.paths.tolist()
    assert resumed.train.paths.tolist() == first.train.paths.tolist()
    assert scored.to_coco() == resumed.val.to_coco() and "all of" not in messages()

    assert load_training_data(settings, 0, ()).val.sizes.tolist() == [[*SIZE]]  # it held none out
    scene(tmp_path, (500, 600))
    with pytest.raises(InputError, match="no longer has"):
        load_training_data(settings, 0, first.held_out)
    scored = load_evaluation_data(settings, "headers", Problems(), first.held_out)
    assert scored.sizes.tolist() == [[500, 600]] and "all of" in messages()


def test_few_large_rasters_share_their_cut_and_small_ones_are_held_out_whole(tmp_path):
    for size in (SIZE, (2100, 2100)):
        for name in "ab":
            scene(tmp_path / str(size[0]), size, name)
    assert load(tmp_path / "300").val.sizes.tolist() == [[*SIZE]]
    data = load(tmp_path / "2100")
    assert len(data.train) == len(data.val) == 2 and window(data.val, 0) == window(data.val, 1)


@pytest.mark.parametrize(("name", "is_cut"), [("1.tif", True), ("1.jpg", False)])
def test_a_coco_raster_is_cut_with_its_keypoints_and_a_photo_is_not(tmp_path, name, is_cut):
    save(tmp_path / name, noise(0, SIZE))
    entries = [
        annotation(n, box=(x, y, 24, 24), keypoints=[x + 3, y + 5, 2])
        for n, (x, y, _, _) in enumerate(boxes(), 1)
    ]
    labels = content(entries, size=SIZE)
    labels["images"] = [labels["images"][0] | {"file_name": name}]
    write(tmp_path / "labels.json", labels)
    head = KeypointHeadSettings(enabled=True)
    data = load_training_data(DataSettings(root=str(tmp_path)), 0, head=head)
    assert (data.val is not data.train) == is_cut
    objects = data.train.non_crowd
    assert (
        data.train.keypoints.points[objects["row"], 0, :2] - objects["bbox"][:, :2] == (3, 5)
    ).all()


def resolved(folder, name, size, side, overrides=(), images=10):
    corners = np.random.default_rng(0).integers(size[0] - side, size=(400, 2)).tolist()
    entries = [
        annotation(n + 1, box=(x, y, side, side)) | {"image_id": n % images + 1}
        for n, (x, y) in enumerate(corners)
    ]
    labels = content(entries)
    labels["images"] = [
        {"id": n, "file_name": f"{n}{name}", "height": size[0], "width": size[1]}
        for n in range(1, images + 1)
    ]
    keys = {"model.backbone.name": "test_resnet", "model.anchors.aspect_ratios": [1]}
    keys |= {"model.anchors.sizes": TINY["model.anchors.sizes"], **dict(overrides)}
    return resolve(Config("finetune_lite", keys), read(folder, labels)[0])[0]


@pytest.mark.parametrize(
    ("name", "size", "side", "overrides", "crop"),
    [
        (".tif", (5000, 5000), 30, {}, 512),
        (".png", (20_000, 20_000), 30, {}, 512),
        (".tif", (20_000, 20_000), 400, {}, 800),
        (".tif", (5000, 5000), 400, {}, None),  # large enough when resized
        (".tif", (900, 900), 10, {}, None),
        (".jpg", (3000, 4000), 30, {}, None),  # a photo
        (".tif", (5000, 5000), 30, {"data.crop_size": None}, None),
        (".tif", (5000, 5000), 30, {"preprocess.short_side": 640}, None),
        (".tif", (5000, 5000), 30, {"data.crop_size": 256}, 256),
    ],
)
def test_auto_crops_the_rasters_that_would_shrink(tmp_path, name, size, side, overrides, crop):
    settings = resolved(tmp_path, name, size, side, overrides)
    assert settings.data.crop_size == settings.predict.tile_size == crop
    assert (settings.preprocess.short_side is None) == bool(crop)


def test_a_run_is_as_long_as_its_crops_need(tmp_path):
    settings = resolved(tmp_path, ".tif", (10_240, 10_240), 30, images=1)
    assert settings.train.epochs == 24 * 20 * 20 / 2  # an epoch is one step


@pytest.mark.slow
def test_a_run_resumes_and_is_scored_on_its_area(tmp_path, messages):
    keys = {key: value for key, value in TINY.items() if key != "preprocess.short_side"}
    keys |= {"data.root": cells(tmp_path / "data"), "output_dir": (folder := tmp_path / "run")}
    keys |= {"auto.short_sides": [128, 128], "train.validations": 1}
    detkit.train("quickstart", keys | {"train.max_steps": 2, "preprocess.short_side": "auto"})
    held_out = json.loads((folder / "held_out.json").read_text())
    again = {"resume": True, "output_dir": folder, "train.max_steps": 4}
    run = detkit.train("quickstart", again)
    assert json.loads((folder / "held_out.json").read_text()) == held_out
    assert held_out == load(tmp_path / "data").held_out
    scored = {"data.root": tmp_path / "data", "output_dir": tmp_path / "eval"}
    metrics = detkit.evaluate(folder / "last.pt", scored)
    assert metrics == run.metrics and "another scale" not in messages()
