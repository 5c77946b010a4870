"""Results files as other frameworks write them."""

import json

import numpy as np
import pytest

from detkit.data.formats.coco_results import read_results
from detkit.errors import InputError
from tests.coco_files import annotation, content, read

SIZE = [80, 60] * 2
STEMS = ["4", "1", "5", "2", "6", "3"]  # of the images with the ids 1 to 6


def labels(stems=STEMS):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(15, [60, 40], (24, 2)), rng.uniform(6, 14, (24, 2))]).tolist()
    entries = [annotation(n + 1, 1 + n // 4, 1 + n % 2, box) for n, box in enumerate(boxes)]
    data = content(entries, images=6)
    for entry, stem in zip(data["images"], stems, strict=True):
        entry["file_name"] = f"{stem}.png"
    return data


def perfect(data):
    keys = ("image_id", "category_id", "bbox")
    return [{key: entry[key] for key in keys} | {"score": 0.9} for entry in data["annotations"]]


def read_back(tmp_path, data, results):
    (tmp_path / "found.json").write_text(json.dumps(results))
    return read_results(tmp_path / "found.json", read(tmp_path, data)[0])


def assert_same(found, expected):
    assert found == [entry | {"bbox": pytest.approx(entry["bbox"])} for entry in expected]


FORMATS = {
    "": lambda x, y, w, h: [x, y, w, h],
    "as x1, y1, x2, y2": lambda x, y, w, h: [x, y, x + w, y + h],
    "as centre, width": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "as y1, x1, y2, x2": lambda x, y, w, h: [y, x, y + h, x + w],
}


@pytest.mark.parametrize("by_stem", [False, True])
@pytest.mark.parametrize("as_fractions", [False, True])
@pytest.mark.parametrize("box_format", FORMATS)
def test_habits_are_recognised_together(tmp_path, box_format, as_fractions, by_stem, messages):
    results = perfect(data := labels())
    for entry in results:
        box = np.divide(entry["bbox"], SIZE if as_fractions else 1)
        entry["bbox"] = FORMATS[box_format](*box.tolist())
        entry["image_id"] = int(STEMS[entry["image_id"] - 1]) if by_stem else entry["image_id"]
    assert_same(read_back(tmp_path, data, results), perfect(data))
    assert box_format in messages() and ("24 boxes are fractions" in messages()) == as_fractions
    assert ("image_id is the file's name" in messages()) == by_stem
    assert bool(messages()) == bool(box_format or as_fractions or by_stem)


@pytest.mark.parametrize("habit", ["corners", "fractions"])
def test_one_plain_box_is_read_as_written_and_reported(tmp_path, habit, messages):
    results = perfect(data := labels())
    for entry in results[1:]:
        corners = FORMATS["as x1, y1, x2, y2"](*entry["bbox"])
        entry["bbox"] = corners if habit == "corners" else np.divide(entry["bbox"], SIZE).tolist()
    assert_same(read_back(tmp_path, data, results), perfect(data))
    assert "1 entries differ from the file's usual format; read as written (result 0)" in messages()


@pytest.mark.parametrize("with_names", [False, True])
@pytest.mark.parametrize("stems", [STEMS, [f"yard_{n}" for n in range(6)]])
def test_stems_as_ids_and_one_unknown_image(tmp_path, stems, with_names, messages):
    results = perfect(data := labels(stems))
    for entry in results:
        entry["image_id"] = stems[entry["image_id"] - 1]
    results.append(results[0] | {"image_id": "other"})
    for entry in results[1:] if with_names else ():
        entry["file_name"] = f"{entry['image_id']}.png"
    assert_same(read_back(tmp_path, data, results), perfect(data))
    assert "1 results are of images or classes without labels" in messages()


@pytest.mark.parametrize("written", [[0, 1], ["cat", "Dog"]])
def test_classes_as_positions_or_names(tmp_path, written):
    results = [e | {"category_id": written[e["category_id"] - 1]} for e in perfect(labels())]
    assert_same(read_back(tmp_path, labels(), results), perfect(labels()))


def test_valid_class_ids_are_never_reinterpreted(tmp_path, messages):
    results = [e | {"category_id": 1} for e in perfect(labels()) if e["category_id"] == 2]
    assert_same(read_back(tmp_path, labels(), results), results)
    assert "fit better if category_id is a position" in messages()


@pytest.mark.parametrize("seed", range(10))
def test_a_poor_models_results_are_never_converted(tmp_path, seed):
    rng, results = np.random.default_rng(seed), perfect(labels())
    for entry in results:
        entry["bbox"] = np.abs(entry["bbox"] + rng.normal(0, seed, 4)).tolist()
    assert_same(read_back(tmp_path, labels(), results), results)


def test_boxes_of_a_resized_image_get_a_warning(tmp_path, messages):
    read_back(
        tmp_path, labels(), [e | {"bbox": [8 * v for v in e["bbox"]]} for e in perfect(labels())]
    )
    assert "pixels of the original image" in messages()


def test_results_under_each_id_of_one_file_count_once(tmp_path, messages):
    data, expected = labels(), perfect(labels())
    data["images"].append(data["images"][0] | {"id": 7})
    again = [entry | {"image_id": 7} for entry in expected[:4]]
    assert_same(read_back(tmp_path, data, expected[:2] + again + expected[4:]), expected)
    assert "2 objects repeat one under another id" in messages()


def test_one_repeated_base_name_does_not_stop_matching_the_others(tmp_path):
    data = labels(["a/0", "b/0", "a/2", "a/3", "a/4", "a/5"])
    found = labels(["x/a/0", "x/b/0", "2", "3", "4", "5"]) | {"annotations": perfect(data)}
    assert_same(read_back(tmp_path, data, found), perfect(data))


def test_frames_of_two_videos_are_told_apart_by_id_only(tmp_path):
    data = labels(["0"] * 6)
    data["images"] = [entry | {"video_id": entry["id"]} for entry in data["images"]]
    results = [entry | {"file_name": "0.png"} for entry in perfect(data)]
    assert_same(read_back(tmp_path, data, results), perfect(data))
    with pytest.raises(InputError, match="cannot be told apart"):
        read_back(tmp_path, data, data | {"annotations": results})


def test_masks_and_points_that_are_not_scored_are_counted(tmp_path, messages):
    results = perfect(labels())[:3]
    results[0] |= {"segmentation": annotation()["segmentation"], "keypoints": [1, 2, 2]}
    results[1] |= {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}
    read_back(tmp_path, labels(), results)
    for text in ("1 masks are damaged", "2 results have no mask", "1 results hold keypoints"):
        assert text in messages()
