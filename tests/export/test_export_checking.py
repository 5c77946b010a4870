import itertools
import math

import pytest
import torch
from PIL import Image

from detkit.config.schema import Settings
from detkit.errors import InputError
from detkit.export.checking import check_export, compare
from detkit.export.near_ties import reruns
from detkit.export.probes import make_probes
from detkit.inference.loading import load_runner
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


def moved(row, count=20, by=5):
    changed = objects(count)
    changed.boxes[row, 0] += by
    return changed


def without(row, count=20):
    return objects(count).select(torch.tensor([r for r in range(count) if r != row]))


def test_one_weak_unmatched_among_many_is_reported_but_passes():
    result = compare(objects(20), moved(19), 0.05)
    assert (result.passed, result.unmatched, result.detections) == (True, 1, 20)


@pytest.mark.parametrize("row", [0, 12])
@pytest.mark.parametrize("change", [moved, without])
def test_one_displayed_detection_that_differs_fails(change, row):
    assert not compare(objects(20), change(row), 0.05, alternatives=[objects(20)]).passed
    assert not compare(change(row), objects(20), 0.05).passed


def test_the_best_detection_counts_below_the_display_threshold_too():
    assert not compare(objects(20), without(0), 0.05, display_threshold=0.95).passed
    assert compare(objects(20), without(1), 0.05, display_threshold=0.95).passed


def test_a_near_tie_excuses_only_the_answer_that_it_gives():
    result = compare(objects(20), moved(0), 0.05, alternatives=[objects(20), moved(0)])
    assert (result.passed, result.unmatched, result.near_ties) == (True, 1, 1)
    for wrong in (without(0), moved(0, by=3), moved(1)):
        assert not compare(objects(20), wrong, 0.05, alternatives=[moved(0)]).passed


def test_each_near_tie_may_be_shown_by_another_rerun():
    both = moved(0)
    both.boxes[3, 0] += 5
    assert not compare(objects(20), both, 0.05, alternatives=[moved(0)]).passed
    assert compare(objects(20), both, 0.05, alternatives=[moved(0), moved(3)]).passed


def two_rivals(margin, winner=None):
    """A detector in which two overlapping boxes' logits differ by `margin`, before NMS."""

    def run(image):
        logits = torch.nn.functional.linear(torch.ones(1), torch.tensor([[2.0], [2.0 - margin]]))
        row = logits.argmax() if winner is None else winner
        boxes = torch.tensor([[0.0, 0, 20, 20], [3, 0, 23, 20]])
        return Instances(boxes[row][None], logits[row].sigmoid()[None], torch.tensor([0]))

    return run


def test_the_check_finds_a_near_tie_by_itself_and_says_so(messages):
    images = [("noise", Image.effect_noise((800, 800), 9))]
    summary = check_export(two_rivals(1e-6), two_rivals(1e-6, 1), images, Settings())
    assert summary["near_ties"] == 1
    assert "1 detections differ at near ties" in messages()
    with pytest.raises(InputError, match="does not give the detections"):
        check_export(two_rivals(2e-3), two_rivals(2e-3, 1), images, Settings())


@pytest.mark.parametrize("fault", ["moved", "missing"])
def test_a_real_model_whose_best_detection_differs_fails(trained, shapes, fault):
    runner, settings, *_ = load_runner(str(trained.best_checkpoint), {"device": "cpu"})
    image = Image.open(shapes / "images/val_001.jpg")

    def faulty(image):
        found = runner(image)
        found.boxes[0] += 1
        return found.select(torch.arange(int(fault == "missing"), len(found.scores)))

    for rerun in itertools.islice(reruns(runner, image), 2):  # noise stays inside the tolerances
        result = compare(runner(image), rerun, 0.05)
        assert result.unmatched == 0 < result.differences["scores"]
    with pytest.raises(InputError, match="does not give the detections"):
        check_export(runner, faulty, [("scene", image)], settings)


def test_in_a_flat_image_ties_may_fall_elsewhere():
    shifted = objects()._replace(boxes=objects().boxes + 64)
    assert not compare(objects(), shifted, 0.05).passed
    assert compare(objects(), shifted, 0.05, is_flat=True).passed
    nothing, weaker = shifted.select(torch.arange(0)), shifted._replace(scores=shifted.scores / 2)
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


def test_an_inverted_box_is_no_near_tie():
    found = objects(5)
    found.boxes[4], found.scores[4] = torch.tensor([240.0, 240, 200, 200]), 0.99
    expected = found.select(torch.arange(4))
    assert not compare(expected, found, 0.05, alternatives=[expected]).passed
