"""`convert`: the same labels in any format give the same AP."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import detkit
from detkit.cli import main
from detkit.data.rasterizing import encode
from detkit.errors import InputError
from detkit.evaluation.metrics import score
from detkit.images.decoding import read_image
from detkit.ops.masks import MaskPatch
from tests.coco_files import annotation, content, orientation, square, write, write_image
from tests.yolo_files import BOX_IN_PIXELS, NAMES, class_names, make, pairs, read

FORMATS = ["coco", "yolo", "labelme"]
SIZE = 60, 80


def convert(root, folder, format="coco", **keys):
    return detkit.convert(root, {"output_dir": folder, "convert.format": format, **keys})


def random_object(rng, id):
    """A polygon, one of two parts, or an RLE with holes."""
    x, y = rng.integers(30, size=2).tolist()
    mask = [
        [(rng.uniform(0, 6, 8).round(2) + square(x, y, 20)).tolist()],
        [square(x, y, 9), square(x + 12, y + 13, 14)],
        MaskPatch(rng.random((22, 26)) < 0.8, y, x).to_rle(*SIZE),
    ][id % 3]
    rle = encode(mask, *SIZE)
    box = coco_mask.toBbox(rle).tolist()
    if isinstance(mask, list):
        points = np.reshape(mask, (-1, 2))
        box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    image, category = rng.integers(1, [5, 4]).tolist()
    return annotation(id, image, category, box, segmentation=mask, area=int(coco_mask.area(rle)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("source"), np.random.default_rng(0)
    for role in ("train", "val", "test"):
        objects = [random_object(rng, id) for id in range(1, 19)]
        labels = content(objects, 5, ("no", "dog: big", "café"), prefix=f"{role}-")
        write(folder / f"{role}.json", labels, folder / "images")
    return folder


def metrics(root, predictions, folder):
    return detkit.evaluate(
        None, {"predictions": predictions, "data.root": root, "output_dir": folder}
    )


@pytest.fixture(scope="module")
def predictions(source, tmp_path_factory):
    """Noisy copies of the validation objects, as a whole COCO file, which is matched by names."""
    labels, rng = json.loads((source / "val.json").read_text()), np.random.default_rng(1)
    for entry in labels["annotations"]:
        pixels = coco_mask.decode(encode(entry["segmentation"], *SIZE)).astype(bool)
        pixels &= rng.random(SIZE) > rng.uniform(0, 0.5)
        entry["segmentation"] = MaskPatch(pixels, 0, 0).to_rle(*SIZE)
        entry |= {"bbox": (entry["bbox"] + rng.normal(0, 2, 4)).tolist(), "score": rng.random()}
    folder = tmp_path_factory.mktemp("predictions")
    path = write(folder / "found.json", labels)
    return path, metrics(source, path, folder)


@pytest.mark.parametrize("format", FORMATS)
def test_a_round_trip_keeps_the_ap(source, predictions, tmp_path, format):
    path, expected = predictions
    assert all(0.2 < expected[task]["AP"] < 0.8 for task in ("bbox", "segm"))
    there = convert(source, tmp_path / "there", format)
    back = convert(there, tmp_path / "back")
    assert read(there)[0].format == format
    for root in (there, back):
        found = metrics(root, path, tmp_path / "eval")
        for task in ("bbox", "segm"):
            figures = {name: own for name, own in expected[task].items() if type(own) is float}
            assert {name: found[task][name] for name in figures} == pytest.approx(figures)
    test = COCO(back / "test.json")
    assert (len(test.imgs), len(test.anns)) == (5, 18)


def test_the_command_writes_the_repaired_labels_and_leaves_a_whole_root(tmp_path):
    labels = content([annotation(7, 1, 2, area=...), annotation(7, 9)], prefix="sub/")
    write(tmp_path / "in/labels.json", labels, tmp_path / "in")
    assert main(["convert", f"data.root={tmp_path / 'in'}", f"output_dir={tmp_path / 'out'}"]) == 0
    assert [file.name for file in (tmp_path / "out").glob("*.json")] == ["train.json"]
    written = json.loads((tmp_path / "out/train.json").read_text())
    assert written["annotations"] == [annotation(1, 1, 2)]
    assert read((tmp_path / "out").rename(tmp_path / "moved"))[2] == {}


@pytest.mark.parametrize("format", FORMATS)
def test_keypoints_are_kept_without_being_asked_for(tmp_path, format):
    text = f"{NAMES}kpt_shape: [2, 3]\nflip_idx: [1, 0]\nkpt_names: [a, b]"
    line = "1 0.5 0.5 0.25 0.5 0.5 0.25 2 0.45 0.5 2"
    root = make(tmp_path / "in", pairs("images", "labels", "a", line) | {"data.yaml": text})
    train, *_ = read(convert(root, tmp_path / "out", format), keypoints=True)
    assert train.objects["bbox"].tolist() == [BOX_IN_PIXELS]
    assert train.keypoints.names == ["a", "b"]
    assert train.keypoints.points.tolist() == [[[40, 15, 2], [36, 30, 2]]]
    assert train.keypoints.flip_pairs == (None if format == "labelme" else [["a", "b"]])


def rich_set(folder):
    rle = MaskPatch(np.ones((20, 20), bool), 10, 10).to_rle(*SIZE)
    objects = [
        annotation(1, iscrowd=1, segmentation=rle),
        annotation(2, box=(70, 5, 20, 20), attributes={"old": True, "age": 3, "id": "007"}),
        annotation(3, box=(8, 8, 26, 26), segmentation=[square(10, 10, 20)], keypoints=[15, 15, 1]),
    ]
    labels = content(objects, images=1)
    labels["categories"][0]["keypoints"] = ["nose"]
    return write(folder / "labels.json", labels, folder).parent


def test_coco_holds_everything(tmp_path):
    out = convert(rich_set(tmp_path / "in"), tmp_path / "out")
    crowd, described, posed = json.loads((out / "train.json").read_text())["annotations"]
    assert (crowd["iscrowd"], posed["keypoints"], posed["bbox"]) == (1, [15, 15, 1], [8, 8, 26, 26])
    assert described["attributes"] == {"old": True, "age": 3, "id": "007"}


@pytest.mark.parametrize(
    ("format", "losses"),
    [
        ("yolo", ["are crowds", "their attributes", "their keypoints", "differ", "past the edge"]),
        ("labelme", ["hidden keypoints", "differ", "have no objects"]),
    ],
)
def test_what_a_format_cannot_hold_is_counted(tmp_path, messages, format, losses):
    out = convert(rich_set(tmp_path / "in"), tmp_path / "out", format)
    lines = [line for line in messages().splitlines() if f"{out}: 1 " in line]
    assert len(lines) == len(losses) and all(loss in "".join(lines) for loss in losses)


@pytest.mark.parametrize("format", FORMATS)
def test_images_of_one_name_stay_apart(tmp_path, format):
    labels = content(images=3)
    for entry, name in zip(labels["images"], ["val/a.png", "two/a.png", "two/A.jpg"], strict=True):
        entry["file_name"] = name
    write(tmp_path / "in/labels.json", labels, tmp_path / "in")
    train, val, _ = read(convert(tmp_path / "in", tmp_path / "out", format))
    assert (len(set(train.paths.tolist())), val) == (3, None)
    assert sorted(train.objects_per_image()) == [1, 1, 1]


def test_a_photo_that_was_labelled_unrotated_is_saved_so(tmp_path):
    write(tmp_path / "in/labels.json", content(images=1))
    path = write_image(tmp_path / "in/1.png", exif=orientation(6))
    train, _, problems = read(convert(tmp_path / "in", tmp_path / "out", "yolo"))
    assert (train.objects["bbox"].round(3).tolist(), problems) == ([[10, 10, 20, 20]], {})
    assert Image.open(train.paths[0]).tobytes() == read_image(path, None, SIZE).tobytes()


def test_the_frames_of_a_stack_become_files(tmp_path):
    frames = np.random.default_rng(0).integers(4096, size=(2, *SIZE), dtype=np.uint16)
    labels = np.zeros_like(frames)
    labels[:, 10:20, 30:50] = 7
    for name, values in (("cells.tif", frames), ("cells_mask.tif", labels)):
        tifffile.imwrite(tmp_path / name, values, imagej=True, metadata={"axes": "TYX"})
    train, *_ = read(convert(tmp_path, tmp_path / "out"))
    assert train.objects["bbox"].tolist() == [[30, 10, 20, 10]] * 2
    assert np.array_equal([tifffile.imread(path) for path in train.paths.tolist()], frames)


def test_only_its_own_files_are_replaced_and_never_its_input(source, tmp_path):
    out = convert(source, tmp_path / "out", "yolo")
    with pytest.raises(InputError, match="would replace"):
        convert(out, out)
    convert(source, out, **{"convert.copy_images": False})
    assert sorted(file.name for file in out.glob("[!.]*")) == [
        "test.json",
        "train.json",
        "val.json",
    ]
    (out / "val.json").write_text("edited")
    with pytest.raises(InputError, match=r"val\.json, which detkit did not write"):
        convert(source, out)
    assert not (out / "images").exists()


@pytest.mark.slow
def test_yolo_is_read_and_written_as_supervision_reads_it(source, tmp_path):
    supervision = pytest.importorskip("supervision")
    root = convert(source, tmp_path, "yolo")
    _, val, _ = read(root)
    folders = (str(root / name) for name in ("images/val", "labels/val", "data.yaml"))
    theirs = supervision.DetectionDataset.from_yolo(*folders)
    assert theirs.classes == class_names(val)
    results = [
        {
            "image_id": val.paths.tolist().index(path) + 1,
            "category_id": int(label) + 1,
            "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
            "score": 1.0,
        }
        for path, found in theirs.annotations.items()
        for box, label in zip(found.xyxy, found.class_id, strict=True)
    ]
    assert len(results) == len(val.objects)
    assert score(val.to_coco(), results, "bbox").metrics["AP"] == pytest.approx(1)
