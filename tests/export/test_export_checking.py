import math

import pytest
import torch

from detkit.export.checking import compare
from detkit.export.probes import make_probes
from detkit.structures import Instances


def objects(count=4):
    corners = 30 * torch.arange(count)[:, None] + torch.tensor([0.0, 0, 20, 20])
    scores, labels = torch.linspace(0.9, 0.3, count), torch.arange(count) % 2
    return Instances(corners, scores, labels, torch.full((count, 28, 28), 0.5))


def nudged(field, amount, count=4):
    changed = objects(count)
    getattr(changed, field).view(-1)[0] += amount
    return changed


@pytest.mark.parametrize(
    ("field", "harmless", "harmful"),
    [("boxes", 0.04, 0.06), ("scores", 9e-4, 2e-3), ("masks", 5e-3, 0.02), ("labels", 0, 1)],
)
def test_each_output_is_held_to_its_tolerance(field, harmless, harmful):
    near, far = (compare(objects(), nudged(field, by), 0.05) for by in (harmless, harmful))
    assert (near.passed, near.unmatched) == (True, 0)
    assert (far.passed, far.unmatched) == (False, 1)
    if field != "labels":
        assert far.differences[field] == pytest.approx(harmful, rel=1e-3)


@pytest.mark.parametrize("field", ["boxes", "scores", "masks"])
def test_nan_fails(field):
    assert not compare(objects(), nudged(field, math.nan), 0.05).passed


@pytest.mark.parametrize("rows", [[], [0, 1, 2], [0, 0, 1, 2, 3]])
def test_a_missing_or_duplicate_detection_fails_on_either_side(rows):
    other = objects().select(torch.tensor(rows, dtype=torch.int64))
    assert not compare(objects(), other, 0.05).passed
    assert not compare(other, objects(), 0.05).passed


def test_order_and_scores_at_the_threshold_do_not_count():
    assert compare(objects(), objects().select(torch.tensor([1, 0, 3, 2])), 0.05).unmatched == 0
    assert compare(objects(), objects().select(torch.arange(3)), 0.2995).unmatched == 0


def test_one_unmatched_among_many_is_reported_but_passes():
    result = compare(objects(20), nudged("boxes", 5, 20), 0.05)
    assert (result.passed, result.unmatched, result.detections) == (True, 1, 20)


def test_in_a_flat_image_ties_may_fall_elsewhere():
    moved = objects()._replace(boxes=objects().boxes + 64)
    assert not compare(objects(), moved, 0.05).passed
    assert compare(objects(), moved, 0.05, is_flat=True).passed
    nothing, weaker = moved.select(torch.arange(0)), moved._replace(scores=moved.scores / 2)
    for wrong in (nothing, weaker, nudged("masks", math.nan)):
        assert not compare(objects(), wrong, 0.05, is_flat=True).passed


def test_pixels_are_those_of_the_resized_image():
    assert compare(objects(), nudged("boxes", 0.3), 0.05, downscale=8).passed


def test_probes_try_other_scenes_until_the_model_finds_something():
    shown = []

    def finds_every_third(image):
        shown.append(image)
        return len(shown) % 3 == 0

    (_, blank), *scenes = make_probes(None, finds_every_third)
    assert blank.getbbox() is None
    assert [image for _, image in scenes] == shown[2::3]
    assert {image.size for _, image in make_probes((40, 50), bool)} == {(50, 40)}
