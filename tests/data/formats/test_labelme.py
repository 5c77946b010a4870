"""LabelMe's files, and what all tools' shapes and images have in common."""

import math

import numpy as np
import pytest
from PIL import Image

from detkit.config.schema import SplitSettings
from detkit.errors import InputError
from tests.coco_files import write_image
from tests.tool_files import SIZE, as_base64, objects_of, read, ring_mask, write_file


def shape(kind="rectangle", points=((10, 10), (30, 20)), label="cat", **fields):
    return {"label": label, "points": points, "shape_type": kind, "group_id": None, **fields}


def square(x, y, side=10, **fields):
    return shape("polygon", [[x, y], [x + side, y], [x + side, y + side], [x, y + side]], **fields)


def write(path, *shapes, has_image=True, **fields):
    if has_image:
        write_image(path.with_suffix(".png"))
    content = {"version": "5.7.0", "shapes": shapes, "imagePath": f"{path.stem}.png"}
    return write_file(path, content | {"imageHeight": SIZE[0], "imageWidth": SIZE[1]} | fields)


def test_areas_become_objects_and_the_rest_are_counted(tmp_path):
    diamond = [[20, 30], [30, 40], [20, 50], [10, 40]]
    write(
        tmp_path / "a.json",
        shape(points=[[30, 20], [10, 10]]),
        shape(points=[[1, 2], [5, 2], [5, 6], [1, 6]]),
        shape("circle", [[50, 30], [56, 38]]),
        shape("rotation", diamond, "dog"),
        {"label": "dog", "points": [[1, 1], [9, 1], [9, 9]]},
        shape("line"),
        shape("linestrip", diamond),
        shape("point", [[70, 55]]),
        shape("cuboid", diamond * 2),
        square(0, 0, label="__ignore__"),
    )
    found = read(tmp_path)
    assert found.train.format == "labelme"
    assert found.objects == [
        ("cat", 10, 10, 30, 20),
        ("cat", 1, 2, 5, 6),
        ("cat", 40, 20, 60, 40),
        ("dog", 10, 30, 30, 50),
        ("dog", 1, 1, 9, 9),
    ]
    assert found.counts == {"shape_unread": 5, "mask_missing": 2}
    assert found.mask(2).sum() == pytest.approx(100 * math.pi, rel=0.02)
    assert "a.json, shape 6: line" in found.problems["shape_unread"].examples


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_a_mask_keeps_its_pixels(tmp_path, dtype):
    patch = as_base64(ring_mask()[10:30, 20:50].astype(dtype))
    write(tmp_path / "a.json", shape("mask", [[20.4, 10], [49.4, 29]], mask=patch), imageWidth=None)
    found = read(tmp_path)
    assert (found.mask() == ring_mask()).all() and found.objects == [("cat", 20, 10, 50, 30)]


def test_a_mask_past_the_edge_is_cut(tmp_path):
    patch = as_base64(np.ones((10, 10), bool))
    write(tmp_path / "a.json", shape("mask", [[-4, 55], [5, 64]], mask=patch))
    assert read(tmp_path).mask().sum() == 6 * 5


def test_a_group_joins_the_shapes_of_one_class(tmp_path):
    write(
        tmp_path / "a.json",
        square(0, 0, group_id=0),
        shape("mask", [[20, 0], [24, 4]], mask=as_base64(np.ones((5, 5), bool)), group_id=0),
        shape(points=[[40, 0], [42, 2]], group_id=0),
        square(0, 20, group_id=0, label="dog"),
        shape(points=[[0, 18], [12, 30]], group_id=0, label="dog"),
        square(0, 40),
        square(20, 40),
    )
    found = read(tmp_path)
    assert found.objects[:2] == [("cat", 0, 0, 42, 10), ("dog", 0, 18, 12, 30)]
    assert [found.mask(at).sum() for at in range(4)] == [100 + 25 + 4, 100, 100, 100]
    assert found.counts == {"shapes_joined": 3}


def test_points_go_to_their_group_or_the_box_around_them(tmp_path):
    write(
        tmp_path / "a.json",
        shape("point", [[12, 12]], "nose", group_id=1),
        shape(points=[[0, 0], [60, 50]], group_id=1),
        shape(),
        shape("point", [[15, 15]], "tail"),
    )
    found = read(tmp_path, keypoints=True)
    assert [found.keypoints(0), found.keypoints(1)] == [
        {"nose": [12, 12, 2]},
        {"tail": [15, 15, 2]},
    ]
    assert found.counts == {"points_placed": 1}


def test_flags_are_attributes_and_difficult_is_a_crowd(tmp_path):
    flagged = square(
        0, 0, flags={"Occluded": True}, attributes={"colour": "red"}, difficult="false"
    )
    write(tmp_path / "a.json", flagged, square(20, 0, difficult=True))
    found = read(tmp_path)
    assert found.attributes == {"Occluded": ["true"], "colour": ["red"]}
    assert found.train.objects["crowd"].tolist() == [False, True]


def test_shapes_without_a_class(tmp_path):
    write(tmp_path / "one/a.json", square(0, 0), square(20, 0, label=None))
    write(tmp_path / "two/a.json", square(0, 0), square(9, 9, label="Cat"), square(20, 0, label=""))
    one, two = read(tmp_path / "one"), read(tmp_path / "two")
    assert [own[0] for own in one.objects + two.objects] == ["cat", "cat", "cat", "Cat"]
    assert one.counts == {"shape_of_only_class": 1}
    assert two.counts == {"shape_classless": 1, "category_alike": 1}


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (shape(points=[[1, "x"], [2, 3]]), "'x', not a number"),
        (shape(points=[[1, 1e30], [2, 3]]), "not a number within"),
        (shape("polygon"), "it has 2 points, and needs 3"),
        (shape(points=None), "not pairs"),
        (shape("mask", mask="bm8="), "format is unknown"),
        (shape("mask", mask=None), "base64"),
        (7, "not pairs"),
    ],
)
def test_a_damaged_shape_is_dropped_by_name(tmp_path, damaged, cause):
    write(tmp_path / "a.json", shape(), damaged)
    found = read(tmp_path)
    (example,) = found.problems["shape_damaged"].examples
    assert len(found.objects) == 1 and example.startswith("a.json, shape 2: ") and cause in example


def test_every_damaged_file_is_named_with_its_line(tmp_path):
    write(tmp_path / "a.json", shape())
    write_file(tmp_path / "b.json", '{\n"shapes": [,]\n}')
    write_file(tmp_path / "c.json", "")
    with pytest.raises(InputError, match=r"b\.json .*line 2.*\n.*c\.json"):
        read(tmp_path)


def test_what_is_not_read_is_counted(tmp_path):
    write(tmp_path / "a.json", shape())
    write(tmp_path / "background.json")
    write_file(tmp_path / "notes.json", {"by": "me"})
    write_image(tmp_path / "later.png")
    found = read(tmp_path)
    assert found.train.names.tolist() == ["a.png", "background.png"]
    assert found.counts == {"file_foreign": 1, "image_unlabelled": 1}


def test_embedded_pixels_go_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    pixels = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    data = tmp_path / "data"
    write(data / "train/a.json", shape(), has_image=False, imageData=as_base64(pixels))
    write(data / "val/a.json", shape(), imageData=as_base64(pixels))
    found = read(data, depth="decode")
    assert found.train.names.tolist() == ["train/a.png"]
    assert found.train.paths[0].startswith(str(tmp_path / "cache"))
    assert (np.asarray(Image.open(found.train.paths[0])) == pixels).all()
    assert found.val.paths.tolist() == [str(data / "val/a.png")]
    assert [path.name for path in (data / "train").iterdir()] == ["a.json"]


def test_renamed_files_pair_by_their_own_names(tmp_path):
    write(tmp_path / "1.json", shape(label="one"), imagePath="2.png")
    write(tmp_path / "2.json", shape(label="two"), imagePath="C:\\photos\\IMG_7.JPG")
    write(tmp_path / "3.json", shape(label="x"), imagePath="sub\\kept.png", has_image=False)
    write_image(tmp_path / "sub/kept.png")
    found = read(tmp_path)
    assert found.train.names.tolist() == ["1.png", "2.png", "sub/kept.png"]
    assert found.counts == {"image_renamed": 2}


def test_a_missing_image_is_not_replaced_by_a_namesake_or_a_mask(tmp_path):
    for clip in "abcd":
        write(tmp_path / f"labels/{clip}/1.json", shape(), has_image=False, imagePath="1.jpg")
    for name in ("images/a/1.jpg", "images/b/1.JPG", "images/d/1.png", "labels/c/masks/1.png"):
        write_image(tmp_path / name)
    found = read(tmp_path)
    assert found.train.names.tolist() == ["images/a/1.jpg", "images/b/1.JPG", "images/d/1.png"]
    assert found.counts == {"image_skipped": 1}


def test_two_named_folders_pair_by_name(tmp_path):
    write(tmp_path / "json/a.json", shape())
    write_image(tmp_path / "elsewhere/a.png")
    train = SplitSettings(annotations=str(tmp_path / "json"), images=str(tmp_path / "elsewhere"))
    found = read(None, train=train)
    assert found.train.paths.tolist() == [str(tmp_path / "elsewhere/a.png")]
    assert objects_of(found.train) == [("cat", 10, 10, 30, 20)]
