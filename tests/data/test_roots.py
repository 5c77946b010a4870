"""Zips and lists as `data.root`."""

import json
import shutil
import stat
import zipfile

import pytest

import detkit
from detkit.config.arguments import parse_value
from detkit.config.schema import DataSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats import archives
from detkit.data.loading import load_evaluation_data, load_training_data
from detkit.errors import InputError
from tests.coco_files import annotation, content, write, write_image
from tests.tiny import TINY
from tests.yolo_files import BOX, BOX_IN_PIXELS, NAMES, class_names, make, pairs, read, stems


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zipped(folder, whole=False):
    where = (folder.parent, folder.name) if whole else (folder,)
    shutil.make_archive(folder, "zip", *where)
    shutil.rmtree(folder)
    return folder.with_suffix(".zip")


def zip_of(path, entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path


def yolo(folder, names="abc", classes=NAMES):
    return make(folder, pairs("images", "labels", names) | {"data.yaml": classes})


def coco(folder, *annotations, name="result.json", **options):
    return write(folder / name, content(list(annotations) or None, **options), folder).parent


def labelme(folder, stem, *labels):
    box = {"points": [[1, 2], [30, 40]], "shape_type": "rectangle"}
    shapes = [{"label": label, **box} for label in labels]
    text = json.dumps({"shapes": shapes, "imagePath": f"{stem}.jpg"})
    return make(folder, {f"{stem}.json": text, f"{stem}.jpg": None})


@pytest.mark.parametrize("whole", [False, True])
def test_a_zip_is_read_as_its_folder_and_unpacked_once(tmp_path, whole, messages):
    archive = zipped(yolo(tmp_path / "my test set"), whole)
    for _ in range(2):
        train, val, problems = read(archive)
        assert (train.names[0], stems(train), val, problems) == ("images/a.jpg", "abc", None, {})
    assert messages().count("Unpacking") == 1
    assert stems(read(zipped(yolo(tmp_path / "my test set", "xy"), whole))[0]) == "xy"


def test_a_zip_from_windows_or_macos(tmp_path):
    image = write_image(tmp_path / "a.jpg").read_bytes()
    entries = {"set\\images\\é.jpg": image, "set\\labels\\é.txt": BOX, "__MACOSX/set/._x": "x"}
    train, *_ = read(zip_of(tmp_path / "SET.ZIP", entries))
    assert (train.names[0], train.objects["bbox"].tolist()) == ("images/é.jpg", [BOX_IN_PIXELS])


@pytest.mark.parametrize(
    "name", ["../x.txt", "a/../../x.txt", "..\\x.txt", "{}/x.txt", "C:\\x.txt"]
)
def test_a_zips_entries_cannot_leave_it(tmp_path, name):
    archive = zip_of(tmp_path / "a.zip", {"labels/a.txt": BOX, name.format(tmp_path): "x"})
    with pytest.raises(InputError, match="leads out of it"):
        read(archive)
    assert list(tmp_path.rglob("*.txt")) == []


def test_a_zips_links_and_labels_cannot_leave_it(tmp_path, messages):
    outside = yolo(tmp_path / "outside", "z")
    link = zipfile.ZipInfo("images")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    entries = {"data.yaml": f"train: {outside}/images\n{NAMES}", "labels/z.txt": BOX}
    listed = json.dumps(content(images=1)).replace("1.png", f"{outside}/images/z.jpg")
    for files in (entries | {link: str(outside / "images")}, {"result.json": listed}):
        with pytest.raises(InputError, match="None of the images"):
            read(zip_of(tmp_path / "a.zip", files))
    assert "1 entries are links; not read (images)" in messages()


def test_a_zip_past_a_limit_is_refused_before_it_is_unpacked(tmp_path, cache, monkeypatch):
    archive = zip_of(tmp_path / "a.zip", {"a.txt": bytes(1 << 20)})
    monkeypatch.setattr(archives, "_free_bytes", lambda folder: 1000)
    with pytest.raises(InputError, match="1 MB, which do not fit"):
        read(archive)
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match=r"100 times the zip's size\. If you [^.]*\.$"):
        read(archive)
    assert list(cache.rglob("*.txt")) == []


def test_archives_that_cannot_be_read_say_why(tmp_path, cache):
    whole = zip_of(tmp_path / "a.zip", {"a.txt": "text"}, zipfile.ZIP_STORED).read_bytes()
    make(
        tmp_path, {"cut.zip": whole[:-30], "bad.zip": whole.replace(b"text", b"test"), "a.tgz": ""}
    )
    zip_of(tmp_path / "bz.zip", {"a.txt": "text"}, zipfile.ZIP_BZIP2)
    causes = {"cut.zip": "not a whole zip", "bad.zip": "Bad CRC", "bz.zip": "Deflate"}
    for name, cause in (
        causes | {"a.tgz": "only zips", "": "A zip is read if you name it"}
    ).items():
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)
    assert list(cache.rglob("*.txt")) == []


def test_a_list_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, {"[old]/a.txt": ""}))
    assert parse_value("data.root", "[a b, ~/c.zip,007]") == ["a b", "~/c.zip", "007"]
    assert parse_value("data.root", "[old]") == "[old]"


def test_roots_of_different_formats_are_joined_by_class_name(tmp_path):
    rle = {"size": [60, 80], "counts": [610, 5, 4185]}
    first = coco(
        tmp_path / "first",
        annotation(1, 1, 1, attributes={"age": "old"}),
        annotation(2, 2, 2, box=(10, 10, 1, 5), segmentation=rle),
    )
    second = yolo(tmp_path / "second", "a", "names: [bird, CAT]")
    make(second, {"labels/a.txt": "0 0.25 0.5 0.5 0.5 0.5 1\n1 0 0 1 0 1 1"})
    third = coco(tmp_path / "third", annotation(attributes={"age": "new"}), images=1, prefix="x")
    train, _, problems = read([first, zipped(second), third])
    assert (train.format, train.classes) == ("coco+yolo", [(1, "cat"), (2, "dog"), (3, "bird")])
    assert problems == {"category_respelt": 1}
    truth = train.to_coco()["annotations"]
    labels = [(entry["image_id"], entry["category_id"]) for entry in truth]
    assert labels == [(1, 1), (2, 2), (3, 3), (3, 1), (4, 1)]
    assert truth[1]["segmentation"]["size"] == [60, 80]
    assert truth[2]["segmentation"] == [[20, 30, 40, 30, 40, 60]]
    assert truth[4]["segmentation"] == annotation()["segmentation"]
    age = train.attributes["age"]
    assert (age.rows.tolist(), [age.values[code] for code in age.codes]) == ([0, 4], ["old", "new"])


def test_keypoints_are_joined_by_name(tmp_path):
    for name, points in (("one", "[head, tail]"), ("two", "[Tail, paw]")):
        yolo(tmp_path / name, "a", f"{NAMES}kpt_shape: [2, 2]\nkpt_names: {points}")
        make(tmp_path / name, {"labels/a.txt": f"{BOX[:-1]} 0.5 0.5 0.5 0.25"})
    points = read([tmp_path / "one", tmp_path / "two"], keypoints=True)[0].keypoints
    assert points.names == ["head", "tail", "paw"]
    assert points.points[..., 1].tolist() == [[30, 15, 0], [0, 30, 15]]


def test_only_names_that_repeat_get_their_root(tmp_path):
    roots = [yolo(tmp_path / "x/set", "ab"), yolo(tmp_path / "y/set", "bc")]
    names = ["images/a.jpg", "x/set/images/b.jpg", "y/set/images/b.jpg", "images/c.jpg"]
    assert read(roots)[0].names.tolist() == names
    assert sorted(read(roots[::-1])[0].names.tolist()) == sorted(names)
    assert stems(read(tmp_path)[0]) == "abbc"  # two listings under one root
    with pytest.raises(InputError, match="twice"):
        read([roots[0], roots[0] / "../set"])


def test_the_validation_split_is_that_of_the_roots_which_have_one(tmp_path):
    only_val = coco(tmp_path / "second", name="val.json")
    train, val, problems = read([yolo(tmp_path / "first"), only_val])
    assert (stems(train), stems(val), problems) == ("abc", "12", {"root_unvalidated": 1})


def test_a_root_without_masks_beside_one_with_them_is_reported(tmp_path):
    assert read([yolo(tmp_path / "boxes"), coco(tmp_path / "masks")])[2] == {"mask_missing": 3}


def test_classes_that_only_objects_name_agree_between_the_splits(tmp_path):
    labelme(tmp_path / "train", "a", "cat", "dog")
    labelme(tmp_path / "val", "b", "dog", "ant")
    settings = DataSettings(root=str(tmp_path))
    train, val, _ = load_training_data(settings, 0)
    scored = load_evaluation_data(settings, "optional", Problems(), None)
    assert train.classes == val.classes == scored.classes
    assert class_names(train) == ["cat", "dog", "ant"]
    assert val.objects["label"].tolist() == scored.objects["label"].tolist() == [1, 2]


def test_a_run_on_a_list_resumes_and_scores_the_images_that_it_held_out(tmp_path, monkeypatch):
    zipped(yolo(tmp_path / "first", "abcde"))
    yolo(tmp_path / "second", "abcde", "names: [dog, bird]")
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    roots, folder = {"data.root": ["first.zip", "second"]}, {"output_dir": run}
    detkit.train("quickstart", {**TINY, **roots, **folder, "train.max_steps": 1})
    held_out = json.loads((run / "held_out.json").read_text())
    assert len(held_out) == 2

    detkit.evaluate(run, {**roots, "predict.score_threshold": 0})
    scored = load_evaluation_data(
        DataSettings(root=roots["data.root"]), "headers", Problems(), held_out
    )
    assert scored.names.tolist() == held_out
    results = json.loads((run / "eval/results.json").read_text())
    assert {entry["image_id"] for entry in results} == {scored.id_of(0), scored.id_of(1)}

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.chdir(run)
    detkit.train("quickstart", {**folder, "resume": True, "train.max_steps": 2})
    assert json.loads((run / "held_out.json").read_text()) == held_out
