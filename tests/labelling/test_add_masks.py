import json
import sys
import types

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from torch.nn import functional as F

import detkit
from detkit.cli import main
from detkit.config.schema import DataSettings
from detkit.data.attributes import infer_table
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_whole_set
from detkit.labelling import sam
from detkit.labelling.masking import plan_windows
from tests.coco_files import annotation, check, content, square, write
from tests.labelling.tiny_sam import save_tiny_sam
from tests.runs import snapshot


class Thresholder(torch.nn.Module):
    """Has SAM's interface, and takes whatever is bright near a box for its object."""

    config = types.SimpleNamespace(prompt_encoder_config=types.SimpleNamespace(image_size=1024))
    encoded, stops_at = 0, None

    def get_image_embeddings(self, pixels):
        if self.encoded == self.stops_at:
            raise KeyboardInterrupt
        self.encoded += 1
        return F.avg_pool2d(pixels.mean(1), 4)[0]

    def forward(self, image_embeddings, input_boxes, multimask_output):
        logits = torch.full((1, input_boxes.shape[1], 1, 256, 256), -2.0)
        for row, (x1, y1, x2, y2) in enumerate((input_boxes[0] / 4).int().tolist()):
            near = np.s_[max(y1 - 2, 0) : y2 + 3, max(x1 - 2, 0) : x2 + 3]
            logits[0, row, 0][near] = image_embeddings[near]
        scores = torch.full(logits.shape[:3], 0.9)
        return types.SimpleNamespace(pred_masks=logits, iou_scores=scores)


@pytest.fixture
def model(monkeypatch):
    model = Thresholder()
    monkeypatch.setattr(sam, "_load", lambda name: model)
    return model


def disc(box, size):
    image, (x, y, width, height) = Image.new("L", size[::-1]), box
    ImageDraw.Draw(image).ellipse((x, y, x + width - 1, y + height - 1), 255)
    return np.asarray(image) > 0


def discs(root, boxes, size=(60, 80), images=1, others=()):
    """A set of boxes around bright discs, the same in each image."""
    entries = [
        annotation(100 * image + row, image, box=box, segmentation=...)
        for image in range(1, images + 1)
        for row, box in enumerate(boxes)
    ]
    write(root / "train.json", content([*entries, *others], images, size=size))
    pixels = np.any([disc(box, size) for box in boxes], 0) * np.uint8(255)
    for image in range(1, images + 1):
        Image.fromarray(pixels).convert("RGB").save(root / f"{image}.png")
    return root


def run(root, *words):
    return main(["add_masks", f"data.root={root}", f"output_dir={root.parent / 'out'}", *words])


def written(root):
    return json.loads((root.parent / "out/train.json").read_text())["annotations"]


def iou_with_disc(entry):
    mask = coco_mask.decode(entry["segmentation"]) > 0
    true = disc([round(value) for value in entry["bbox"]], mask.shape)
    return (mask & true).sum() / (mask | true).sum()


def test_boxes_get_marked_masks_and_the_rest_stays(model, tmp_path, messages):
    others = [
        annotation(1, box=(60, 5, 10, 10)),
        annotation(2, box=(50, 40, 20, 15), segmentation=..., attributes={"note": "dark"}),
        annotation(3, box=(5, 5, 70, 50), segmentation=..., iscrowd=1),
    ]
    root = discs(tmp_path / "data", [(4, 6, 30, 20), (10, 35, 21, 21)], others=others)
    before = snapshot(root)
    assert run(root) == 0 and snapshot(root) == before and model.encoded == 1
    first, second, own, doubtful, crowd = written(root)
    for entry in (first, second):
        assert iou_with_disc(entry) > 0.95 and entry["area"] < 0.85 * np.prod(entry["bbox"][2:])
        assert entry["attributes"] == {
            "mask_source": "model-labelled",
            "mask_model": "facebook/sam2.1-hiera-tiny",
            "mask_confidence": 0.9,
        }
    assert first["bbox"] == [4, 6, 30, 20]
    assert own["segmentation"] == [square(60, 5, 10)] and "attributes" not in own
    assert doubtful["segmentation"] == crowd["segmentation"] == []
    assert doubtful["attributes"] == {"note": "dark"} and "or less: 1." in messages()
    assert check(tmp_path / "out")[0].objects["has_mask"].tolist() == [1, 1, 1, 0, 0]
    assert (tmp_path / "out/report.html").read_text().count("<img") == 3


def test_small_objects_in_a_large_image_are_segmented_on_crops(model, tmp_path):
    boxes = [(20, 30, 16, 16), (60, 30, 18, 14), (3000, 900, 16, 16), (1000, 100, 700, 800)]
    root = discs(tmp_path / "data", boxes, size=(1100, 4000))
    assert run(root) == 0 and model.encoded == 3
    assert min(map(iou_with_disc, written(root))) > 0.85  # in the whole image, each is one cell


@pytest.mark.parametrize("size", [(480, 640), (1000, 1023), (3000, 5000), (40, 9000)])
def test_each_box_lies_in_one_window_that_shows_it_large_enough(size):
    random, limits = np.random.default_rng(0), np.array(size[::-1])
    sides = np.minimum(2 ** random.uniform(1, 11, (500, 2)), limits)
    corners = random.uniform(0, limits - sides)
    boxes = np.hstack([corners, corners + sides])
    windows = plan_windows(size, boxes)
    assert sorted(row for rows in windows.values() for row in rows) == list(range(500))
    assert (len(windows) == 1) == (max(size) < 1024)
    for window, rows in windows.items():
        assert (boxes[rows, :2] >= window[:2]).all() and (boxes[rows, 2:] <= window[2:]).all()
        side = max(np.subtract(window[2:], window[:2]))
        assert side < 1024 or (64 * sides[rows].max(1) >= side).all()


def test_16_bits_are_shown_to_the_model_between_their_levels(model, tmp_path):
    data = content([annotation(box=(4, 6, 30, 20), segmentation=...)], 1)
    data["images"][0]["file_name"] = "1.tif"
    root = write(tmp_path / "data/train.json", data).parent
    tifffile.imwrite(root / "1.tif", disc((4, 6, 30, 20), (60, 80)) * np.uint16(200) + 3000)
    assert run(root) == 0 and iou_with_disc(written(root)[0]) > 0.95


def test_a_stopped_job_resumes_and_a_changed_box_is_done_again(model, tmp_path, messages):
    root = discs(tmp_path / "data", [(4, 6, 30, 20)], images=4)
    model.stops_at = 3
    assert run(root) == 130 and "resume=true" in messages()
    model.stops_at = None
    assert run(root, "resume=true", "add_masks.model=other") == 2
    assert "had add_masks.model=facebook" in messages()
    assert run(root, "resume=true") == 0 and model.encoded == 4
    resumed = written(root)
    assert run(root, "resume=true", "add_masks.min_confidence=0.95") == 0 and model.encoded == 4
    assert not any(entry["segmentation"] for entry in written(root))
    assert run(root) == 0 and model.encoded == 8 and written(root) == resumed
    data = json.loads((root / "train.json").read_text())
    data["annotations"][0]["bbox"][2] = 15
    write(root / "train.json", data)
    assert run(root, "resume=true") == 0 and model.encoded == 9
    assert written(root)[0]["area"] < 0.6 * resumed[0]["area"]


def test_what_cannot_work_is_refused_before_the_model_runs(model, tmp_path, messages):
    root = discs(tmp_path / "data", [(4, 6, 30, 20)])
    write(tmp_path / "out/train.json", {"images": []})
    assert run(root) == 2 and "train.json, which detkit did not write" in messages()
    (root / "1.png").unlink()
    assert run(root) == 2 and "needs the images" in messages() and model.encoded == 0


def test_it_neither_replaces_its_input_nor_mixes_with_a_converted_set(model, shapes, tmp_path):
    out = detkit.convert(shapes, {"output_dir": tmp_path / "out"})
    assert run(discs(tmp_path / "data", [(4, 6, 30, 20)])) == 0
    assert not (out / "val.json").exists()
    with pytest.raises(detkit.InputError, match="would replace"):
        detkit.convert(out, {"output_dir": out})


def test_the_marks_are_no_targets_for_an_extra_head(model, tmp_path):
    assert run(discs(tmp_path / "data", [(4, 6, 30, 20)])) == 0
    train = read_whole_set(DataSettings(root=str(tmp_path / "out")), Problems())["train"]
    assert len(train.attributes) == 3 and infer_table(train.attributes) == ({}, [])


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert run(discs(tmp_path / "data", [(4, 6, 30, 20)])) == 2 and "`sam` extra" in messages()


def test_a_model_of_transformers_runs_from_a_folder(tmp_path, messages):
    save_tiny_sam(tmp_path / "random-sam")
    root = discs(tmp_path / "data", [(4, 6, 30, 20)])
    keys = {"add_masks.model": tmp_path / "random-sam", "add_masks.min_confidence": 0}
    assert detkit.add_masks(root, keys | {"output_dir": tmp_path / "out"}) == tmp_path / "out"
    assert written(root)[0]["attributes"]["mask_model"] == "random-sam"
    (tmp_path / "random-sam/model.safetensors").write_bytes(b"damaged")
    for name in (tmp_path / "random-sam", "nobody/nothing"):
        assert run(root, f"add_masks.model={name}") == 2
        assert f"add_masks.model={name} cannot be loaded" in messages()
