"""A file's habits are recognised despite an outlier, and one outlier makes no habit."""

import numpy as np
import pytest

from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from tests.coco_files import annotation, content, counts, read, write
from tests.data.formats.test_coco import rle_of

SIZE = np.array([80, 60, 80, 60])
HABITS = {
    "corners": lambda box: [*box[:2], *(box[:2] + box[2:])],
    "fractions": lambda box: box / SIZE,
    "corners fractions": lambda box: [*box[:2], *(box[:2] + box[2:])] / SIZE,
}


def random_boxes(seed, count):
    rng = np.random.default_rng(seed)
    return np.hstack([rng.uniform([42, 32], [55, 40], (count, 2)), rng.uniform(8, 18, (count, 2))])


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("count", [5, 12, 200])
@pytest.mark.parametrize("habit", HABITS)
def test_one_plain_box_hides_no_habit_and_is_reported(tmp_path, habit, count, masked):
    boxes = random_boxes(count, count)
    entries = [annotation(n, box=box.tolist()) for n, box in enumerate(boxes, 1)]
    for entry, box in zip(entries[1:], boxes[1:], strict=True):
        entry["bbox"] = [float(value) for value in HABITS[habit](box)]
    for entry in [] if masked else entries:
        del entry["segmentation"]
    split, problems = read(tmp_path, content(entries))
    assert split.objects["bbox"] == pytest.approx(boxes)
    assert problems == {f"boxes_as_{word}": count - 1 for word in habit.split()} | {
        "format_outlier": 1
    }


@pytest.mark.parametrize("habit", HABITS)
def test_one_odd_box_makes_no_habit(tmp_path, habit):
    boxes = random_boxes(0, 10)
    entries = [annotation(n, box=box.tolist()) for n, box in enumerate(boxes, 1)]
    entries[0]["bbox"] = [float(value) for value in HABITS[habit](boxes[0])]
    split, problems = read(tmp_path, content(entries))
    assert split.objects["bbox"][1:] == pytest.approx(boxes[1:])
    assert problems["box_mask_mismatch"] == 1


def test_fractions_despite_a_box_past_the_edge_and_an_image_without_a_size(tmp_path):
    boxes = [(0.25, 0.5, 0.5, 0.25), (0, 0, 1.25, 0.5), (0.5, 0.5, 0.25, 0.25)]
    data = content([annotation(n, 1 + n // 3, box=box) for n, box in enumerate(boxes, 1)])
    del data["images"][1]["width"]
    split, problems = read(tmp_path, data)
    assert split.objects_of(0)["bbox"].tolist() == [[20, 30, 40, 15], [0, 0, 100, 30]]
    assert (problems["boxes_as_fractions"], problems["format_outlier"]) == (2, 1)


def test_polygons_in_fractions_without_boxes(tmp_path):
    split, problems = read(tmp_path, content([annotation(box=(0.25, 0.5, 0.5, 0.25), bbox=...)]))
    assert split.objects["bbox"].tolist() == [[20, 30, 40, 15]]
    assert problems["polygons_as_fractions"] == 1


def test_crowd_flags_on_all_but_one_object(tmp_path):
    entries = [annotation(n, box=(n, 5, 9, 9), iscrowd=int(n > 1)) for n in range(1, 9)]
    split, problems = read(tmp_path, content(entries))
    assert len(split.non_crowd) == 8 and problems == {"all_crowds": 7, "crowd_outlier": 1}


def test_crowd_flags_on_rle_masks_and_one_true_crowd(tmp_path):
    entries = [annotation(n, box=(n, 5, 9, 9), iscrowd=int(n > 9)) for n in range(1, 41)]
    for entry in entries[10:]:
        entry["segmentation"] = rle_of(entry["bbox"])
    split, problems = read(tmp_path, content(entries))
    assert np.flatnonzero(split.objects["crowd"]).tolist() == [9]
    assert problems == {"all_crowds": 30, "crowd_outlier": 1}


def read_points(tmp_path, rows, skeleton=()):
    entries = [annotation(n, box=(n, 0, 70, 60), keypoints=row) for n, row in enumerate(rows, 1)]
    data, problems = content(entries, names=["cat"]), Problems()
    data["categories"][0] |= {"keypoints": ["a", "b", "c"], "skeleton": skeleton}
    raw = read_annotations(write(tmp_path / "a.json", data), problems, with_keypoints=True)
    return raw.finish().keypoints, counts(problems)


def test_keypoints_as_fractions_and_one_object_in_pixels(tmp_path):
    keypoints, problems = read_points(tmp_path, [[0.5, 0.5, 2] * 3] * 4 + [[40, 30, 2] * 3])
    assert (keypoints.points == [40, 30, 2]).all()
    assert problems == {"keypoints_as_fractions": 4, "format_outlier": 1}


def test_one_zero_does_not_shift_a_skeleton_that_counts_from_one(tmp_path):
    keypoints, problems = read_points(tmp_path, [[40, 30, 2] * 3], [[1, 3], [2, 3], [0, 1]])
    assert keypoints.edges == [["a", "c"], ["b", "c"]] and problems == {"skeleton_invalid": 1}


def test_guesses_about_classes_and_flags_are_counted(tmp_path):
    data = content([annotation(category="c", ignore=1), annotation(2, 2, category_id=...)])
    data["categories"] = [{"id": "c", "name": "cat"}]
    expected = {"category_ids_replaced": 1, "category_missing": 1, "ignore_unread": 1}
    assert read(tmp_path, data)[1] == expected
    entries = [annotation(n, category=1 + (n > 1), box=(n, 5, 9, 9)) for n in range(1, 30)]
    assert read(tmp_path, content(entries, names=["background", "cat"]))[1] == {"category_stray": 1}
