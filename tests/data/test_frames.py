"""Labels land on their objects, whichever frame of a rotated photo they were drawn in."""

import numpy as np
import pytest
from PIL import Image

from detkit.data.pipeline.dataset import load_example
from tests.coco_files import annotation, check, content, orientation, write, write_image

TOP, BOTTOM, RIGHT = (10, 20, 30, 20), (10, 55, 30, 20), (50, 20, 25, 20)
TURNS = {3: 2, 6: 1, 8: -1}  # by EXIF orientation: quarter turns from upright to stored


def export(root, boxes, tool="", exif=6, upright=True, polygons=None):
    """Photos stored as 80 x 60, each with a white box, and a file that lists the stored size."""
    data = content([], images=len(boxes), names=["cat"])
    for number, (x, y, width, height) in enumerate(boxes, 1):
        pixels = np.zeros((80, 60) if upright and exif != 3 else (60, 80), np.uint8)
        pixels[y : y + height, x : x + width] = 255
        pixels[0, 0] = number
        stored = Image.fromarray(np.rot90(pixels, TURNS[exif] * upright))
        stored.save(root / f"{number}.png", exif=orientation(exif))
        scale = [80 / 60, 60 / 80] * 2 if polygons == "stretched" else 1
        box = np.multiply((x, y, width, height), scale).tolist()
        changes = {} if polygons else {"segmentation": []}
        data["annotations"].append(annotation(number, number, box=box, **changes))
    write(root / "result.json", data | {"info": {"contributor": tool}})


def assert_labels_hit(split):
    for image in range(len(split)):
        example = load_example(split, image, None, False)
        rows, columns = np.nonzero(np.asarray(example.image)[..., 0] == 255)
        white = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert example.boxes[0] == pytest.approx(white, abs=0.01)
        if split.has_masks:
            assert split.shapes.extents()[image] == pytest.approx(white, abs=0.01)


@pytest.mark.parametrize("exif", [6, 8])
@pytest.mark.parametrize(
    ("boxes", "polygons"),
    [([TOP], None), ([TOP, BOTTOM], None), ([TOP, BOTTOM], "stretched"), ([TOP, BOTTOM], "plain")],
)
def test_label_studio_shows_photos_upright(tmp_path, exif, boxes, polygons):
    export(tmp_path, boxes, "Label Studio", exif, polygons=polygons)
    split, problems = check(tmp_path)
    assert_labels_hit(split)
    stretched = {"polygons_stretched": 2} if polygons == "stretched" else {}
    assert problems == {"exif_applied": len(boxes)} | stretched


@pytest.mark.parametrize("tool", ["", "Label Studio"])
@pytest.mark.parametrize("upright", [True, False])
def test_the_photos_that_show_the_frame_decide_for_the_others(tmp_path, tool, upright):
    export(tmp_path, [TOP] * 9 + [BOTTOM if upright else RIGHT] * 2, tool, upright=upright)
    assert_labels_hit(check(tmp_path)[0])


@pytest.mark.parametrize("telling", [0, 4])
def test_one_stray_label_turns_no_other_photo(tmp_path, telling):
    export(tmp_path, [TOP] * 8 + [RIGHT] * telling + [BOTTOM], upright=False)
    turned = check(tmp_path)[0].sizes[:, 0] == 80
    assert turned.tolist() == [False] * (8 + telling) + [not telling]


@pytest.mark.parametrize("exif", [3, 6])
@pytest.mark.parametrize("upright", [True, False])
def test_what_cannot_be_known_is_a_warning_that_a_key_settles(tmp_path, exif, upright, messages):
    export(tmp_path, [TOP], exif=exif, upright=upright)
    check(tmp_path, announce=True)
    assert "data.exif_rotation=apply" in messages()
    split, problems = check(tmp_path, exif_rotation="apply" if upright else "ignore")
    assert_labels_hit(split)
    assert problems == {}


def test_labels_at_the_top_left_follow_the_others_when_the_listed_size_is_wrong(tmp_path):
    boxes = [(50, 35, 20, 20), (55, 30, 20, 20), (5, 5, 10, 10)]
    entries = [annotation(n, n, box=box) for n, box in enumerate(boxes, 1)]
    entries.append(annotation(4, 1, box=(70, 5, 30, 20)))  # fits neither size
    write(tmp_path / "labels.json", content(entries, images=3, names=["cat"], size=(30, 40)))
    for number in (1, 2, 3):
        write_image(tmp_path / f"{number}.png")
    split, problems = check(tmp_path)
    assert (split.sizes == (60, 80)).all() and problems == {"size_wrong": 3, "box_past_edge": 1}
