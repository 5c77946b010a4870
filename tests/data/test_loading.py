import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from detkit.config.schema import DataSettings, SplitSettings
from detkit.data.checks.problems import Problems
from detkit.data.holdout import hold_out
from detkit.data.loading import load_evaluation_data, load_training_data
from detkit.errors import InputError
from tests.coco_files import (
    annotation,
    check,
    content,
    counts,
    load,
    orientation,
    read,
    write,
    write_image,
)

# The annotation file, the images' folder, and the prefix of each file name.
LAYOUTS = {
    "plain": ("{role}.json", "images", "{role}_"),
    "coco": ("annotations/instances_{role}2017.json", "{role}2017", ""),
    "coco under images": ("annotations/instances_{role}2017.json", "images/{role}2017", ""),
    "roboflow": ("{roboflow}/_annotations.coco.json", "{roboflow}", ""),
    "cvat": ("annotations/instances_{cvat}.json", "images/{cvat}", ""),
    "fiftyone": ("{fiftyone}/labels.json", "{fiftyone}/data", ""),
    "wrapped": ("export (1)/{roboflow}/_annotations.coco.json", "export (1)/{roboflow}", ""),
    "own folders": ("labels/{role}.json", "photos/{role}", ""),
}
WORDS = {
    "train": {"role": "train", "roboflow": "train", "cvat": "Train", "fiftyone": "train"},
    "val": {"role": "val", "roboflow": "valid", "cvat": "Validation", "fiftyone": "validation"},
}


def plain(root, train=None, val=None):
    write(root / "train.json", train or content(images=12), root / "images")
    write(root / "val.json", val or content(prefix="v"), root / "images")
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_found_from_the_root(tmp_path, layout):
    folders = {}
    for role, images in (("train", 3), ("val", 2)):
        file, folder, prefix = (part.format(**WORDS[role]) for part in LAYOUTS[layout])
        folders[role] = tmp_path / folder
        write(tmp_path / file, content(images=images, prefix=prefix), folders[role])
    write(tmp_path / "annotations/captions_train2017.json", content())
    write(tmp_path / "annotations/person_keypoints_val2017.json", content())
    (tmp_path / "notes.json").write_text('{"tool": "x"}')
    data = load(tmp_path)
    assert (len(data.train), len(data.val), data.held_out) == (3, 2, None)
    for role, folder in folders.items():
        assert {Path(path).parent for path in getattr(data, role).paths} == {folder}


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("images\\a.png", "images/a.png"),
        ("C:\\Users\\someone\\Desktop\\a.png", "images/a.png"),
        ("/home/someone/upload/1/a.png", "images/a.png"),
        ("my\xa0a.png\0", "images/my a.png"),
        ("A.PNG", "images/a.png"),
        ("a.jpeg", "a.jpg"),
        (unicodedata.normalize("NFD", "café.png"), "images/café.png"),
        ("/data/local-files/?d=my%20a.png", "images/my a.png"),
        ("2f4821cd-a.png", "images/a.png"),
        ("D:\\day2\\a.png", "day2/a.png"),
    ],
)
def test_file_names_from_other_computers(tmp_path, written, on_disk):
    data = content(images=1)
    data["images"][0]["file_name"] = written
    write(tmp_path / "result.json", data)
    write_image(tmp_path / on_disk)
    write_image(tmp_path / ("day1/a.png" if "day2" in written else "other.png"))
    split, problems = check(tmp_path)
    assert Path(split.paths[0]) == tmp_path / on_disk
    assert problems["path_repaired"] == 1


def test_ambiguous_files_are_listed_and_a_key_chooses_one(tmp_path):
    write(tmp_path / "a.json", content(), tmp_path)
    write(tmp_path / "b.json", content())
    with pytest.raises(InputError, match=r"a\.json, .*b\.json.*data\.train\.annotations"):
        load(tmp_path)
    chosen = SplitSettings(annotations=str(tmp_path / "b.json"))
    assert load(tmp_path, train=chosen).train.file.name == "b.json"


def test_an_image_in_two_folders_is_not_guessed(tmp_path):
    write(tmp_path / "labels.json", content(), tmp_path / "photos")
    shutil.copytree(tmp_path / "photos", tmp_path / "masks")
    with pytest.raises(InputError, match=r"could be any of.*data\.train\.images"):
        load(tmp_path)
    assert load(tmp_path, train=SplitSettings(images=str(tmp_path / "photos")))


def test_a_truncated_validation_file_is_not_skipped(tmp_path):
    file = plain(tmp_path) / "val.json"
    file.write_text(file.read_text()[:30])
    with pytest.raises(InputError, match=r"val\.json.*truncated"):
        load(tmp_path)


def test_classes_are_matched_by_name(tmp_path):
    val = content(
        [annotation(category=1), annotation(2, category=2)], names=["Dog ", "cat"], prefix="v"
    )
    data = load(plain(tmp_path, val=val))
    assert data.val.objects["label"].tolist() == [1, 0]
    assert data.val.classes == [(2, "cat"), (1, "dog")]


def test_an_unknown_validation_class_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"val\.json.*'catt'. Did you mean 'cat'"):
        load(plain(tmp_path, val=content(names=["catt"], prefix="v")))


def test_empty_images_are_kept_unless_asked(tmp_path):
    plain(tmp_path, content([annotation()], images=3))
    assert (len(load(tmp_path).train), len(load(tmp_path, keep_empty=False).train)) == (3, 1)


def test_a_few_missing_training_images_are_skipped_by_name(tmp_path, messages):
    (plain(tmp_path) / "images/3.png").unlink()
    assert len(load(tmp_path).train) == 11
    assert "3.png was not found" in messages()
    for number in range(4, 9):
        (tmp_path / f"images/{number}.png").write_bytes(b"no image")
    with pytest.raises(InputError, match="6 images are missing or damaged"):
        load(tmp_path)


def test_a_missing_validation_image_is_an_error(tmp_path):
    (plain(tmp_path) / "images/v1.png").unlink()
    with pytest.raises(InputError, match=r"v1\.png"):
        load(tmp_path)


def test_only_decoding_finds_a_truncated_image(tmp_path):
    image = plain(tmp_path) / "images/3.png"
    image.write_bytes(image.read_bytes()[:2000])
    assert "image_skipped" not in check(tmp_path)[1]
    assert check(tmp_path, "decode")[1]["image_skipped"] == 1


def test_a_renamed_copy_in_both_splits_is_found(tmp_path):
    assert "image_in_both" not in check(plain(tmp_path))[1]
    shutil.copy(tmp_path / "images/1.png", tmp_path / "images/v2.png")
    assert check(tmp_path)[1]["image_in_both"] == 1


@pytest.mark.parametrize(
    ("listed", "stored", "exif", "box", "frame", "kind"),
    [
        ((60, 80), (80, 60), 6, (10, 10, 20, 20), (60, 80), None),
        ((80, 60), (80, 60), 6, (10, 10, 20, 20), (80, 60), "exif_ignored"),
        ((80, 60), (80, 60), 6, (55, 10, 20, 20), (60, 80), "size_wrong"),
        ((60, 80), (60, 80), 3, (10, 10, 20, 20), (60, 80), "exif_unsure"),
        ((60, 60), (60, 60), 6, (10, 10, 20, 20), (60, 60), "exif_unsure"),
        ((120, 160), (60, 80), 1, (100, 90, 20, 20), (120, 160), "size_scaled"),
        ((30, 40), (60, 80), 1, (50, 30, 20, 20), (60, 80), "size_wrong"),
        ((80, 60), (60, 80), 1, (10, 10, 20, 20), (60, 80), "size_wrong"),
        ((None, None), (60, 80), 1, (10, 10, 20, 20), (60, 80), "size_missing"),
    ],
)
def test_the_frame_that_labels_refer_to(tmp_path, listed, stored, exif, box, frame, kind):
    data = content([annotation(box=box)], images=1, names=["cat"], size=listed)
    data["images"][0]["file_name"] = "a.jpg"
    write(tmp_path / "labels.json", data)
    write_image(tmp_path / "a.jpg", stored, exif=orientation(exif))
    split, problems = check(tmp_path)
    assert split.size_of(0) == frame and len(split.objects) == 1
    assert list(problems) == ([kind] if kind else [])


def test_a_held_out_split_keeps_rare_classes_on_both_sides(tmp_path):
    entries = [annotation(n, n) for n in range(1, 51)]
    entries += [annotation(60, 7, 2), annotation(61, 8, 2), annotation(62, 9, 3)]
    split, _ = read(tmp_path, content(entries, images=50, names=["common", "rare", "single"]))
    draws = [hold_out(split, 0.2, seed) for seed in range(20)]
    for chosen in draws:
        assert chosen.sum() == 10 and chosen[6] != chosen[7] and not chosen[8]
    assert np.array_equal(draws[0], hold_out(split, 0.2, 0))
    assert not np.array_equal(draws[0], draws[1])


def test_held_out_images_stay_the_same_when_the_set_grows(tmp_path):
    write(tmp_path / "labels.json", content(images=10), tmp_path)
    first = load(tmp_path)
    assert not set(first.val.names) & set(first.train.names)
    write(tmp_path / "labels.json", content(images=30), tmp_path)
    settings = DataSettings(root=str(tmp_path))
    assert load_training_data(settings, 5, first.held_out).val.names.tolist() == first.held_out
    scored = load_evaluation_data(settings, "headers", Problems(), first.held_out)
    assert scored.names.tolist() == first.held_out


def test_the_users_files_are_never_changed(tmp_path):
    data = content([annotation(0, area=...)], images=5)
    write(tmp_path / "labels.json", data, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    load(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert json.loads((tmp_path / "labels.json").read_text()) == data


def test_a_missing_image_is_never_replaced_by_another_of_its_name(tmp_path):
    for role in ("train", "valid"):
        write(tmp_path / role / "_annotations.coco.json", content(images=4), tmp_path / role)
    (tmp_path / "valid/3.png").unlink()
    with pytest.raises(InputError, match=r"3\.png was not found"):
        load(tmp_path)
    data = content(images=6, prefix="a/")
    data["images"][1]["file_name"] = "b/1.png"
    write(tmp_path / "other/labels.json", data, tmp_path / "other")
    (tmp_path / "other/b/1.png").unlink()
    assert check(tmp_path / "other")[1]["image_skipped"] == 1


def test_copies_of_one_photo_are_held_out_together(tmp_path):
    data = content(images=30)
    for at, entry in enumerate(data["images"]):
        entry["file_name"] = f"{at // 3}_jpg.rf.{at}.jpg"
    chosen = hold_out(read(tmp_path, data)[0], 0.2, 0)
    assert sorted(chosen.reshape(10, 3).sum(1)) == [0] * 8 + [3] * 2


@pytest.mark.parametrize("name", ["labels.json", "instances_Validation.json"])
def test_eval_of_a_lone_file_scores_the_held_out_images_or_stops(tmp_path, name):
    write(tmp_path / name, content(images=10), tmp_path)
    held_out, settings = load(tmp_path).held_out, DataSettings(root=str(tmp_path))
    assert (
        load_evaluation_data(settings, "headers", Problems(), held_out).names.tolist() == held_out
    )
    (tmp_path / held_out[0]).unlink()
    load_evaluation_data(settings, "headers", problems := Problems(), held_out)
    assert counts(problems) == {"image_unusable": 1}


def test_the_last_word_gives_the_split_and_an_unread_file_is_named(tmp_path):
    for name, images in (("covid_test_train", 3), ("covid_test_val", 2), ("default", 4)):
        write(tmp_path / f"{name}.json", content(images=images, prefix=name), tmp_path)
    train, problems = check(tmp_path)
    assert len(train) == 3 and problems["file_unused"] == 1
