"""Cascade and Keypoint R-CNN detect the same as in the frameworks that their weights come from."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from detkit.checkpoint.convert.coco_classes import COCO_CLASSES
from detkit.checkpoint.convert.importer import import_content
from detkit.checkpoint.restore import prediction_settings, restore_model
from tests.checkpoint import peers
from tests.checkpoint.test_detection_parity import OURS, THEIRS, saved


def test_torchvisions_keypoints_on_a_small_image(shapes, tmp_path):
    def make():
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        head = detection.keypoint_rcnn.KeypointRCNNHeads(256, (32, 32, 32))
        points = detection.keypoint_rcnn.KeypointRCNNPredictor(32, 5)
        parts = {"keypoint_head": head, "keypoint_predictor": points}
        return detection.KeypointRCNN(backbone, 3, **parts, **THEIRS)

    model, image = peers.seed_weights(make), peers.drawn_image(shapes)
    theirs = peers.torchvisions(model, image)
    assert len(theirs.scores) >= 5 and theirs.keypoints.shape[1:] == (5, 3)
    assert peers.matched_share(theirs, peers.ours(saved(model, tmp_path), image, OURS)) == 1


def test_detectron2s_names_for_a_cascade_with_one_mask_for_all_classes(state, tmp_path):
    theirs = {}
    for key, value in peers.to_detectron2(state).items():
        part, _, layer = key.removeprefix("roi_heads.").partition(".")
        if part.startswith("box_"):
            value = value[:4] if "bbox_pred" in key else value
            theirs |= {f"roi_heads.{part}.{n}.{layer}": value + n for n in range(2)}
        else:
            theirs[key] = value[:1] if "mask_head.predictor" in key else value
    (path := tmp_path / "model.pth").touch()
    imported = import_content(theirs, path, None)
    model = restore_model(imported, prediction_settings(imported, "f", {}), "f")
    assert imported.settings["model.mask_head.class_agnostic"] and len(imported.classes) == 3
    last = model.roi_heads.box.stages[-1]
    assert last.deltas.bias.equal(theirs["roi_heads.box_predictor.1.bbox_pred.bias"])


@pytest.mark.slow
def test_torchvisions_keypoints_at_full_size(real_data, tmp_path):
    options = {"weights": None, "weights_backbone": None, "box_detections_per_img": 50}
    model = peers.seed_weights(lambda: detection.keypointrcnn_resnet50_fpn(**options))
    model.roi_heads.box_predictor.cls_score.weight.data *= 0.35
    image = Image.open(real_data / "data/nuts/images/0.jpg").convert("RGB")
    theirs = peers.torchvisions(model, image)
    found = peers.ours(saved(model, tmp_path), image, {"model.detections.limit": 50})
    share = peers.matched_share(theirs, found)
    print(f"torchvision's keypoints: {share:.0%} of {len(theirs.scores)} have a match")
    assert len(theirs.scores) == 50 and share >= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cascade_mask_rcnn_R_50_FPN", "keypoint_rcnn_R_50_FPN"])
def test_detectron2_at_full_size(name, real_data, tmp_path):
    folder, path = real_data / "reference/detectron2", tmp_path / "m.pkl"
    subprocess.run([sys.executable, folder / "make_checkpoint.py", name, path], check=True)
    recorded = json.loads((folder / f"{name}.json").read_text())
    rows = recorded["detections"]
    masks = [coco_mask.decode(row["mask"]).astype(bool) for row in rows if "mask" in row]
    theirs = peers.Found(
        np.array([row["box_xyxy"] for row in rows]),
        np.array([row["score"] for row in rows]),
        np.array([COCO_CLASSES[row["class_index"]].id for row in rows]),
        masks or None,
        None if masks else np.array([row["keypoints_xy_score"] for row in rows]),
    )
    limit = {"model.detections.limit": recorded["max_detections"]}
    found = peers.ours(path, folder / "image.png", limit)
    share = peers.matched_share(theirs, found)
    print(f"detectron2's {name}: {share:.0%} of {len(rows)} have a match")
    assert share >= 0.98
    if not masks:
        print(f"keypoints differ by {np.abs(found.keypoints - theirs.keypoints).max((0, 1))}")
        torch.testing.assert_close(
            found.keypoints[..., 2].astype(float), theirs.keypoints[..., 2], atol=1e-4, rtol=0
        )
