"""The same weights give the same detections here as in the framework that they come from."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.models.detection.anchor_utils import AnchorGenerator

from detkit.checkpoint.convert.coco_classes import COCO_CLASSES
from detkit.errors import InputError
from tests.checkpoint import peers

# A short side of 150 pads to an odd number of coarse cells, where the anchors' spacing matters.
THEIRS = {"min_size": 150, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 15}
OURS = {
    "preprocess.short_side": 150,
    "model.rpn.test_proposals": 40,
    "model.detections.limit": 15,
}


def saved(model, folder):
    torch.save(model.state_dict(), folder / "model.pth")
    return folder / "model.pth"


def check_spread(found, min_count):
    """Check that scores and masks vary: saturated or blank ones would agree with any model."""
    assert len(found.scores) >= min_count
    assert np.ptp(found.scores) > 0.02 and np.median(found.scores) < 0.99
    if found.masks is not None:
        assert np.mean([mask.any() for mask in found.masks]) > 0.5


@pytest.mark.parametrize("kind", ["mask_v1", "mask_v2"])
def test_torchvision_on_a_small_image(kind, shapes, tmp_path):
    model, image = peers.torchvision_model(kind, **THEIRS), peers.drawn_image(shapes)
    theirs = peers.torchvisions(model, image)
    check_spread(theirs, 15)
    assert peers.matched_share(theirs, peers.ours(saved(model, tmp_path), image, OURS)) == 1


@pytest.fixture(scope="module")
def small(shapes, tmp_path_factory):
    model, image = peers.small_torchvision_model(**THEIRS), peers.drawn_image(shapes)
    return saved(model, tmp_path_factory.mktemp("small")), image, peers.torchvisions(model, image)


def test_torchvision_with_another_resnet_and_class_count(small):
    path, image, theirs = small
    check_spread(theirs, 15)
    assert peers.matched_share(theirs, peers.ours(path, image, OURS)) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"preprocess.resize": "antialiased"},
        {"model.anchors.rounded": False},
        {"model.roi_align.aligned": True},
        {"model.mask_head.paste": "exact"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_convention_is_needed(small, change):
    path, image, theirs = small
    assert peers.matched_share(theirs, peers.ours(path, image, OURS | change)) < 0.9


def test_anchors_that_the_file_does_not_store_are_settings(shapes, tmp_path):
    sizes, ratios = [[s, 1.5 * s] for s in (16, 32, 64, 128, 256)], [0.3, 1, 4]
    anchors = AnchorGenerator(tuple(map(tuple, sizes)), (tuple(ratios),) * 5)
    model = peers.small_torchvision_model(rpn_anchor_generator=anchors, **THEIRS)
    path, image = saved(model, tmp_path), peers.drawn_image(shapes)
    with pytest.raises(InputError, match=r"6 anchors in each cell, but model\.anchors\.sizes"):
        peers.ours(path, image, OURS)
    given = OURS | {"model.anchors.sizes": sizes, "model.anchors.aspect_ratios": ratios}
    found = peers.ours(path, image, given)
    assert peers.matched_share(peers.torchvisions(model, image), found) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", peers.MODELS)
def test_torchvision_at_full_size(kind, real_data, tmp_path):
    model = peers.torchvision_model(kind)
    path = saved(model, tmp_path)
    for name in ("nuts/images/0.jpg", "coco_tiny/images/000000006818.jpg"):
        image = Image.open(real_data / "data" / name).convert("RGB")
        theirs = peers.torchvisions(model, image)
        check_spread(theirs, 100)
        share = peers.matched_share(theirs, peers.ours(path, image))
        print(f"{kind}, {name}: {share:.0%} of {len(theirs.scores)} have a match")
        assert share >= 0.98


def test_detectron2_at_full_size(real_data, tmp_path):
    folder, name, path = (
        real_data / "reference/detectron2",
        "mask_rcnn_R_50_FPN",
        tmp_path / "m.pkl",
    )
    subprocess.run([sys.executable, folder / "make_checkpoint.py", name, path], check=True)
    rows = json.loads((folder / f"{name}.json").read_text())["detections"]
    theirs = peers.Found(
        np.array([row["box_xyxy"] for row in rows]),
        np.array([row["score"] for row in rows]),
        np.array([COCO_CLASSES[row["class_index"]].id for row in rows]),
        [coco_mask.decode(row["mask"]).astype(bool) for row in rows],
    )
    share = peers.matched_share(theirs, peers.ours(path, folder / "image.png"))
    print(f"detectron2: {share:.0%} of {len(rows)} have a match")
    assert share >= 0.98
