"""Label Studio's JSON and JSON-MIN."""

import base64

import numpy as np
import pytest
from PIL import Image

from detkit.data.formats.label_studio_brush import decode_brush
from detkit.errors import InputError
from tests.coco_files import write_image
from tests.tool_files import as_base64, read, ring_mask, write_file

# What Label Studio's `mask2rle` makes of `painted()`, with a faint pixel at x=2, y=4.
BRUSH = list(bytes.fromhex("000000c0391bfe2700c27ff6c023ff8c02dffdb00c27ff6c02328c6600"))
BOX = {"x": 25, "y": 50, "width": 50, "height": 10, "rotation": 0}
CAT = ("cat", 20, 30, 60, 36)


def painted():
    mask = np.zeros((6, 8), bool)
    mask[1:4, 2:7], mask[2, 3] = True, False
    return mask


def result(kind="rectangle", value=BOX, label="cat", **fields):
    value = value | ({f"{kind}labels": [label]} if label else {})
    size = {"original_width": 80, "original_height": 60}
    return {"from_name": "label", "to_name": "image", "value": value} | size | fields


def task(*results, url="/data/upload/1/a.png", **fields):
    annotation = {"was_cancelled": False, "result": results}
    return {"id": 7, "data": {"image": url}, "annotations": [annotation]} | fields


def write(folder, *tasks, images=("a.png",)):
    for name in images:
        write_image(folder / name)
    return write_file(folder / "project-1-at-2025-01-01.json", tasks)


def test_every_shape(tmp_path):
    opaque = np.dstack([np.full((60, 80, 3), 9), ring_mask() * 255]).astype(np.uint8)
    results = [
        result(),
        result(value=BOX | {"y": 10, "rotation": 90}),
        result("polygon", {"points": [[10, 10], [50, 10], [50, 50]]}),
        result("ellipse", {"x": 50, "y": 50, "radiusX": 25, "radiusY": 10, "rotation": 90}),
        result("bitmask", {"imageDataURL": f"data:image/png;base64,{as_base64(opaque)}"}),
        result(value=BOX | {"y": 10, "rotation": 45}),
        result("vector", {"vertices": [{"x": 1, "y": 2}], "closed": False}),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    write(tmp_path, task(*results))
    found = read(tmp_path)
    boxes = [(14, 6, 20, 46), (8, 6, 40, 30), (34, 10, 46, 50)]
    assert found.objects[:4] == [CAT, *(("cat", *box) for box in boxes)]
    assert (found.mask(4) == ring_mask()).all()
    assert found.mask(5)[30, 40] and not found.mask(5)[10, 40]
    assert found.train.format == "label_studio" and found.counts["shape_unread"] == 2


def test_a_brush_keeps_its_pixels(tmp_path):
    size = {"original_width": 8, "original_height": 6}
    write(tmp_path, task(result("brush", {"format": "rle", "rle": BRUSH}, **size)), images=())
    write_image(tmp_path / "a.png", (6, 8))
    assert (read(tmp_path).mask() == painted()).all()


def test_a_brush_may_list_its_values_one_by_one():
    header = f"{8:032b}{7:05b}" + "0010" * 4
    bits = header + "000111" + "".join(f"{value:08b}" for value in (9, 9, 9, 0, 0, 0, 0, 255))
    data = int(bits.ljust(128, "0"), 2).to_bytes(16)
    assert decode_brush(list(data), (1, 2)).tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("rle", "size", "cause"),
    [(BRUSH[:-9], (6, 8), "cut short"), (BRUSH, (6, 9), "9 x 6"), (10**12, (6, 8), "not a list")],
)
def test_a_damaged_brush_is_refused(rle, size, cause):
    with pytest.raises(ValueError, match=cause):
        decode_brush(rle, size)


def test_the_results_of_one_id_are_one_region(tmp_path):
    results = [
        result(label=None, id="r"),
        result(value=BOX | {"labels": ["cat", "dog"]}, label=None, id="r"),
        result(value=BOX | {"choices": ["asleep"]}, label=None, id="r", from_name="state"),
        result("keypoint", {"x": 30, "y": 55, "width": 0.5}, "nose", id="p", parentID="r"),
        result("keypoint", {"x": 70, "y": 55, "width": 0.5}, "tail", id="q"),
    ]
    write(tmp_path, task(*results))
    found = read(tmp_path, keypoints=True)
    assert found.objects == [CAT] and found.attributes == {"state": ["asleep"]}
    assert found.keypoints() == {"nose": [24, 33, 2], "tail": [56, 33, 2]}
    assert found.counts == {"labels_several": 1, "points_placed": 1}
    assert read(tmp_path, class_attribute="state").objects[0][0] == "asleep"


def test_one_finished_annotation_of_each_task_is_read(tmp_path):
    def by(label, day, **fields):
        return {"result": [result(label=label)], "updated_at": f"2025-01-0{day}"} | fields

    annotations = {
        "a.png": [by("late", 2), by("early", 1), by("skipped", 3, was_cancelled=True)],
        "b.png": [by("truth", 1, ground_truth=True), by("late", 2)],
        "background.png": [{"result": []}],
        "c.png": [by("skipped", 1, was_cancelled=True)],
        "d.png": [],
    }
    guess = [by("guess", 1)]
    tasks = [task(url=url, annotations=own, predictions=guess) for url, own in annotations.items()]
    write(tmp_path, *tasks, images=annotations)
    found = read(tmp_path)
    assert [own[0] for own in found.objects] == ["late", "truth"] and len(found.train) == 3
    assert found.counts == {"annotations_several": 2, "task_cancelled": 1, "image_unlabelled": 1}


def test_json_min(tmp_path):
    size = {"original_width": 80, "original_height": 60}
    rows = [
        {"id": 1, "img": "a.png", "annotation_id": 1, "tag": [BOX | size | {"labels": ["old"]}]},
        {"id": 1, "img": "a.png", "box": [BOX | size], "tag": [BOX | size | {"labels": ["cat"]}]},
        {"id": 2, "img": "b.png", "annotation_id": 3},
        {"id": 3, "img": "c.png", "annotation_id": None},
    ]
    write(tmp_path, *rows, images=["a.png", "b.png"])
    found = read(tmp_path)
    assert found.objects == [CAT] and len(found.train) == 2
    assert found.counts == {"annotations_several": 1, "image_unlabelled": 1}


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/1a2b3c4d-my_cat.png",
        "/data/local-files/?d=Users%5Cme%5Cpets%5Cmy%20cat.png",
        "s3://bucket/pets/my cat.png",
        "https://bucket.example/pets/my%20cat.png?signature=a/b.c",
        "/tasks/7/resolve/?fileuri=" + base64.urlsafe_b64encode(b"gs://b/pets/my cat.png").decode(),
    ],
)
def test_the_image_is_found_by_its_url(tmp_path, url):
    write(tmp_path, task(result(original_width=None), url=url), images=["photos/pets/my cat.png"])
    found = read(tmp_path)
    assert found.train.paths.tolist() == [str(tmp_path / "photos/pets/my cat.png")]
    assert found.objects == [CAT]


def test_a_task_of_several_images(tmp_path):
    write(tmp_path, task(result(item_index=1), url=["a.png", "b.png"]), images=["a.png", "b.png"])
    train = read(tmp_path).train
    assert train.names.tolist() == ["a.png", "b.png"] and train.objects["image"].tolist() == [1]


def test_a_rotated_photo_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(tmp_path / "a.jpg", (80, 60), exif=exif)
    write(tmp_path, task(result(), url="a.jpg"), images=())
    found = read(tmp_path)
    assert found.objects == [CAT] and found.train.size_of(0) == (60, 80) and not found.counts


def test_what_cannot_be_read_names_its_task(tmp_path):
    write(tmp_path, task(result(original_width=None)), images=())
    with pytest.raises(InputError, match="task 7 has no original_width"):
        read(tmp_path)
    write(tmp_path, task(result(), data={"video": "a.mp4"}))
    with pytest.raises(InputError, match="task 7 names no image"):
        read(tmp_path)
