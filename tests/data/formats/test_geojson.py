import json
import math
import sys

import numpy as np
import pytest

from detkit.config.schema import DataSettings, SplitSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from detkit.errors import InputError
from detkit.images import georeference
from tests.coco_files import check
from tests.noise import noise
from tests.raster_files import (
    EAST,
    NORTH,
    boxes_of,
    building,
    feature,
    geojson,
    geotiff,
    masks_of,
    metres,
    ring,
    save,
)

BOX = [10, 20, 40, 50]
RADIUS = 6_378_137  # of Web Mercator's sphere


def read(root, features, class_attribute="", **options):
    geotiff(root / "scene.tif")
    geojson(root / "labels.geojson", features, **options)
    return check(root, class_attribute=class_attribute)


def degrees(x, y):
    """The default raster's pixel coordinates as longitude and latitude, if it is in EPSG:3857."""
    east, north = metres(x, y)
    return [math.degrees(east / RADIUS), math.degrees(math.atan(math.sinh(north / RADIUS)))]


def test_polygons_keep_their_holes_and_parts(tmp_path):
    outline, holes = ring(10, 10, 90, 70, metres), [(20, 20, 30, 40), (50, 33, 80, 61)]
    parts = [
        [ring(100, 5, 120, 25, metres), ring(105, 10, 110, 15, metres)],
        [ring(150, 60, 170, 90, metres)],
    ]
    with_height = [[*point, 7.5] for point in ring(1, 80, 9, 90, metres)]
    collection = feature(kind="GeometryCollection")
    collection["geometry"]["geometries"] = [feature(with_height)["geometry"]]
    features = [feature(outline, *(ring(*hole, metres) for hole in holes))]
    split, found = read(tmp_path, [*features, feature(*parts, kind="MultiPolygon"), collection])
    expected = np.zeros((3, 100, 200), bool)
    expected[0, 10:70, 10:90] = expected[1, 5:25, 100:120] = expected[1, 60:90, 150:170] = True
    expected[0, 20:40, 20:30] = expected[0, 33:61, 50:80] = expected[1, 10:15, 105:110] = False
    expected[2, 80:90, 1:9] = True
    assert (masks_of(split) == expected).all()
    assert (split.format, found) == ("geojson", {})


@pytest.mark.parametrize("crs", [None, "urn:ogc:def:crs:OGC:1.3:CRS84", "EPSG:4326"])
def test_degrees_are_reprojected(tmp_path, crs):
    geotiff(tmp_path / "scene.tif", epsg=3857)
    geojson(tmp_path / "labels.geojson", [feature(ring(*BOX, degrees))], crs)
    split, found = check(tmp_path, class_attribute="")
    assert (boxes_of(split), found) == ({"scene.tif": [BOX]}, {"features_reprojected": 1})


def test_only_reprojection_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyproj", None)
    georeference._transformer.cache_clear()
    assert len(read(tmp_path, [building(*BOX)])[0].objects) == 1
    with pytest.raises(InputError, match="`geo` extra"):
        read(tmp_path, [feature(ring(*BOX, degrees))], crs=None)


@pytest.mark.parametrize("move", [metres, lambda x, y: [x + 0.0, y], lambda x, y: [x, -y]])
def test_a_system_that_is_not_named_is_assumed_aloud(tmp_path, move):
    split, found = read(tmp_path, [feature(ring(*BOX, move))], crs=None)
    assert (boxes_of(split), found) == ({"scene.tif": [BOX]}, {"features_assumed": 1})


def test_what_is_no_object_is_counted_and_edges_are_clipped(tmp_path):
    hook = [(-30, 5), (20, 5), (20, 15), (-20, 15), (-20, 90), (-30, 90)]
    features = [
        building(*BOX),
        feature([metres(*point) for point in hook]),
        building(300, 0, 320, 20),
        feature(*metres(5, 5), kind="Point"),
        feature(*ring(*BOX, metres), kind="LineString"),
        {"type": "Feature", "geometry": None, "properties": None},
        feature([["a", 1], [2, 3], [4, 5]]),
        feature([[1], [2], [3]]),
        feature(metres(1, 1)),
    ]
    split, found = read(tmp_path, features)
    assert boxes_of(split) == {"scene.tif": [[0, 5, 20, 15], BOX]}
    assert masks_of(split)[1].sum() == 200
    assert found == {
        "feature_clipped": 1,
        "feature_outside": 1,
        "feature_unread": 3,
        "feature_damaged": 3,
    }


def test_a_miss_gives_both_extents(tmp_path):
    with pytest.raises(
        InputError, match=r"lies on no raster.*x 500500 to 500510.*500000 to 500100"
    ):
        read(tmp_path, [building(1000, 0, 1020, 20)])
    with pytest.raises(InputError, match="EPSG:999999"):
        read(tmp_path, [building(*BOX)], crs="EPSG:999999")
    found = read(tmp_path, [feature(*metres(5, 5), kind="Point")])[1]
    assert found == {"feature_unread": 1, "no_objects": 1}
    save(tmp_path / "scene.tif", noise(0, (100, 200)))
    geojson(tmp_path / "labels.geojson", [feature(ring(*BOX, degrees))], None)
    with pytest.raises(InputError, match=r"scene\.tif has no georeference"):
        check(tmp_path)


def class_names(split):
    return [split.classes[label].name for label in split.objects["label"]]


def test_classes_are_never_guessed_in_silence(tmp_path):
    uses = ["shed", "house", "house", "shed"]
    features = [building(10 * n, 0, 10 * n + 8, 9, use=use, id=n) for n, use in enumerate(uses)]
    split, found = read(tmp_path, features, None)
    assert (class_names(split), found) == (["object"] * 4, {"class_not_named": 4})
    read_splits(DataSettings(root=str(tmp_path)), "headers", problems := Problems())
    assert [problem.examples for problem in problems] == [["candidates: use"]]
    split, found = read(tmp_path, features, "USE")
    assert (class_names(split), found) == (uses, {})
    with pytest.raises(InputError, match="Did you mean 'use'"):
        read(tmp_path, features, "uses")
    for own, value in zip(features, [2.0, "2", 0, None], strict=True):
        own["properties"]["Class"] = value
    split, found = read(tmp_path, features, None)
    assert class_names(split) == ["2", "2", "0", "unclassified"]
    assert found == {"class_from_property": 3, "class_absent": 1}


def test_a_file_for_each_class(tmp_path):
    geotiff(tmp_path / "ortho.tif")
    geojson(tmp_path / "houses.geojson", [building(*BOX)])
    geojson(tmp_path / "trees.json", [building(60, 5, 70, 15), building(80, 5, 90, 15)])
    split, found = check(tmp_path, class_attribute="file_name")
    assert (sorted(class_names(split)), found) == (["houses", "trees", "trees"], {})


def test_one_file_labels_many_rasters(tmp_path):
    for number in (0, 1, 2, 3, 9):
        geotiff(tmp_path / f"tiles/{number}.tif", corner=metres(200 * number, 0))
    geotiff(tmp_path / "tiles/0_mask.tif")
    features = [building(190, 10, 230, 30), building(200, 50, 220, 60), building(610, 5, 620, 9)]
    geojson(tmp_path / "0.geojson", features)
    split, found = check(tmp_path, class_attribute="")
    assert boxes_of(split) == {
        "tiles/0.tif": [[190, 10, 200, 30]],
        "tiles/1.tif": [[0, 10, 30, 30], [0, 50, 20, 60]],
        "tiles/2.tif": [],
        "tiles/3.tif": [[10, 5, 20, 9]],
    }
    assert found == {"feature_clipped": 1, "image_unpaired": 1}
    geotiff(tmp_path / "tiles/later.tif", corner=metres(600, 0))
    assert check(tmp_path)[1]["feature_in_several"] == 1


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("{}.tif", "{}.geojson"),
        ("PS/RGB-PanSharpen_AOI_2_img{}.tif", "json/houses_AOI_2_img{}.geojson"),
    ],
)
def test_rasters_of_one_place_keep_the_file_of_their_name(tmp_path, image, labels):
    boxes = {1: [BOX], 2: [[60, 5, 70, 15]], 3: []}
    for number, own in boxes.items():
        geotiff(tmp_path / image.format(number))
        geojson(tmp_path / labels.format(number), [building(*box) for box in own])
    split, found = check(tmp_path, class_attribute="")
    assert (boxes_of(split), found) == ({image.format(n): own for n, own in boxes.items()}, {})


def test_splits_and_named_files(tmp_path):
    for role, box in {"train": BOX, "val": [60, 5, 70, 15]}.items():
        geotiff(tmp_path / role / "scene.tif")
        geojson(tmp_path / role / "labels.geojson", [building(*box, category_id=1)])
    train, val = read_splits(DataSettings(root=str(tmp_path)), "headers", Problems())
    assert boxes_of(train) == {"train/scene.tif": [BOX]}
    assert boxes_of(val) == {"val/scene.tif": [[60, 5, 70, 15]]}
    labels, image = (str(tmp_path / "train" / name) for name in ("labels.geojson", "scene.tif"))
    for settings in (
        DataSettings(root=labels),
        DataSettings(train=SplitSettings(annotations=labels, images=image)),
    ):
        assert boxes_of(read_splits(settings, "headers", Problems())[0]) == {"scene.tif": [BOX]}


def test_a_raster_that_is_labelled_in_one_corner_is_reported(tmp_path):
    found = read(tmp_path, [building(2 * n, 0, 2 * n + 2, 9) for n in range(20)])[1]
    assert found == {"raster_partly_labelled": 1}


@pytest.mark.parametrize("image", ["slide.ome.tif", "slide.jpg"])
def test_qupath(tmp_path, image):
    save(tmp_path / image, noise(0, (100, 200)))
    features = [
        feature(ring(0, 0, 200, 100), objectType="annotation"),
        feature(
            ring(*BOX), objectType="cell", classification={"name": "Tumor", "color": [1, 2, 3]}
        ),
        feature(ring(60, 5, 70, 15), objectType="cell", classification={"names": ["CD3", "CD8"]}),
        feature(ring(80, 5, 90, 15), objectType="cell"),
    ]
    features[-1]["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    (tmp_path / "slide.geojson").write_text(json.dumps(features))
    split, found = check(tmp_path)
    assert boxes_of(split) == {image: [BOX, [60, 5, 70, 15]]}
    assert class_names(split) == ["Tumor", "CD3: CD8"]
    assert found == {"feature_region": 1, "feature_off_plane": 1, "class_from_property": 2}


def test_a_world_file(tmp_path):
    save(tmp_path / "scene.png", noise(0, (100, 200)))
    (tmp_path / "scene.pgw").write_text(
        f"0.5\r\n0\r\n0\r\n-0.5\r\n{EAST + 0.25}\r\n{NORTH - 0.25}\r\n"
    )
    geojson(tmp_path / "labels.geojson", [building(*BOX)])
    assert boxes_of(check(tmp_path)[0]) == {"scene.png": [BOX]}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.upper().encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, change):
    read(tmp_path, [building(*BOX)])
    text = json.dumps(json.loads((file := tmp_path / "labels.geojson").read_text()), indent=1)
    file.unlink()
    (tmp_path / "Labels.GeoJSON").write_bytes(change(text))
    assert boxes_of(check(tmp_path)[0]) == {"scene.tif": [BOX]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "FeatureCollection",\n"features": [', "line 2"),
        ("{}", "not GeoJSON"),
        ("7", "not"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, cause):
    geotiff(tmp_path / "scene.tif")
    (tmp_path / "labels.geojson").write_text(text)
    with pytest.raises(InputError, match=rf"labels\.geojson.*{cause}"):
        check(tmp_path)


def test_spacenets_sample(real_data):
    split, found = check(real_data / "data/formats/geojson")
    assert (len(split), len(split.objects), found) == (1, 43, {"class_not_named": 43})
