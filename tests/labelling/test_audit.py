import html
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from skimage import measure

import detkit
from detkit.cli import main
from detkit.inference.probing import Opinions
from detkit.ops.boxes import box_iou
from detkit.structures import Instances
from tests.coco_files import annotation, content, square, write
from tests.runs import snapshot
from tests.tiny import TINY

NAMES = ["circle", "triangle", "star"]  # the classes of `trained`; here red, green and blue boxes
SIZE = (120, 160)
HOSTILE = "<script>document.title='run'<img src=x onerror=alert(1)>\"&amp;"


class Oracle:
    """Stands in for `Probe`, as a model that sees every coloured rectangle."""

    def __init__(self, runner, settings, image, *view):
        pixels = np.asarray(image)
        classes = (pixels.argmax(2) + 1) * pixels.any(2)
        parts = measure.regionprops(measure.label(classes), classes)
        self.boxes = torch.tensor([p.bbox for p in parts]).reshape(-1, 4)[:, [1, 0, 3, 2]].float()
        self.labels = torch.tensor([int(p.intensity_max) - 1 for p in parts], dtype=torch.int64)

    def detect(self):
        scores = torch.full((len(self.boxes),), 0.95)
        return Instances(self.boxes, scores, self.labels), self.judge(self.boxes)[1]

    def judge(self, boxes):
        probabilities, corrected = torch.full((len(boxes), 3), 1e-3), boxes
        if len(self.boxes):
            iou, nearest = box_iou(boxes, self.boxes).max(1)
            probabilities[range(len(boxes)), self.labels[nearest]] += 0.9 * iou
            corrected = torch.where(iou[:, None] > 0.15, self.boxes[nearest], boxes)
        return probabilities, Opinions(probabilities, corrected[:, None].expand(-1, 3, -1))

    def embed(self, boxes):
        return [self.judge(boxes)[0]]

    def segment(self, boxes, labels):
        return Instances(boxes, torch.ones(len(boxes)), labels, torch.ones(len(boxes), 28, 28))


@pytest.fixture
def oracle(monkeypatch):
    monkeypatch.setattr("detkit.labelling.survey.Probe", Oracle)


def rectangles(root, prefix=""):
    """Draws ten images, and returns their right labels."""
    random, entries = np.random.default_rng(0), []
    root.mkdir()
    for image in range(1, 11):
        pixels = np.zeros((*SIZE, 3), np.uint8)
        for left, top in [(6, 6), (60, 10), (115, 6), (10, 70), (110, 75)]:
            x, y, width, height = (random.integers(8, size=4) + np.r_[left, top, 16, 16]).tolist()
            pixels[y : y + height, x : x + width, label := len(entries) % 3] = 255
            entries.append(annotation(len(entries) + 1, image, label + 1, (x, y, width, height)))
        Image.fromarray(pixels).save(root / f"{prefix}{image}.png")
    return content(entries, 10, NAMES, prefix, SIZE)


def spoilt(root, prefix=""):
    """Writes the labels with five faults, and returns the right ones."""
    right = rectangles(root, prefix)
    data = json.loads(json.dumps(right))
    entries = data["annotations"]
    entries[6]["category_id"] = 3
    x, y, width, height = entries[12]["bbox"]
    entries[12] = annotation(13, 3, 1, (x + 8, y + 3, width, height))
    entries[18]["segmentation"] = [square(*entries[18]["bbox"][:2], 10)]
    entries.append(annotation("extra", 5, 2, (62, 70, 20, 20)))
    del entries[29]
    write(root / "train.json", data)
    return right


def audit(trained, root, **keys):
    keys |= {"data.root": root, "output_dir": root.parent / "audit"}
    return detkit.audit(trained.best_checkpoint, keys)


def objects(data):
    def pixels(own):
        mask = own["segmentation"]
        mask = coco_mask.frPyObjects(mask, *SIZE)[0] if isinstance(mask, list) else mask
        return coco_mask.decode(mask).tobytes()

    entries = data["annotations"]
    return sorted((e["image_id"], e["category_id"], e["bbox"], pixels(e)) for e in entries)


def corrected(root, fixes):
    keys = {"convert.fixes": fixes, "output_dir": root.parent / "corrected"}
    return json.loads((detkit.convert(root, keys) / "train.json").read_text())


@pytest.mark.parametrize("tiles", [{}, {"predict.tile_size": 96, "predict.tile_overlap": 0.4}])
def test_each_fault_is_found_first_and_its_fix_restores_the_label(tiles, oracle, trained, tmp_path):
    right = spoilt(root := tmp_path / "data")
    before = snapshot(root)
    suspects = audit(trained, root, **tiles)
    assert suspects == json.loads((tmp_path / "audit/suspects.json").read_text())
    assert all(list(s) == ["kind", "image", "annotation_id", "bbox", "score"] for s in suspects)
    assert [s["score"] for s in suspects] == sorted((s["score"] for s in suspects), reverse=True)
    found = {(s["kind"], s["image"], s["annotation_id"]): s["bbox"] for s in suspects[:5]}
    assert found.keys() == {
        ("class", "2.png", 7),
        ("location", "3.png", 13),
        ("location", "4.png", 19),
        ("spurious", "5.png", "extra"),
        ("missing", "6.png", None),
    }
    assert found["missing", "6.png", None] == right["annotations"][29]["bbox"]
    assert found["spurious", "5.png", "extra"] == [62, 70, 20, 20]
    fixes = json.loads((tmp_path / "audit/proposals.json").read_text())
    assert objects(corrected(root, write(tmp_path / "fixes.json", fixes[:5]))) == objects(right)
    assert snapshot(root) == before


def test_right_labels_crowds_and_unknown_classes_are_no_suspects(
    oracle, trained, tmp_path, messages
):
    data = rectangles(root := tmp_path / "data")
    data["annotations"][0] = annotation(1, box=(0, 0, 50, 50), iscrowd=1)
    data["annotations"][7]["category_id"] = 4
    data["categories"].append({"id": 4, "name": "comet"})
    write(root / "train.json", data)
    assert audit(trained, root) == []
    assert "as the model lacks their class: 1 (comet)" in messages()


def test_a_split_without_labels_changes_nothing(oracle, trained, tmp_path, messages):
    spoilt(root := tmp_path / "data")
    expected, unlabelled = audit(trained, root), rectangles(root / "more", "new")
    write(root / "test.json", unlabelled | {"annotations": []})
    assert audit(trained, root) == expected
    assert "test.json has no labels, so it is not audited" in messages()


def test_a_class_may_be_in_the_test_split_alone(oracle, trained, tmp_path, messages):
    data = rectangles(root := tmp_path / "data")
    for role, images in (("train", range(1, 7)), ("val", (7, 8)), ("test", (9, 10))):
        own = {"images": [image for image in data["images"] if image["id"] in images]}
        own["annotations"] = [entry for entry in data["annotations"] if entry["image_id"] in images]
        write(root / f"{role}.json", data | own)
    folder = detkit.convert(root, {"convert.format": "labelme", "output_dir": tmp_path / "shapes"})
    (file := folder / "test/9.json").write_text(file.read_text().replace('"star"', '"comet"', 1))
    audit(trained, folder)
    assert "as the model lacks their class: 1 (comet)" in messages()


def test_the_pages_command_reads_what_a_keypoint_model_was_audited_on(
    oracle, tmp_path, monkeypatch
):
    data = rectangles(root := tmp_path / "my set, a")
    write(root / "instances_train.json", data | {"annotations": data["annotations"][:9]})
    for own in data["annotations"]:
        own["keypoints"] = [*own["bbox"][:2], 2]
    write(root / "person_keypoints_train.json", data)
    poses = {"model.keypoint_head": {"enabled": True, "names": ["corner"]}}
    model = detkit.build_model("quickstart", TINY | poses, num_classes=3)
    monkeypatch.chdir(tmp_path)
    detkit.save(model, "poses.pt", NAMES)
    assert detkit.audit("poses.pt", {"data.root": [root.name], "output_dir": "audit"}) == []
    page = html.unescape((tmp_path / "audit/report.html").read_text())
    write(tmp_path / "fixes.json", [])
    assert main(shlex.split(re.search(r"detkit (convert [^<]*)", page)[1])) == 0
    entries = json.loads((tmp_path / "corrected/train.json").read_text())["annotations"]
    assert sum(own["keypoints"][2] == 2 for own in entries) == 50


def test_other_formats_have_no_annotation_ids(oracle, trained, tmp_path):
    spoilt(root := tmp_path / "data")
    yolo = detkit.convert(root, {"convert.format": "yolo", "output_dir": tmp_path / "yolo"})
    suspects = audit(trained, yolo)
    assert {s["annotation_id"] for s in suspects} == {None} and len(suspects) >= 4
    assert len(corrected(yolo, tmp_path / "audit/proposals.json")["annotations"]) == 50


def test_an_object_is_not_added_twice_where_only_its_masks_box_is_kept(oracle, trained, tmp_path):
    spoilt(tmp_path / "data")
    root = detkit.convert(
        tmp_path / "data", {"convert.format": "yolo", "output_dir": tmp_path / "y"}
    )
    audit(trained, root)
    fixes = json.loads((tmp_path / "audit/proposals.json").read_text())
    added = next(own for own in fixes if not own["label"])
    added["proposal"]["bbox"][2] += 3
    keys = {"convert.fixes": write(tmp_path / "fixes.json", [added]), "convert.format": "yolo"}
    once = detkit.convert(root, keys | {"output_dir": tmp_path / "once"})
    with pytest.raises(detkit.InputError, match="is there already"):
        detkit.convert(once, keys | {"output_dir": tmp_path / "twice"})


def test_the_page_is_worked_by_keyboard_and_saves_what_is_ticked(
    oracle, trained, browser, tmp_path
):
    spoilt(root := tmp_path / "data", HOSTILE)
    kinds = [suspect["kind"] for suspect in audit(trained, root)]
    fixes = json.loads((tmp_path / "audit/proposals.json").read_text())
    url, events = (tmp_path / "audit/report.html").as_uri(), []
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.goto(url)
    assert events == [url] and page.locator("script").count() == 1
    assert HOSTILE in page.locator(".suspect").first.inner_text()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    for key in ["Tab", "ArrowRight", "j", "Space"]:  # the second kind is "missing"
        page.keyboard.press(key)
    assert page.locator(".suspect:visible").count() == kinds.count("missing") == 1
    page.get_by_label("all").first.check()
    other = next(row for row, kind in enumerate(kinds) if kind != "missing")
    for key in ["j"] * (other + 2) + ["k", "Space"]:
        page.keyboard.press(key)
    page.reload()
    for shown in (1, 100):
        audit(trained, root, audit={"shown": shown})
        page.reload()
    assert page.inner_text("#save") == "Save 2 fixes"
    with page.expect_download() as download:
        page.keyboard.press("s")
    assert download.value.suggested_filename == "fixes.json"
    download.value.save_as(saved := tmp_path / "fixes.json")
    rows = sorted([other, kinds.index("missing")])
    assert json.loads(saved.read_text()) == [fixes[row] for row in rows]
    assert sum("attributes" in own for own in corrected(root, saved)["annotations"]) >= 1


@pytest.mark.parametrize("run", ["trained", "trained_fine"])
def test_a_real_model_audits_all_splits_repeatably(run, request, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    data = json.loads((root / "val.json").read_text())
    data["annotations"] = [own for own in data["annotations"] if own["image_id"] != 1]
    write(root / "val.json", data)
    suspects = audit(trained := request.getfixturevalue(run), root, audit={"shown": 3})
    assert ("missing", "val_001.jpg") in [(own["kind"], own["image"]) for own in suspects]
    assert (tmp_path / "audit/report.html").read_text().count("<img") == 6
    assert audit(trained, root) == suspects
    corrected(root, tmp_path / "audit/proposals.json")


def test_what_cannot_be_audited_is_refused(trained, tmp_path, messages):
    labels = write(tmp_path / "data/train.json", content(), tmp_path / "data")
    words = ["audit", f"data.root={labels.parent}", f"output_dir={tmp_path / 'out'}"]
    assert main(words) == 2 and "checkpoint=FILE" in messages()
    assert main([*words, "checkpoint=model.onnx"]) == 2 and "needs its checkpoint" in messages()
    words.append(f"checkpoint={trained.best_checkpoint}")
    assert main(words) == 2 and "knows none of the classes" in messages()
    # Slender, as the model often takes a square of noise for a shape.
    write(labels, content([annotation(n, n, box=(5, 10, 70, 4)) for n in (1, 2)], names=NAMES))
    assert main(words) == 0 and "its audit says little" in messages()
