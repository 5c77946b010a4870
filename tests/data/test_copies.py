"""One photo in several places: copied files, and one file under several image ids."""

import shutil

import numpy as np
import pytest

from detkit.config.schema import DataSettings
from detkit.data.checks import copies
from detkit.data.checks.problems import Problems
from detkit.data.loading import load_evaluation_data, load_training_data
from tests.coco_files import annotation, check, content, load, read, write


def test_only_files_that_agree_in_size_and_sample_are_read_in_full(tmp_path, monkeypatch):
    rng, digested, digest = np.random.default_rng(0), [], copies._digest
    contents = [rng.bytes(20_000) for _ in range(70)]
    contents += [contents[3], contents[5][:-1] + b"!", b""]
    for index, data in enumerate(contents):
        (tmp_path / str(index)).write_bytes(data)
    monkeypatch.setattr(copies, "_digest", lambda path: digested.append(path) or digest(path))
    paths = [str(tmp_path / str(index)) for index in range(74)] + ["", ""]
    assert copies.find_originals(paths).tolist() == [*range(70), 3, *range(71, 76)]
    assert len(digested) == 4


def test_a_renamed_copy_is_found_among_many_files_of_one_size(tmp_path):
    for role in ("train", "val"):
        data = content(images=60)
        for entry in data["images"]:
            entry["file_name"] = f"{role}{entry['id']}.bmp"
        write(tmp_path / f"{role}.json", data, tmp_path)
    shutil.copy(tmp_path / "train7.bmp", tmp_path / "val55.bmp")
    assert check(tmp_path)[1]["image_in_both"] == 1


@pytest.fixture
def copied(tmp_path):
    """Ten photos, each also as `N - Copy.png`."""
    data = content(images=20, names=["cat"])
    write(tmp_path / "labels.json", content(images=10), tmp_path)
    for number, entry in enumerate(data["images"][10:], 1):
        entry["file_name"] = f"{number} - Copy.png"
        shutil.copy(tmp_path / f"{number}.png", tmp_path / entry["file_name"])
    write(tmp_path / "labels.json", data)
    return DataSettings(root=str(tmp_path))


def test_copies_stay_on_one_side_of_a_held_out_split(copied, messages):
    for seed in range(5):
        held_out = load_training_data(copied, seed).held_out
        assert len(held_out) == 4 and len({name.split()[0].split(".")[0] for name in held_out}) == 2
    assert "10 images are copies" in messages() and "inflates" not in messages()
    assert check(copied.root, "decode")[1] == {"image_copies": 10}


def test_a_stored_list_still_applies_and_its_leaks_and_gaps_are_reported(copied, messages):
    assert load_training_data(copied, 0, ["1.png", "2.png", "x.png"]).held_out == ["1.png", "2.png"]
    assert "2 validation images are training images too" in messages()
    assert "1 images that training held out are gone" in messages()


def under_ids(names, annotations):
    data = content(annotations, images=len(names), names=["cat"])
    for entry, name in zip(data["images"], names, strict=True):
        entry["file_name"] = name
    return data


def test_a_file_under_several_ids_is_one_image_with_each_object_once(tmp_path):
    boxes = [(10, 10, 20, 20), (40, 10, 20, 20), (10, 10, 20, 21), (10, 10, 20, 20)]
    entries = [annotation(n, n, box=box) for n, box in enumerate(boxes, 1)]
    entries.append(annotation(5, 1, box=(10, 11, 20, 20)))  # overlaps under one id are meant
    split, problems = read(tmp_path, under_ids(["x/a.png", "./x/a.png", "x\\a.png", "b"], entries))
    assert split.objects_per_image().tolist() == [3, 1]
    assert problems == {"image_ids_merged": 2, "object_merged": 1}


def test_frames_of_two_videos_with_one_name_stay_apart(tmp_path):
    data = under_ids(["a.png", "a.png"], None)
    for entry in data["images"]:
        entry["video_id"] = entry["id"]
    write(tmp_path / "labels.json", data, tmp_path)
    split, problems = check(tmp_path)
    assert len(split) == 2 and problems == {"image_shared": 2}


def test_a_list_stored_before_ids_were_merged_still_applies(tmp_path):
    write(tmp_path / "labels.json", under_ids([f"{n // 3}.png" for n in range(12)], None), tmp_path)
    settings = DataSettings(root=str(tmp_path))
    split = load_evaluation_data(settings, "headers", Problems(), ["2.png"] * 3)
    assert split.names.tolist() == ["2.png"]


@pytest.mark.parametrize("entries", [[], [annotation(image=99)], [annotation(category=99)]])
def test_a_validation_file_without_objects_gets_a_warning(tmp_path, entries, messages):
    write(tmp_path / "train.json", content(), tmp_path)
    write(tmp_path / "val.json", content(entries, prefix="v"), tmp_path)
    load(tmp_path)
    assert "val.json: 2 validation images have no usable object" in messages()


def test_a_validation_file_without_the_masks_of_training_gets_a_warning(tmp_path):
    write(tmp_path / "train.json", content(), tmp_path)
    boxes = content([annotation(segmentation=[])], prefix="v")
    write(tmp_path / "val.json", boxes, tmp_path)
    assert check(tmp_path)[1]["task_unscored"] == 2
