"""YOLO's layouts and lines."""

import numpy as np
import pytest

from detkit.autoconfig.rules import resolve
from detkit.benchmark.yolo import yolo_case
from detkit.config.compose import Config
from detkit.config.schema import DataSettings, KeypointHeadSettings, SplitSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import load_evaluation_data, read_splits
from detkit.errors import InputError
from tests.coco_files import content, orientation, write, write_image
from tests.yolo_files import BOX, BOX_IN_PIXELS, NAMES, class_names, make, pairs, read, stems

BY_KIND = pairs("images/train", "labels/train", "ab") | pairs("images/val", "labels/val", "c")
BY_SPLIT = pairs("train/images", "train/labels", "ab") | pairs("valid/images", "valid/labels", "c")
FLAT = pairs("images", "labels", "abc")
CLASSES = {"classes.txt": "cat\ndog\n"}
LAYOUTS = {
    "ultralytics": BY_KIND
    | {"data.yaml": f"path: .\ntrain: images/train\nval: images/val\n{NAMES}"},
    "roboflow": BY_SPLIT
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"},
    "another computer": BY_KIND
    | {"pets.yml": f"path: 'D:\\sets\\pets'\ntrain: Images\\Train\nval: images\\val\\\n{NAMES}"},
    "datasets folder": BY_KIND
    | {"data.yaml": f"path: ../datasets/pets\ntrain: images/train\nval: [images/val]\n{NAMES}"},
    "split folders": BY_SPLIT
    | {"data.yaml": f"train: /content/train\nval: /content/valid\n{NAMES}"},
    "names only": BY_SPLIT | {"data.yaml": "names:\n  1: dog\n  0: cat\n"},
    "yaml apart": BY_KIND
    | {"cfg/data.yaml": f"path: ..\ntrain: images/train\nval: images/val\n{NAMES}"},
    "other yaml files": BY_KIND
    | {"data.yaml": NAMES, "args.yaml": "val: true\n", "model.yaml": "nc: 80\nbackbone: []\n"},
    "no yaml": BY_KIND | CLASSES,
    "lists": FLAT
    | {"data.yaml": f"train: one.txt\nval: two.txt\n{NAMES}"}
    | {"one.txt": "./images/a.jpg\n\n./images/B.JPG \n", "two.txt": "C:\\x\\images\\c.jpg"},
    "darknet": pairs("obj", "obj", "abc")
    | {"obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"}
    | {"train.txt": "data/obj/a.jpg\ndata/obj/b.jpg\n", "test.txt": "data/obj/c.jpg\n"}
    | {"obj.names": "cat\ndog\n"},
    "lists of a renamed folder": FLAT
    | {"train.txt": "/old/a.jpg\n/old/b.jpg\n", "valid.txt": "/old/c.jpg\n", **CLASSES},
    "roboflow's darknet": pairs("train", "train", "ab")
    | pairs("valid", "valid", "c")
    | {f"{split}/_darknet.labels": "cat\ndog" for split in ("train", "valid")},
    "one folder of images": pairs("images", "labels/train", "ab")
    | pairs("images", "labels/val", "c")
    | CLASSES,
    "one folder of labels": pairs("photos/train", "boxes", "ab")
    | pairs("photos/val", "boxes", "c")
    | CLASSES,
}


def one_image(root, text, description=NAMES, **options):
    make(root, pairs("images", "labels", "a", text) | {"data.yaml": description})
    train, _, problems = read(root, **options)
    return train, problems


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_splits(tmp_path, layout):
    train, val, problems = read(make(tmp_path, LAYOUTS[layout]))
    assert (stems(train), stems(val), problems) == ("ab", "c", {})
    for split in (train, val):
        assert (split.format, class_names(split)) == ("yolo", ["cat", "dog"])
        assert split.objects["bbox"].tolist() == [BOX_IN_PIXELS] * len(split)
        assert split.objects["label"].tolist() == [1] * len(split)


def test_a_yaml_as_the_root_may_point_anywhere(tmp_path):
    make(tmp_path / "set", BY_KIND)
    text = f"path: {tmp_path / 'set'}\ntrain: images/train\nval: images/val\n{NAMES}"
    train, val, problems = read(make(tmp_path / "configs", {"pets.yaml": text}) / "pets.yaml")
    assert (stems(train), stems(val), problems) == ("ab", "c", {})


def test_a_copied_set_reads_its_own_files_and_not_the_originals(tmp_path):
    text = f"train: {tmp_path}/old/images/train\n{NAMES}"
    make(tmp_path / "old", BY_KIND)
    train, *_ = read(make(tmp_path / "new", BY_KIND | {"data.yaml": text}))
    assert all(path.startswith(str(tmp_path / "new")) for path in train.paths.tolist())


def test_paths_that_lead_nowhere_are_reported(tmp_path):
    text = f"train: train/images\nval: validation/images\n{NAMES}"
    train, val, problems = read(make(tmp_path, BY_SPLIT | {"data.yaml": text}))
    assert (stems(train), stems(val), problems) == ("ab", "c", {"split_path_unknown": 1})
    with pytest.raises(InputError, match="leads to no label files"):
        read(make(tmp_path / "alone", {"data.yaml": text}) / "data.yaml")


def test_a_validation_split_that_is_the_training_split_is_not_used(tmp_path):
    root = make(tmp_path, FLAT | {"data.yaml": f"train: images\nval: images\n{NAMES}"})
    assert read(root)[1:] == (None, {"val_is_train": 1})


def test_a_yaml_that_lies_apart_still_names_the_classes(tmp_path):
    files = {f"set/{name}": text for name, text in BY_KIND.items()}
    text = f"train: /x/images/train\nval: /x/images/val\n{NAMES}"
    train, val, _ = read(make(tmp_path, files | {"configs/pets.yaml": text}))
    assert (stems(train), stems(val), class_names(val)) == ("ab", "c", ["cat", "dog"])


def test_labels_that_no_split_lists_are_counted(tmp_path):
    files = FLAT | {"data.yaml": f"train: train.txt\n{NAMES}", "train.txt": "images/a.jpg"}
    make(tmp_path / "one", files)
    train, _, problems = read(make(tmp_path, pairs("two", "two", "xyz")))
    assert (stems(train), problems) == ("a", {"labels_unlisted": 5})


def test_other_tables_of_numbers_are_not_taken_for_yolo(tmp_path):
    with pytest.raises(InputError, match="no labels of another format"):
        read(make(tmp_path, pairs("photos", "photos", "a", "1 160 182 302 431")))


def test_two_descriptions_must_be_chosen_between(tmp_path):
    make(tmp_path, BY_KIND | {"one.yaml": NAMES, "two.yaml": "names: [ant, bee]"})
    with pytest.raises(InputError, match=r"several YOLO sets: one\.yaml, two\.yaml"):
        read(tmp_path)
    assert class_names(read(tmp_path / "two.yaml")[0]) == ["ant", "bee"]


def test_label_studios_notes_are_not_taken_for_coco_but_a_coco_file_wins(tmp_path):
    make(tmp_path, FLAT | CLASSES | {"notes.json": '{"categories": [{"id": 0, "name": "cat"}]}'})
    assert read(tmp_path)[0].format == "yolo"
    write(tmp_path / "result.json", content(), tmp_path / "images")
    assert read(tmp_path)[0].format == "coco"
    assert read(tmp_path, format="yolo")[0].format == "yolo"


def test_two_formats_in_one_folder_are_listed(tmp_path):
    labelme = '{"shapes": [], "imagePath": "a.jpg", "imageData": null}'
    make(tmp_path, FLAT | {"images/a.json": labelme})
    with pytest.raises(InputError, match=r"data\.format=yolo or data\.format=labelme"):
        read(tmp_path)


def test_images_without_a_label_file_are_backgrounds_and_the_reverse_is_reported(tmp_path):
    files = {"images/d.jpg": None, "images/e.jpg": None, "labels/e.txt": "", "labels/z.txt": BOX}
    train, _, problems = read(make(tmp_path, FLAT | CLASSES | files | {"plots/f.png": None}))
    assert (stems(train), train.objects_per_image().tolist()) == ("abcde", [1, 1, 1, 0, 0])
    assert problems == {"label_file_missing": 1, "label_file_unpaired": 1, "images_unlabelled": 1}


def test_a_label_file_is_not_given_to_its_namesake_in_another_split(tmp_path):
    files = BY_KIND | CLASSES | {"images/val/a.jpg": None, "labels/val/b.txt": BOX}
    _, val, problems = read(make(tmp_path, files))
    assert (stems(val), val.objects_per_image().tolist()) == ("ac", [0, 1])
    assert problems == {"label_file_missing": 1, "label_file_unpaired": 1}


def test_two_folders_pair_by_name_and_splits_may_share_their_images(tmp_path):
    make(tmp_path, pairs("pictures", "one", "ab") | pairs("pictures", "two", "c"))
    make(tmp_path, {"pictures/d.jpg": None, "one/classes.txt": "cat\ndog"})
    train, val = (
        SplitSettings(annotations=str(tmp_path / name), images=str(tmp_path / "pictures"))
        for name in ("one", "two")
    )
    assert stems(read(None, train=train)[0]) == "abcd"
    train, val, _ = read(None, train=train, val=val)
    assert (stems(train), stems(val)) == ("abd", "c")


def test_a_folder_of_labels_finds_its_images_and_classes(tmp_path):
    make(tmp_path, LAYOUTS["ultralytics"])
    train, *_ = read(None, train=SplitSettings(annotations=str(tmp_path / "labels/val")))
    assert (stems(train), class_names(train)) == ("c", ["cat", "dog"])


def test_classes_without_names_are_numbered_alike_in_both_splits(tmp_path):
    files = BY_KIND | {"labels/val/c.txt": "7 0.5 0.5 0.1 0.1\n" + BOX}
    train, val, problems = read(make(tmp_path, files))
    assert train.classes == val.classes == [(2, "1"), (8, "7")]
    assert (val.objects["label"].tolist(), list(problems)) == ([1, 0], ["class_names_missing"])


def test_names_stay_text(tmp_path):
    train, _ = one_image(tmp_path, BOX, "names: [no, 007, null, 1.0, café]")
    assert class_names(train) == ["no", "007", "null", "1.0", "café"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["ultralytics", "darknet", "no yaml"])
def test_files_as_people_save_them(tmp_path, layout, encoding):
    files = {
        name.upper(): text and f"\n{text}\n\n".replace("\n", " \r\n").encode(encoding)
        for name, text in LAYOUTS[layout].items()
    }
    train, val, problems = read(make(tmp_path, files | {"LABELS/TRAIN/._A.TXT": b"\0\5\26"}))
    assert (stems(train), stems(val), problems) == ("AB", "C", {})
    assert (class_names(train), val.objects["bbox"].tolist()) == (["cat", "dog"], [BOX_IN_PIXELS])


def test_polygons_oriented_boxes_and_boxes_may_be_mixed(tmp_path):
    text = f"0 0.25 0.5 0.5 0.5 0.5 1\n0 0.5 0 1 0.5 0.5 1 0 0.5\n{BOX}"
    train, problems = one_image(tmp_path, text)
    assert train.shapes.segmentation(0, 60, 80) == [[20, 30, 40, 30, 40, 60]]
    assert train.objects["bbox"].tolist() == [[20, 30, 20, 30], [0, 0, 80, 60], BOX_IN_PIXELS]
    areas = [entry["area"] for entry in train.to_coco()["annotations"]]
    assert (areas, problems) == (pytest.approx([300, 2400, 600], rel=0.02), {"mask_missing": 1})


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("1 0,5 0,5 0,25 0,5", "decimal_commas"),
        ("1 0.5 0.5 0.25 0.5 0.93", "number_unread"),
        ("# a dog\n1.0\t.5\t5e-1\t0.25\t0.5 # here", None),
    ],
)
def test_other_spellings_of_a_box(tmp_path, text, kind):
    train, problems = one_image(tmp_path, text)
    assert (train.objects["bbox"].tolist(), problems) == (
        [BOX_IN_PIXELS],
        {kind: 1} if kind else {},
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.25", "it has 4 numbers"),
        ("dog 0.5 0.5 0.2 0.2", "'dog' is not a number"),
        ("1 0.5 nan 0.2 0.2", "'nan' is not a number"),
        ("2 0.5 0.5 0.2 0.2", "2 is not the index of one of the 2 classes"),
        ("-1 0.5 0.5 0.2 0.2", "-1 is not the index"),
        ("1 40 30 20 30", "40 is not a fraction"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    one_image(tmp_path, f"{BOX}\n{line}\n")
    train, _ = read_splits(DataSettings(root=str(tmp_path)), "headers", problems := Problems())
    assert len(train.objects) == 1
    assert f"a.txt, line 3: {cause}" in "".join(map(str, problems))
    with pytest.raises(InputError, match=f"a.txt, line 1: {cause}"):
        one_image(tmp_path, line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: images\nnames: [cat, dog\nval: x\n", "line 3 is not valid YAML"),
        ("names:\n  0:cat\n  1:dog\n", "a space after the colon"),
        ("names: [[cat], dog]", "'names' must be a list"),
        (f"{NAMES}kpt_shape: [2, 4]", "kpt_shape must be"),
        (f"{NAMES}kpt_shape: [2, 3]\nflip_idx: [0, 2]", "each of 0 to 1 once"),
        (f"{NAMES}kpt_shape: [2, 3]\nkpt_names: {{0: [a]}}", "2 different names"),
        ("names:\n" + "- " * 2000, "not valid YAML"),
    ],
    ids=range(7),
)
def test_a_damaged_description_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"data\.yaml.*{cause}"):
        one_image(tmp_path, BOX, text)


@pytest.mark.parametrize(
    ("shape", "points", "kinds"),
    [
        ("kpt_shape: [2, 3]", "0.5 0.25 2 0.4 0.4 0", []),
        ("kpt_shape: [2, 2]", "0.5 0.25 0 0", []),
        ("", "0.5 0.25 2 0 0 0", ["pose_guessed"]),
    ],
)
def test_poses(tmp_path, shape, points, kinds):
    train, problems = one_image(tmp_path, f"{BOX[:-1]} {points}", NAMES + shape, keypoints=True)
    assert train.keypoints.points.tolist() == [[[40, 15, 2], [0, 0, 0]]]
    assert (train.objects["bbox"].tolist(), train.has_masks) == ([BOX_IN_PIXELS], False)
    assert list(problems) == [*kinds, "keypoints_unnamed"]


def test_poses_that_the_model_will_not_learn_are_pointed_out(tmp_path):
    text = f"{NAMES}kpt_shape: [1, 2]"
    train, problems = one_image(tmp_path, f"{BOX[:-1]} 0.5 0.25", text)
    assert train.keypoints is None
    assert list(problems) == ["keypoints_unlearnt"]


def test_flip_idx_decides_which_keypoints_swap(tmp_path):
    text = f"{NAMES}kpt_shape: [3, 2]\nflip_idx: [2, 1, 0]\nkpt_names: [a, b, c]"
    train, _ = one_image(tmp_path, BOX[:-1] + " 0.5 0.5" * 3, text, keypoints=True)
    settings, _ = resolve(Config("quickstart", {"model.keypoint_head.enabled": True}), train)
    head = settings.model.keypoint_head
    assert (head.names, head.flip_indices) == (["a", "b", "c"], [2, 1, 0])


def test_cocos_flip_idx_gives_cocos_keypoints(tmp_path):
    coco = KeypointHeadSettings()
    text = f"{NAMES}kpt_shape: [17, 2]\nflip_idx: {coco.flip_indices}"
    train, _ = one_image(tmp_path, BOX[:-1] + " 0.5 0.5" * 17, text, keypoints=True)
    assert train.keypoints.names == coco.points


@pytest.mark.parametrize(
    ("rotation", "box"), [("auto", [22.5, 20, 15, 40]), ("ignore", BOX_IN_PIXELS)]
)
def test_fractions_are_of_the_upright_photo(tmp_path, rotation, box):
    make(tmp_path, pairs("images", "labels", "a") | CLASSES)
    write_image(tmp_path / "images/a.jpg", exif=orientation(6))
    train, _, problems = read(tmp_path, exif_rotation=rotation)
    assert train.objects["bbox"].tolist() == [box]
    assert problems == ({"exif_unsure": 1} if rotation == "auto" else {})


def test_labels_without_images_are_checked_but_not_scored(tmp_path):
    make(tmp_path, {"labels/a.txt": BOX, **CLASSES})
    assert read(tmp_path, depth="decode")[2] == {"images_absent": 1}
    with pytest.raises(InputError, match="None of the images"):
        load_evaluation_data(DataSettings(root=str(tmp_path)), "optional", Problems(), None)


def test_the_benchmark_reads_all_that_it_wrote(tmp_path):
    assert yolo_case(tmp_path, 30)["objects"] == sum(
        len(np.loadtxt(file, ndmin=2)) for file in tmp_path.glob("labels/train/*")
    )


@pytest.mark.parametrize(
    ("name", "images", "objects"), [("potholes", 300, 817), ("aquarium", 380, 2552)]
)
def test_real_sets(real_data, name, images, objects):
    train, val, problems = read(real_data / "data" / name)
    assert (len(train) + len(val), len(train.objects) + len(val.objects)) == (images, objects)
    assert problems == {}
