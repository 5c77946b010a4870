"""Finding annotation files and images: links, several exports, and paths of other computers."""

import json
import shutil
from pathlib import Path

import pytest

from detkit.config.schema import DataSettings, SplitSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats import image_index
from detkit.data.loading import load_evaluation_data
from detkit.errors import InputError
from detkit.images.finding import find_images
from detkit.utils.folders import walk
from detkit.utils.outputs import OutputFolder
from tests.coco_files import check, content, load, write, write_image


def listing(names):
    data = content(images=len(names), names=["cat"])
    for entry, name in zip(data["images"], names, strict=True):
        entry["file_name"] = name
    return data


def test_walk_meets_each_folder_once_under_its_own_name(tmp_path):
    root = tmp_path / "root"
    for name in ("root/real", "root/out", "root/1/2/3", "away", "aside"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("config.yaml", "log.jsonl"):
        (root / "out" / name).touch()
    for link, target in {"self": ".", "up": "..", "alias": "real", "more": "../away"}.items():
        (root / link).symlink_to(target)
    skipped = []
    found = walk(root, 2, lambda folder, reason: skipped.append(folder.name))
    assert [f.relative_to(root).as_posix() for f, _ in found] == [".", "1", "1/2", "real", "more"]
    assert sorted(skipped) == ["3", "alias", "out", "self", "up"]
    assert [folder.name for folder, _ in walk(root / "out", 2)] == ["out"]


@pytest.mark.parametrize("pattern", ["", "**/*.png", "**", "**/**/?.png"])
def test_a_link_to_its_own_folder_adds_no_input(tmp_path, pattern, messages):
    files = [write_image(tmp_path / name) for name in ("a.png", "b.png", "sub/c.png")]
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "sub/loop").symlink_to("..")
    assert find_images(str(tmp_path / pattern))[1] == files
    assert "links back into the same tree" in messages()


@pytest.mark.parametrize(("job", "count"), [("convert", 2), ("add_masks", 2), ("predict", 1)])
def test_the_images_of_a_written_data_set_are_input_and_results_are_not(tmp_path, job, count):
    photo = write_image(tmp_path / "a.png")
    with OutputFolder(tmp_path / "out", job) as output, output.replacing("images/a.png") as path:
        shutil.copy(photo, path)
    assert len(find_images(str(tmp_path))[1]) == count


def test_a_link_to_its_own_folder_adds_no_annotation_file(tmp_path):
    write(tmp_path / "labels.json", content(images=3), tmp_path / "photos")
    (tmp_path / "loop").symlink_to(".")
    assert len(check(tmp_path)[0]) == 3


# The annotation file and the image folder. Both splits have the same image names.
EXPORTS = {
    "two of CVAT": ("{0}/annotations/instances_default.json", "{0}/images/default"),
    "one of CVAT": ("annotations/instances_{0}.json", "images/{0}"),
    "two by hand": ("{0}/labels.json", "{0}/pictures/all"),
    "two flat": ("{0}/annotations/labels.json", "{0}/images"),
}


@pytest.mark.parametrize("layout", EXPORTS)
def test_each_file_takes_only_the_images_of_its_own_export(tmp_path, layout):
    file, folder = EXPORTS[layout]
    for role, count in (("train", 8), ("val", 3)):
        write(tmp_path / file.format(role), content(images=count), tmp_path / folder.format(role))
    data, val = load(tmp_path), tmp_path / folder.format("val")
    assert {Path(path).parent for path in data.val.paths} == {val}
    assert {Path(path).parent for path in data.train.paths} == {tmp_path / folder.format("train")}
    (val / "2.png").unlink()
    with pytest.raises(InputError, match=r"2\.png was not found"):
        load(tmp_path)
    shutil.rmtree(val)
    with pytest.raises(InputError, match=r"None of the images.*data\.val\.images"):
        load_evaluation_data(DataSettings(root=str(tmp_path)), "headers", Problems(), None)
    assert check(tmp_path, "decode")[1]["image_unusable"] == 3


def test_a_split_may_keep_its_images_in_the_folder_of_another(tmp_path):
    write(tmp_path / "train/labels.json", content(), tmp_path / "train/images")
    write(tmp_path / "val/labels.json", content(prefix="v"), tmp_path / "train/images")
    assert len(load(tmp_path).val) == 2


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("images/1a2b3c4d__photo.jpg", "photo.jpg"),
        ("images/1a2b3c4d__0f0f0f0f-photo.jpg", "photo.jpg"),
        ("/data/upload/1/0f0f0f0f-photo.jpg", "images/1a2b3c4d__0f0f0f0f-photo.jpg"),
        ("photo.jpg", "images/1a2b3c4d__photo.jpg"),
        ("images/0f0f0f0f-my_photo_2.jpg", "My photo (2).jpeg"),
    ],
)
def test_label_studios_hashes(tmp_path, written, on_disk):
    write(tmp_path / "result.json", listing([written]))
    path = write_image(tmp_path / on_disk)
    assert check(tmp_path)[0].paths.tolist() == [str(path)]


def test_two_dates_are_not_two_hashes_of_one_photo(tmp_path):
    write(tmp_path / "result.json", listing(["20240101-a.png"]))
    write_image(tmp_path / "20240102-a.png")
    with pytest.raises(InputError, match="None of the images"):
        check(tmp_path)


def clips(root, count, frames=2):
    names = [f"clip{clip}/{frame}.png" for clip in range(count) for frame in range(frames)]
    write(root / "labels.json", listing(["D:\\work\\" + name.replace("/", "\\") for name in names]))
    return [write_image(root / "frames" / name) for name in names]


@pytest.mark.parametrize(("count", "gone"), [(2, [0]), (5, [0]), (5, [0, 1])])
def test_a_missing_frame_is_not_taken_from_another_clip(tmp_path, count, gone):
    paths = clips(tmp_path, count)
    for index in gone:
        paths[index].unlink()
    split, problems = check(tmp_path)
    assert split.paths.tolist() == [str(path) for path in paths if path.exists()]
    assert problems["image_skipped"] == len(gone)


def test_the_search_parses_each_path_a_fixed_number_of_times(tmp_path, monkeypatch):
    paths, parsed, parse = clips(tmp_path, 60), [], image_index.path_parts
    monkeypatch.setattr(image_index, "path_parts", lambda name: parsed.append(name) or parse(name))
    assert check(tmp_path)[0].paths.tolist() == list(map(str, paths))
    assert len(parsed) <= 3 * len(paths)


@pytest.mark.parametrize("place", ["data/folds/fold.json", "elsewhere/fixed.json"])
def test_a_subset_of_the_training_file_keeps_its_images(place, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    (file := tmp_path / place).parent.mkdir()
    content = json.loads((root / "train.json").read_text())
    file.write_text(json.dumps(content | {"images": content["images"][:5]}))
    settings = DataSettings(root=str(root), val=SplitSettings(annotations=str(file)))
    assert len(load_evaluation_data(settings, "headers", Problems(), None, False)) == 5
