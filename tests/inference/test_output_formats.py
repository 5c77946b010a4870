"""`predict.formats`: each holds the masks, and reads back as a data set."""

import json

import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image
from pycocotools import mask as coco_mask

import detkit
from detkit.checkpoint.format import save_checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.data.rasterizing import encode
from detkit.images.georeference import read_georeference
from detkit.inference.runners import ModelRunner
from detkit.structures import Category
from tests.predictions import find_colours, instances, load, predict
from tests.raster_files import EAST, NORTH, geotiff

NAMES = ["no", "=1+1", 'é: "<b>"']
SIZE = (48, 64)


@pytest.fixture
def masks():
    """A frame with an island in its hole; two pieces; and two that meet at a corner."""
    own = np.zeros((3, *SIZE), bool)
    own[0, :20, :24] = own[1, 30:40, 2:9] = own[1, 42:, 20:30] = True
    own[0, 5:15, 5:18] = False
    own[0, 8:11, 9:12] = own[2, 10:20, 40:50] = own[2, 20:30, 50:] = True
    return own


@pytest.fixture
def run(trained, masks, tmp_path, monkeypatch):
    checkpoint = read_checkpoint(trained.best_checkpoint)
    classes = [Category(*own) for own in enumerate(NAMES)]  # CVAT takes the id 0 for no label
    save_checkpoint(tmp_path / "model.pt", checkpoint._replace(classes=classes))
    found = instances(list(masks), [0, 1, 2])
    monkeypatch.setattr(ModelRunner, "detect_batch", lambda *_: [found])
    (tmp_path / "in").mkdir()

    def run(*formats, **keys):
        keys["predict__formats"] = list(formats)
        assert predict(tmp_path / "model.pt", tmp_path / "in", tmp_path / "out", **keys) == 0
        return tmp_path / "out"

    return run


def photos(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", SIZE[::-1], (number * 40, 9, 9)).save(folder / name)


def read_back(root, folder, **keys):
    """Return each image's masks by class name, as training would see them."""
    content = load(detkit.convert(root, {"output_dir": folder, **keys}) / "train.json")
    names = {own["id"]: own["name"] for own in content["categories"]}
    images = {own["id"]: {} for own in content["images"]}
    for own in content["annotations"]:
        mask = coco_mask.decode(encode(own["segmentation"], *SIZE))
        images[own["image_id"]][names[own["category_id"]]] = mask.astype(bool)
    assert len(list(folder.glob("images/train/*"))) == len(images)
    return list(images.values())


@pytest.mark.parametrize("format", ["coco_polygons", "yolo", "labelme"])
def test_a_set_of_labels_reads_back_whole(format, run, masks, tmp_path):
    photos(tmp_path / "in", "a.jpg", "a.png", "deep/a.jpg", "é 1.2.png")
    out = run(format, predict__pictures=False)
    assert [path.name for path in out.glob("[!.]*")] == [format]
    images = read_back(out / format, tmp_path / "back")
    assert len(images) == 4
    for found in images:
        assert np.array_equal([found[name] for name in NAMES], masks)


def test_the_labels_are_as_their_tools_need_them(run, tmp_path):
    photos(tmp_path / "in", "a.jpg")
    out = run("coco_polygons", "yolo", "labelme", predict__copy_images=False)
    content = load(out / "coco_polygons/annotations/instances_train.json")
    assert [own["id"] for own in content["categories"]] == [1, 2, 3]
    assert [len(own["segmentation"]) for own in content["annotations"]] == [2, 2, 1]
    assert content["info"]["description"].startswith("Model-labelled")
    assert list(yaml.safe_load((out / "yolo/data.yaml").read_bytes())["names"].values()) == NAMES
    assert load(out / "labelme/a.json")["imagePath"] == "../../in/a.jpg"
    assert [path.parent.name for path in out.rglob("*.jpg")] == ["pictures"]


def test_corrections_are_never_overwritten(run, tmp_path, messages):
    photos(tmp_path / "in", "a.jpg")
    file = run("labelme") / "labelme/a.json"
    file.write_text(corrected := json.dumps(load(file) | {"shapes": []}))
    keys = {"predict__formats": ["labelme"]}
    assert predict(tmp_path / "model.pt", tmp_path / "in", tmp_path / "out", **keys) == 2
    assert file.read_text() == corrected and "has been edited" in messages()


def test_a_map_gets_its_own_coordinates(run, masks, tmp_path):
    raster = geotiff(tmp_path / "in/map.tif", SIZE)
    out = run("geojson", "label_images")
    content = load(out / "geojson/map.geojson")
    assert content["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::32616"
    first = content["features"][0]
    (outer, hole), (_,) = first["geometry"]["coordinates"]
    assert outer[0] == outer[-1] and {tuple(point) for point in outer} == {
        (EAST + x, NORTH - y) for x in (0, 12) for y in (0, 10)
    }

    def area(ring):
        x, y = np.subtract(ring, ring[0]).T
        return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2

    assert (area(outer), area(hole)) == (120, -32.5)
    assert first["properties"]["physical_area"] == masks[0].sum() / 4

    labels = out / "label_images/map.tif"
    expected = (masks * np.arange(1, 4)[:, None, None]).sum(0).astype(np.uint16)
    np.testing.assert_array_equal(tifffile.imread(labels), expected, strict=True)
    np.testing.assert_array_equal(Image.open(labels), expected)
    np.testing.assert_equal(read_georeference(labels), read_georeference(raster))
    keys = {"data.train.images": raster.parent, "data.train.annotations": out / "geojson"}
    (found,) = read_back(None, tmp_path / "back", **keys)
    assert np.array_equal([found[name] for name in NAMES], masks)


def test_a_world_file_or_a_scale_reaches_the_label_image(run, tmp_path):
    photos(tmp_path / "in", "map.png", "plain.png")
    (tmp_path / "in/map.pgw").write_text("2\n0\n0\n-2\n101\n499\n")
    out = run("geojson", "label_images", predict__pixel_size=0.5, predict__pixel_unit="um")
    transform = read_georeference(out / "label_images/map.tif").transform
    assert transform.tolist() == [[2, 0, 100], [0, -2, 500]]
    with tifffile.TiffFile(out / "label_images/plain.tif") as tiff:
        assert tiff.pages[0].resolution == (20000, 20000)
    feature = load(out / "geojson/plain.geojson")["features"][1]
    assert feature["properties"]["classification"] == {"name": NAMES[1]}
    assert feature["geometry"]["coordinates"][0][0][0] == [2, 30]


def test_an_image_without_objects_gets_every_file(trained, tmp_path, monkeypatch):
    find_colours(monkeypatch)
    photos(tmp_path, "a.png")
    formats = ["coco", "csv", "coco_polygons", "yolo", "labelme", "label_images", "geojson"]
    out = tmp_path / "out"
    assert predict(trained.best_checkpoint, tmp_path / "a.png", out, predict__formats=formats) == 0
    assert (
        load(out / "geojson/a.geojson")["features"] == load(out / "labelme/a.json")["shapes"] == []
    )
    assert (out / "yolo/labels/train/a.txt").read_text() == ""
    assert not tifffile.imread(out / "label_images/a.tif").any()
