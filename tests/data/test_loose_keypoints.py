"""Label Studio saves an image's keypoints as one annotation of the class `default`."""

import pytest

from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from tests.coco_files import annotation, content, counts, write

LEFT, RIGHT, WHOLE = (5, 5, 25, 50), (45, 5, 25, 50), (0, 0, 80, 60)
POINTS, NONE = [10, 10, 2, 20, 40, 2], [0] * 6


def points(image=1, values=POINTS):
    return {"image_id": image, "category_id": 2, "keypoints": values, "bbox": [*values[:2], 0, 0]}


def read(tmp_path, entries, with_keypoints=True):
    entries = [{"iscrowd": 0, **entry, "id": n} for n, entry in enumerate(entries, 1)]
    data, problems = content(entries, names=["person", "default", "bicycle"]), Problems()
    data["categories"][1] |= {"supercategory": "default", "keypoints": ["head", "hip"]}
    split = read_annotations(write(tmp_path / "a.json", data), problems, with_keypoints).finish()
    found = [e.get("keypoints") for e in split.to_coco()["annotations"]]
    return split, found, counts(problems)


@pytest.mark.parametrize("with_keypoints", [True, False])
def test_points_go_to_their_object_and_make_no_class(tmp_path, with_keypoints):
    entries = [annotation(box=RIGHT, category=3), annotation(box=LEFT), points()]
    split, found, problems = read(tmp_path, entries, with_keypoints)
    assert split.classes == [(1, "person"), (3, "bicycle")]
    assert split.objects["label"].tolist() == [1, 0]
    assert problems == {"keypoints_attached" if with_keypoints else "keypoints_unread": 1}
    if with_keypoints:
        assert found == [NONE, POINTS]
        assert split.keypoints.by_class == {"person": ["head", "hip"], "bicycle": []}


def test_clear_cases_tell_which_class_has_points(tmp_path):
    entries = [annotation(box=WHOLE), annotation(box=LEFT, category=3), points()]
    found = read(tmp_path, [*entries, annotation(image=2, box=LEFT), points(2)])[1]
    assert found == [POINTS, NONE, POINTS]


def test_points_of_two_people_in_one_annotation_are_parted(tmp_path):
    entries = [annotation(box=LEFT), annotation(box=RIGHT), points(1, [10, 10, 2, 60, 40, 2])]
    assert read(tmp_path, entries)[1] == [[10, 10, 2, 0, 0, 0], [0, 0, 0, 60, 40, 2]]


def test_guesses_and_losses_are_counted(tmp_path):
    entries = [annotation(box=WHOLE), annotation(box=LEFT), points(), points(2)]
    _, found, problems = read(tmp_path, entries)
    assert found == [NONE, POINTS]
    assert problems == {f"keypoints_{k}": 1 for k in ("attached", "ambiguous", "unattached")}


def test_points_alone_are_objects(tmp_path):
    split, found, _ = read(tmp_path, [points()])
    assert found == [POINTS] and split.classes[split.objects["label"][0]].name == "default"
