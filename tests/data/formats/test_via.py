"""The VGG Image Annotator's exports and projects."""

import csv
import io
import json
import math

import pytest

from detkit.errors import InputError
from tests.coco_files import write_image
from tests.tool_files import read, write_file

RECT = {"name": "rect", "x": 10, "y": 20, "width": 30, "height": 5}


def region(shape=RECT, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


def outline(name, xs, ys):
    return region({"name": name, "all_points_x": xs, "all_points_y": ys})


def export(regions, name="a.png"):
    return {f"{name}99": {"filename": name, "size": 99, "regions": regions, "file_attributes": {}}}


def write(folder, *regions):
    write_image(folder / "a.png")
    return write_file(folder / "via_region_data.json", export(list(regions)))


def as_csv(regions):
    text = io.StringIO()
    header = ["#filename", "file_size", "region_id", "region_shape_attributes", "region_attributes"]
    rows = [["a.png", 99, at, *map(json.dumps, own.values())] for at, own in enumerate(regions)]
    csv.writer(text).writerows([header, *rows])
    return text.getvalue()


FORMS = {
    "one.json": lambda regions: export(dict(enumerate(regions))),
    "two.json": export,
    "list.json": lambda regions: list(export(regions).values()),
    "project.json": lambda regions: {"_via_settings": {}, "_via_img_metadata": export(regions)},
    "export.csv": as_csv,
}


@pytest.mark.parametrize("names", [*([name] for name in FORMS), list(FORMS)])
def test_every_form_and_all_together_give_the_same(tmp_path, names):
    write_image(tmp_path / "images/a.png")
    for name in names:
        write_file(tmp_path / name, FORMS[name]([region(animal="cat, big")]))
    found = read(tmp_path)
    assert found.train.format == "via" and found.objects == [("cat, big", 10, 20, 40, 25)]
    assert found.problems["class_from_attribute"].examples == ["animal=cat, big"]
    assert found.counts.get("labels_repeated", 0) == len(names) - 1


def test_files_that_disagree_are_an_error(tmp_path):
    write(tmp_path, region(name="cat"))
    write_file(tmp_path / "old.json", export([region(name="dog")]))
    with pytest.raises(InputError, match=r"old\.json and .*label a\.png differently"):
        read(tmp_path)


def test_every_shape(tmp_path):
    write(
        tmp_path,
        region({"name": "circle", "cx": 20, "cy": 20, "r": 5}),
        outline("polygon", [1, 9, 9], [2, 2, 8]),
        outline("polyline", [50, 70, 70, 50], [5, 5, 25, 6]),
        region({"name": "ellipse", "cx": 40, "cy": 30, "rx": 20, "ry": 4, "theta": 0.785}),
        outline("polyline", [1, 9, 9, 1], [2, 2, 8, 8]),
        region({"name": "point", "cx": 75, "cy": 55}),
        outline("polygon", [1, 9, 9], [2, 2]),
    )
    found = read(tmp_path)
    boxes = [(15, 15, 25, 25), (1, 2, 9, 8), (50, 5, 70, 25)]
    assert found.objects[:3] == [("object", *box) for box in boxes]
    assert found.mask(3)[40, 50] and not found.mask(3)[20, 50]
    assert found.mask(3).sum() == pytest.approx(80 * math.pi, rel=0.03)
    expected = {"shape_unread": 2, "shape_damaged": 1, "polyline_closed": 1, "category_unnamed": 1}
    assert found.counts == expected


@pytest.mark.parametrize(
    ("attributes", "label", "others"),
    [
        ({"name": "Tom", "Class": "cat"}, "cat", {"name": ["Tom"]}),
        ({"type": "cat", "quality": {"blur": True}}, "cat", {"quality.blur": ["true"]}),
        ({"name": "", "damage": {"rust": True, "dent": True, "hole": False}}, "dent+rust", {}),
        ({"kind": 3}, "3", {}),
    ],
)
def test_the_class_comes_from_an_attribute(tmp_path, attributes, label, others):
    write(tmp_path, region(**attributes))
    found = read(tmp_path)
    assert found.objects[0][0] == label and found.attributes == others


def test_an_unclear_class_is_asked_for(tmp_path):
    write(tmp_path, region(part="door", damage="dent"))
    with pytest.raises(InputError, match=r"part \(door\), damage \(dent\).*data\.class_attribute"):
        read(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'damage'"):
        read(tmp_path, class_attribute="damag")
    assert read(tmp_path, class_attribute="Damage").objects[0][0] == "dent"


def test_each_split_keeps_to_its_own_images(tmp_path):
    write(tmp_path / "train", region())
    write(tmp_path / "val", region())
    assert read(tmp_path).val.paths.tolist() == [str(tmp_path / "val/a.png")]
    (tmp_path / "val/a.png").unlink()
    assert "image_unusable" in read(tmp_path).counts
    write_file(tmp_path / "val/via_region_data.json", "")
    with pytest.raises(InputError, match=r"val.via_region_data\.json is not valid JSON"):
        read(tmp_path)


def test_a_damaged_row_is_named_with_its_line(tmp_path):
    write_file(tmp_path / "a.csv", as_csv([region(), region()])[:-20])
    with pytest.raises(InputError, match=r"a\.csv, line 3"):
        read(tmp_path)
