import copy
import json
import random

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.errors import InputError
from detkit.evaluation.metrics import find_tasks, score
from tests.coco_files import annotation, content, read, read_file, square, write


def rle_of(box, size=(60, 80), compressed=True):
    x, y, width, height = box
    pixels = np.zeros(size, np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    if compressed:
        return {"size": list(size), "counts": coco_mask.encode(pixels)["counts"].decode()}
    changes = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0))
    return {"size": list(size), "counts": np.diff(changes, prepend=0, append=pixels.size).tolist()}


def names(split):
    return [category.name for category in split.classes]


def test_a_clean_file_has_no_problems(tmp_path):
    split, problems = read(tmp_path, content())
    assert problems == {}
    assert split.corners(split.objects).tolist() == [[10, 10, 30, 30]] * 2
    assert names(split) == ["cat", "dog"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_encodings(tmp_path, encoding):
    path = tmp_path / "labels.json"
    path.write_bytes(json.dumps(content(names=["крот", "é"]), ensure_ascii=False).encode(encoding))
    assert names(read_file(path)[0]) == ["крот", "é"]


def test_a_legacy_code_page_is_refused_not_guessed(tmp_path):
    path = tmp_path / "labels.json"
    path.write_bytes(json.dumps(content(names=["é"]), ensure_ascii=False).encode("cp1252"))
    with pytest.raises(InputError, match=r"labels\.json.*UTF-8"):
        read_file(path)


def test_category_ids_from_zero_with_gaps_in_any_order(tmp_path):
    data = content([annotation(1, category=90), annotation(2, 2, category=0)])
    data["categories"] = [{"id": 90, "name": "last"}, {"id": 0, "name": "first"}]
    split, _ = read(tmp_path, data)
    assert split.classes == [(0, "first"), (90, "last")]
    assert split.objects["label"].tolist() == [1, 0]


def test_polygons_and_both_kinds_of_rle_give_one_mask(tmp_path):
    inner = (10, 10, 10, 20)
    masks = [annotation(box=inner)["segmentation"], rle_of(inner), rle_of(inner, compressed=False)]
    split, _ = read(
        tmp_path, content([annotation(n, segmentation=m) for n, m in enumerate(masks, 1)])
    )
    for row in range(3):
        covered = split.shapes.in_box(row, np.array([10.0, 10, 30, 30])) > 127
        assert covered[1:-1, 1:28].all() and not covered[:, 28:].any()


def test_holes_in_rle_stay_holes(tmp_path):
    pixels = np.zeros((60, 80), np.uint8, order="F")
    pixels[10:30, 10:30], pixels[15:25, 15:25] = 1, 0
    rle = {"size": [60, 80], "counts": coco_mask.encode(pixels)["counts"].decode()}
    split, _ = read(tmp_path, content([annotation(segmentation=rle)]))
    mask = split.shapes.in_box(0, np.array([10.0, 10, 30, 30]))
    assert (mask[28, 28], mask[5, 5]) == (0, 255)


@pytest.mark.parametrize(
    ("changes", "kind", "has_mask"),
    [
        ({"id": ...}, "ids_renumbered", True),
        ({"id": 0}, "ids_renumbered", True),
        ({"id": 7}, "ids_renumbered", True),
        ({"area": ...}, "area_missing", True),
        ({"iscrowd": ...}, "iscrowd_missing", True),
        ({"iscrowd": "false"}, "numbers_as_text", True),
        ({"bbox": ["10", "10.0", "20", "2e1"], "image_id": "1"}, "numbers_as_text", True),
        ({"segmentation": [[str(v) for v in square(10, 10, 20)]]}, "numbers_as_text", True),
        ({"segmentation": square(10, 10, 20)}, "polygon_layout", True),
        ({"segmentation": [[[10, 10], [30, 10], [30, 30], [10, 30]]]}, "polygon_layout", True),
        ({"segmentation": [[10, 10], [30, 10], [30, 30], [10, 30]]}, "polygon_layout", True),
        ({"segmentation": [[1, 2, 3, 4], square(10, 10, 20)]}, "ring_short", True),
        ({"segmentation": [[*square(10, 10, 20), 5]]}, "ring_odd", True),
        ({"segmentation": [[10, 10, 30, 30]]}, "ring_short", False),
        ({"segmentation": []}, "mask_missing", False),
        ({"segmentation": None}, "mask_missing", False),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "mask_invalid", False),
        ({"segmentation": [[0, 0, float("nan"), 0, 5, 5]]}, "mask_invalid", False),
        ({"segmentation": {"size": [60, 80], "counts": [10, 99999]}}, "mask_invalid", False),
        ({"segmentation": {"size": [60, 80], "counts": "oooooooooooooooo"}}, "mask_invalid", False),
        ({"segmentation": rle_of((1, 1, 5, 5), (30, 40))}, "mask_invalid", False),
        ({"bbox": ...}, "box_from_mask", True),
        ({"bbox": [0, 0, 0, 0]}, "box_from_mask", True),
        ({"bbox": [30, 30, -20, -20]}, "box_inverted", True),
    ],
)
def test_each_repair_is_counted_and_keeps_the_object(tmp_path, changes, kind, has_mask):
    split, problems = read(tmp_path, content([annotation(7, 2), annotation(**changes)]))
    assert problems[kind] == 1
    (found,) = split.objects_of(0)
    assert (found["bbox"].tolist(), found["has_mask"], found["crowd"]) == (
        [10, 10, 20, 20],
        has_mask,
        False,
    )
    assert split.to_coco()["annotations"][0]["area"] == 400


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"image_id": 99}, "image_unknown"),
        ({"category_id": 99}, "category_unknown"),
        ({"bbox": [5, 5, 0, 9], "segmentation": []}, "box_unusable"),
        ({"box": (200, 200, 9, 9)}, "box_outside"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, changes, kind):
    problems = Problems()
    path = write(tmp_path / "labels.json", content([annotation(1), annotation(41, **changes)]))
    assert len(read_annotations(path, problems).finish().objects) == 1
    (problem,) = problems
    assert problem.kind == kind
    assert "labels.json" in str(problem) and "annotation id 41" in str(problem)


def test_a_box_past_the_edge_is_clipped_for_training_but_scored_as_written(tmp_path):
    split, problems = read(tmp_path, content([annotation(box=(70, -5, 20, 20))]))
    assert problems == {"box_past_edge": 1}
    assert split.corners(split.objects).tolist() == [[70, 0, 80, 15]]
    assert split.to_coco()["annotations"][0]["bbox"] == [70, -5, 20, 20]


@pytest.mark.parametrize("masked", [True, False])
def test_xyxy_boxes_are_converted(tmp_path, masked):
    entries = [annotation(n, box=(45 + n, 30, 20, 20)) for n in range(1, 6)]
    for entry in entries:
        entry["bbox"][2:] = entry["bbox"][0] + 20, 50
        entry["segmentation"] = entry["segmentation"] if masked else []
    split, problems = read(tmp_path, content(entries))
    assert problems == {"boxes_as_corners": 5}
    assert (split.objects["bbox"][:, 2:] == 20).all()


def test_large_boxes_at_the_top_left_are_not_taken_for_corners(tmp_path):
    entries = [annotation(n, box=(n, n, 50, 40), segmentation=[]) for n in range(1, 9)]
    assert read(tmp_path, content(entries))[1] == {}


def test_normalised_boxes_are_scaled(tmp_path):
    split, problems = read(
        tmp_path, content([annotation(box=(0.25, 0.5, 0.5, 0.25), segmentation=[])])
    )
    assert "boxes_as_fractions" in problems
    assert split.objects["bbox"].tolist() == [[20, 30, 40, 15]]


def test_crowds_stay_crowds_unless_every_object_is_one(tmp_path):
    crowd = annotation(2, 2, iscrowd=1, segmentation=rle_of((10, 10, 20, 20)))
    assert read(tmp_path, content([annotation(), crowd]))[0].objects["crowd"].tolist() == [
        False,
        True,
    ]
    split, problems = read(tmp_path, content([crowd]))
    assert problems == {"all_crowds": 1} and len(split.non_crowd) == 1


@pytest.mark.parametrize("parent", ["animals", "cat"])
def test_an_unused_parent_category_is_left_out(tmp_path, parent):
    data = content()
    for category in data["categories"]:
        category["supercategory"] = parent
    data["categories"].insert(0, {"id": 0, "name": parent, "supercategory": "none"})
    split, problems = read(tmp_path, data)
    assert split.classes == [(1, "cat"), (2, "dog")]
    assert problems == {"category_placeholder": 1}


@pytest.mark.parametrize("entries", [[], [annotation(category=2)]], ids=["unlabelled", "no cats"])
def test_a_parent_and_a_class_of_the_same_name_differ_without_objects(tmp_path, entries):
    data = content(entries)
    data["categories"] = [{**category, "supercategory": "cat"} for category in data["categories"]]
    data["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"})
    assert read(tmp_path, data)[0].classes == [(1, "cat"), (2, "dog")]


def test_cvats_painted_masks_and_rotated_boxes(tmp_path):
    own = {"occluded": False, "rotation": 90}
    painted = annotation(3, 2, iscrowd=1, segmentation=rle_of((10, 10, 20, 20)), attributes=own)
    turned = annotation(2, box=(10, 20, 30, 10), segmentation=[], attributes=own)
    split, problems = read(tmp_path, content([annotation(), turned, painted]))
    assert len(split.non_crowd) == 3 and problems["all_crowds"] == problems["box_rotated"] == 1
    assert split.objects["bbox"][1] == pytest.approx([20, 10, 10, 30])


def test_polygons_in_fractions_are_scaled_with_their_boxes(tmp_path):
    split, _ = read(tmp_path, content([annotation(box=(0.25, 0.5, 0.5, 0.25))]))
    assert split.shapes.in_box(0, split.corners(split.objects)[0]).min() == 255


def test_a_class_that_is_its_own_parent_stays(tmp_path):
    data = content()
    data["categories"][1]["supercategory"] = "dog"
    assert names(read(tmp_path, data)[0]) == ["cat", "dog"]


def test_a_file_without_categories_has_one_class(tmp_path):
    split, problems = read(tmp_path, content([annotation(category_id=...)], names=[]))
    assert names(split) == ["object"] and "category_unnamed" in problems


def test_a_repeated_image_id_is_an_error(tmp_path):
    data = content()
    data["images"][1]["id"] = 1
    with pytest.raises(InputError, match=r"image id 1 is used for both 1\.png and 2\.png"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(content())[:200], "truncated"),
        ("", "truncated"),
        ("[1, 2]", "not a COCO data set"),
        ('{"images": 3}', "must be a list"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_files_are_named(tmp_path, text, cause):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(InputError, match=rf"labels\.json.*{cause}"):
        read_file(tmp_path / "labels.json")


JUNK = [None, True, "", "x", "7", "\ud800", -1, 0, 0.5, 1e300, 10**30, 10**400, float("nan")]
JUNK += [float("inf"), [], [[]], [None], [1, 2], [[1, [2]], 3], {}, {"counts": "é", "size": [1, 1]}]


def _json_positions(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _json_positions(node[key])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_damage_gives_a_result_or_an_input_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    masks = [rle_of((10, 10, 20, 20)), rle_of((10, 10, 20, 20), compressed=False)]
    clean = content(
        [annotation(), *(annotation(n, 2, 2, segmentation=m) for n, m in enumerate(masks, 2))]
    )
    for _ in range(700):
        data = copy.deepcopy(clean)
        for _ in range(rng.randint(1, 3)):
            node, key = rng.choice([p for p in _json_positions(data) if len(p[0]) < 12])
            if rng.random() < 0.2:
                del node[key]
            else:
                node[key] = copy.deepcopy(rng.choice(JUNK))
        text = json.dumps(data)
        if rng.random() < 0.1:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", "9", '"', "]"]) + text[at + rng.randint(1, 9) :]
        (tmp_path / "labels.json").write_text(text)
        try:
            split, _ = read_file(tmp_path / "labels.json")
        except InputError as error:
            assert "labels.json" in str(error)
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for entry, box in zip(split.objects, split.corners(split.objects), strict=True):
            assert (box[2:] > box[:2]).all()
            if entry["has_mask"]:
                assert split.shapes.in_box(entry["row"], box).shape == (56, 56)
        ground_truth = split.to_coco()
        for task in find_tasks(ground_truth, [], has_masks=True):
            assert score(ground_truth, [], task).metrics["AP"] in (0, None)
    assert outcomes == {"read", "refused"}


EXPORTS = {
    "roboflow_polygons": (2488, 2615, 32),
    "cvat_rle_masks": (90, 117, 1),
    "cvat_boxes": (31, 218, 5),
    "labelstudio_polygons": (136, 427, 5),
    "labelme_official": (3, 12, 20),
    "via": (50, 49, 1),
    "mediapipe": (10, 17, 2),
    "lvis_100": (100, 977, 1230),
    "makesense": (1, 7, 1),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_real_exports_are_read_and_score_one_against_themselves(real_data, name):
    split, _ = read_file(real_data / "data/exports" / f"{name}.json")
    assert (len(split), len(split.non_crowd), len(split.classes)) == EXPORTS[name]
    ground_truth = split.to_coco()
    perfect = [{**entry, "score": 1.0} for entry in ground_truth["annotations"]]
    assert score(ground_truth, perfect, "bbox").metrics["AP"] == pytest.approx(1)
