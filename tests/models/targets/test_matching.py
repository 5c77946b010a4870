import pytest
import torch
from torch.profiler import profile
from torchvision.models.detection import _utils as baseline
from torchvision.ops import box_iou

from detkit.models.targets.box_coder import BoxCoder
from detkit.models.targets.matcher import Matcher
from detkit.models.targets.sampler import BalancedPositiveNegativeSampler
from detkit.structures import Targets

MATCHER = Matcher(0.7, 0.3, allow_low_quality_matches=True)


def random_boxes(count, seed):
    draws = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return torch.cat([draws[:, :2] * 200, draws[:, :2] * 200 + 5 + draws[:, 2:] * 60], dim=1)


def as_targets(boxes, valid=None, **more):
    valid = torch.tensor([valid or [True] * len(boxes)])
    return Targets(boxes[None], torch.zeros_like(valid, dtype=torch.int64), valid, **more)


@pytest.mark.parametrize("allow_low_quality_matches", [False, True])
def test_matches_equal_torchvisions(allow_low_quality_matches):
    anchors, boxes = random_boxes(3000, 0), random_boxes(150, 1)
    ours = Matcher(0.7, 0.3, allow_low_quality_matches)(anchors[None], as_targets(boxes))
    theirs = baseline.Matcher(0.7, 0.3, allow_low_quality_matches)(box_iou(boxes, anchors))
    assert torch.equal(ours.positive[0], theirs >= 0)
    assert torch.equal(ours.negative[0], theirs == -1)
    assert torch.equal(ours.objects[ours.positive], theirs[theirs >= 0])


def test_a_box_that_overlaps_no_anchor_makes_none_positive():
    far = torch.tensor([[900.0, 900, 950, 950]])
    matches = MATCHER(random_boxes(1000, 0)[None], as_targets(far))
    assert not matches.positive.any() and matches.negative.all()


def test_a_padded_object_is_no_anchors_best():
    anchors = random_boxes(1000, 0)
    alone = MATCHER(anchors[None], as_targets(anchors[:1]))
    padded = MATCHER(anchors[None], as_targets(anchors[:3], [True, False, False]))
    assert torch.equal(alone.positive, padded.positive) and alone.positive.sum() < 5
    assert torch.equal(alone.negative, padded.negative)


def test_a_crowded_image_needs_no_matrix_of_all_pairs():
    anchors, boxes = random_boxes(100_000, 0), random_boxes(1000, 1)
    with profile(profile_memory=True) as measured:
        matches = MATCHER(anchors[None], as_targets(boxes))
    largest = max(event.self_cpu_memory_usage for event in measured.events())
    assert 0 < largest < len(anchors) * len(boxes) * 4 / 4
    assert matches.positive.sum() >= 500


def test_what_lies_in_a_crowd_is_not_background():
    anchors = torch.tensor([[10.0, 10, 20, 20], [45, 0, 65, 20], [100, 100, 120, 120]])
    crowds = torch.tensor([[[0.0, 0, 50, 50], [0, 0, 0, 0]]])
    matches = MATCHER(anchors[None], as_targets(anchors[2:], crowds=crowds))
    assert matches.negative.tolist() == [[False, True, False]]
    assert matches.positive.tolist() == [[False, False, True]]


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(50, 50, (4, 12)), (2, 50, (2, 14)), (50, 3, (4, 3)), (0, 0, (0, 0))],
)
def test_samples_are_balanced_and_distinct(positives, negatives, expected):
    row = torch.arange(120)[None]
    positive, negative = row < positives, row >= 120 - negatives
    rows, is_positive, valid = BalancedPositiveNegativeSampler(16, 0.25)(positive, negative)
    assert (is_positive.sum(), (valid & ~is_positive).sum()) == expected
    assert positive[0, rows[is_positive]].all() and negative[0, rows[valid & ~is_positive]].all()
    assert len(rows.unique()) == 16 and is_positive[0, : expected[0]].all()


def test_every_row_has_the_same_chance():
    torch.manual_seed(0)
    positive = (torch.arange(20) < 10).expand(4000, -1)
    shares = (
        BalancedPositiveNegativeSampler(8, 0.25)(positive, ~positive).rows.flatten().bincount()
        / 4000
    )
    torch.testing.assert_close(shares, torch.tensor([0.2] * 10 + [0.6] * 10), atol=0.03, rtol=0)


def test_box_coding_equals_torchvisions_and_is_capped():
    boxes, references, coder = random_boxes(50, 0), random_boxes(50, 1), BoxCoder(10, 5)
    deltas = coder.encode(boxes, references)
    torch.testing.assert_close(
        deltas, baseline.BoxCoder((10, 10, 5, 5)).encode_single(boxes, references)
    )
    torch.testing.assert_close(coder.decode(deltas, references), boxes, atol=1e-3, rtol=0)
    wild = coder.decode(torch.tensor([0, 0, 1e4, 1e4]), torch.tensor([0.0, 0, 16, 16]))
    assert (wild[2] - wild[0]).item() == pytest.approx(1000)
