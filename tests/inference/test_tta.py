"""Test-time augmentation."""

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.config import schema
from detkit.images.resizing import input_size
from detkit.inference.tta import choose_flips, detect_in_views, fuse
from detkit.structures import Category, Instances
from tests.export.exports import scene

CLASSES = [Category(id=1, name="left"), Category(id=2, name="right")]


def found(boxes, scores, labels=None, **fields):
    labels = torch.tensor(labels or [0] * len(scores), dtype=torch.int64)
    return Instances(
        torch.tensor(boxes).reshape(-1, 4).float(), torch.tensor(scores), labels, **fields
    )


def test_boxes_are_averaged_by_score_and_a_miss_counts_as_zero():
    first = found([[0, 0, 10, 10], [50, 50, 60, 60]], [0.9, 0.8])
    second = found([[2, 0, 10, 14], [50, 50, 60, 60]], [0.3, 0.6], [0, 1])
    fused = fuse([first, second, found([], [])])
    assert fused.boxes[0].tolist() == pytest.approx([0.5, 0, 10, 11])
    assert fused.scores.tolist() == pytest.approx([0.4, 0.8 / 3, 0.2])
    assert fused.labels.tolist() == [0, 0, 1]


def test_a_stray_keypoint_is_not_averaged_in():
    views = [[20.0, 20, 0.9], [22.0, 20, 0.9], [90.0, 90, 0.3]]
    parts = [found([[0, 0, 100, 100]], [0.5], keypoints=torch.tensor([[v]])) for v in views]
    assert fuse(parts).keypoints[0, 0].tolist() == pytest.approx([21, 20, 0.6])


def perfect(image):
    """Find a hand with two tips, which a reflection turns into the other hand."""
    pixels = np.asarray(image)[..., 0]
    (x1, y1, x2, y2), tips = image.getbbox(), [np.argwhere(pixels == v)[0] for v in (200, 100)]
    is_mirrored = bool((tips[0][1] > tips[1][1]) != (tips[0][0] > tips[1][0]))
    points = torch.tensor([[x + 0.5, y + 0.5, 1] for y, x in tips[:: 1 - 2 * is_mirrored]])
    mask = torch.from_numpy(pixels[y1:y2, x1:x2] > 0).float()
    fields = {"masks": mask[None], "keypoints": points[None].float()}
    return found([[x1, y1, x2, y2]], [0.9], [int(is_mirrored)], **fields)


@pytest.mark.parametrize("flip", ["horizontal", "vertical"])
def test_a_flipped_view_agrees_with_the_plain_one(flip):
    pixels = np.zeros((50, 70, 3), np.uint8)
    pixels[5:33, 10:38] = 50 * np.tri(28, dtype=np.uint8)[..., None]
    pixels[8, 11], pixels[30, 25] = 200, 100
    keys = {"augment.flip_classes": [["left", "right"]], "model.keypoint_head.names": ["l", "r"]}
    settings, image = schema.update(schema.Settings(), keys), Image.fromarray(pixels)
    fused = detect_in_views([(perfect, None), (perfect, flip)], settings, CLASSES, image)
    expected = perfect(image)
    for field in ("boxes", "scores", "labels", "keypoints"):
        torch.testing.assert_close(getattr(fused, field), getattr(expected, field))
    assert (fused.masks[:, ::2, ::2] >= 0.5).equal(expected.masks > 0)


@pytest.mark.parametrize("run", ["trained", "trained_fine"])
def test_a_mirrored_image_gives_the_mirrored_answer(run, shapes, request):
    keys = {"predict.tta": True, "predict.tta_scales": [1]}
    predictor = detkit.Predictor(request.getfixturevalue(run).best_checkpoint, 0.2, settings=keys)
    plain, mirrored = predictor([scene(shapes), scene(shapes).transpose(0)])
    assert len(plain) > 0
    torch.testing.assert_close(96 - mirrored.boxes[:, [2, 0]], plain.boxes[:, [0, 2]])
    for mask, other in zip(plain.masks, mirrored.masks, strict=True):
        assert (other.flip(1) != mask).sum() <= 1 + 0.02 * mask.sum()


@pytest.mark.parametrize("tile", [None, 64])
def test_eval_scores_the_fused_detections(trained_fine, shapes, tmp_path, tile):
    keys = {"data.root": shapes, "predict.tile_size": tile, "output_dir": tmp_path}
    plain, fused = (
        detkit.evaluate(trained_fine.best_checkpoint, keys | {"predict.tta": tta})["segm"]["AP"]
        for tta in (False, True)
    )
    assert fused != plain and fused > 0.7 * plain > 0


def test_without_stored_flips_classes_with_sides_are_not_flipped():
    assert choose_flips(schema.Settings(), [Category(1, "cat")]) == ["horizontal"]
    assert choose_flips(schema.Settings(), [Category(1, "left turn")]) == []


def test_a_wide_image_is_enlarged_too():
    preprocess = schema.PreprocessSettings(short_side=512, max_long_side=800)
    assert input_size((1000, 2000), preprocess, 1.25) == (500, 1000)
