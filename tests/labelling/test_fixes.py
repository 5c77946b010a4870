import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detkit.cli import main
from detkit.ops.masks import MaskPatch
from tests.coco_files import annotation, content, write
from tests.runs import snapshot

MASK = MaskPatch(np.ones((10, 12), bool), 30, 40).to_rle(60, 80)
NEW = {"class": "dog", "bbox": [40, 30, 12, 10], "segmentation": MASK, "model": "best.pt"}
CAT = {"class": "cat", "bbox": [10, 10, 20, 20]}


def fix(label=CAT, proposal=None, image="1.png", **others):
    return {"split": "train", "image": image, "label": label, "proposal": proposal, **others}


@pytest.fixture
def root(tmp_path):
    entries = [annotation(n, n, attributes={"age": n}) for n in range(1, 5)]
    return write(tmp_path / "data/train.json", content(entries, 4), tmp_path / "data").parent


def convert(root, fixes, *words):
    (path := root.parent / "fixes.json").write_text(json.dumps(fixes))
    out = f"output_dir={root.parent / 'out'}"
    return main(["convert", f"data.root={root}", f"convert.fixes={path}", out, *words])


def written(root):
    return json.loads((root.parent / "out/train.json").read_text())["annotations"]


def test_each_kind_of_fix_changes_its_object_alone_and_in_a_copy(root):
    before = snapshot(root)
    assert convert(root, []) == 0
    plain = written(root)
    fixes = [
        fix(),
        fix(proposal={"class": "dog"}, image="2.png"),
        fix(proposal=NEW | {"class": "cat", "confidence": 0.75}, image="3.png"),
        fix(None, NEW, image="4.png"),
    ]
    assert convert(root, fixes) == 0 and snapshot(root) == before
    renamed, moved, same, added = written(root)
    assert renamed == plain[1] | {"id": 1, "category_id": 2} and same == plain[3] | {"id": 3}
    marks = {"mask_source": "model-labelled", "mask_model": "best.pt", "mask_confidence": 0.75}
    assert moved["attributes"] == {"age": 3, **marks}
    assert (moved["category_id"], added["category_id"], added["image_id"]) == (1, 2, 4)
    for entry in (moved, added):
        assert entry["bbox"] == coco_mask.toBbox(entry["segmentation"]).tolist() == NEW["bbox"]
        assert entry["area"] == 120


def test_a_box_that_moves_without_a_new_mask_loses_its_old_one(root, messages):
    assert convert(root, [fix(proposal={"class": "cat", "bbox": [1, 2, 3, 4]})]) == 0
    assert written(root)[0]["segmentation"] == [] and "box has moved: 1 (1.png)" in messages()


def test_equal_labels_are_told_apart_by_their_ids(root):
    entries = [annotation(id, attributes={"name": id}) for id in ("a", "b", "c")]
    write(root / "train.json", content(entries, 1))
    assert convert(root, [fix(CAT | {"annotation_id": "b"})]) == 0
    assert [entry["attributes"]["name"] for entry in written(root)] == ["a", "c"]


def test_fixes_apply_to_other_formats(root):
    yolo = root.with_name("yolo")
    assert main(["convert", f"data.root={root}", "convert.format=yolo", f"output_dir={yolo}"]) == 0
    fixes = [fix(proposal={"class": "dog"}, image="images/train/1.png")]
    assert convert(yolo, fixes, "convert.format=yolo") == 0
    labels = sorted((root.parent / "out/labels/train").iterdir())
    assert [file.read_text()[0] for file in labels] == ["1", "0", "0", "0"]


@pytest.mark.parametrize(
    ("fixes", "cause"),
    [
        ({"fixes": []}, "is not a list of fixes: Expected `array`"),
        ([{"kind": "missing", "image": "1.png"}], "unknown field `kind`"),
        ([fix(proposal=NEW | {"bbox": [1, 1, 0, 5]})], "$[0].proposal.bbox[2]"),
        ([fix(proposal=NEW | {"bbox": [1, 1, float("nan"), 5]})], "$[0].proposal.bbox[2]"),
        ([fix(split="val")], "has no val split"),
        ([fix(), fix(image="9.png")], "fix 2, for 9.png"),
        ([fix(CAT | {"bbox": [11, 10, 20, 20]})], "has no 'cat' at [11.0,"),
        ([fix(CAT | {"class": "dog"})], "has no 'dog' at"),
        ([fix(proposal={"class": "dgo"})], "Did you mean 'dog'?"),
        ([fix(), fix()], "an earlier fix changes the same label"),
        ([fix(None, NEW), fix(None, NEW)], "is there already"),
        ([fix(None, CAT)], "is there already"),
        ([fix(None)], "neither a label nor a proposal"),
        ([fix(None, {"class": "cat"})], "needs a bbox"),
        ([fix(None, CAT | {"bbox": [80, 0, 5, 5]})], "outside the image"),
        ([fix(None, NEW | {"segmentation": MASK | {"size": [80, 60]}})], "not of the image's size"),
        ([fix(None, NEW | {"segmentation": MASK | {"counts": "1"}})], "mask is invalid"),
    ],
)
def test_a_fix_that_does_not_fit_is_named_and_nothing_is_written(root, fixes, cause, messages):
    assert convert(root, fixes) == 2 and not (root.parent / "out").exists()
    assert "fixes.json" in messages() and cause in messages()
