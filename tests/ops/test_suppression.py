"""The public NMS functions."""

import math

import pytest
import torch
import torchvision
from torch.fx.experimental.proxy_tensor import make_fx

from detkit import ops
from tests.ops import cases

BOXES = cases.clustered_boxes(300, clusters=12)
SCORES = cases.random_map(300)


def survivors(device, boxes, scores, threshold, dtype=torch.float32):
    boxes, scores = (torch.as_tensor(x).to(device, dtype) for x in (boxes, scores))
    return ops.nms(boxes, scores, threshold).tolist()


def class_by_class(boxes, scores, classes, threshold):
    """Run torchvision's `nms` per class; its `batched_nms` offsets and so rounds the boxes."""
    members = [(classes == label).nonzero()[:, 0] for label in classes.unique()]
    kept = torch.cat([m[torchvision.ops.nms(boxes[m], scores[m], threshold)] for m in members])
    return kept[scores[kept].argsort(descending=True)].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("threshold", [0, 0.3, 0.7, 1.5])
def test_nms_is_torchvisions(device, threshold, dtype):
    expected = torchvision.ops.nms(BOXES.to(dtype), SCORES.to(dtype), threshold).tolist()
    assert survivors(device, BOXES, SCORES, threshold, dtype) == expected


@pytest.mark.parametrize(
    ("boxes", "first_class"),
    [(BOXES, 0), (BOXES - 2000, -2), (BOXES / 50 + 4000, 1200)],
    ids=["plain", "negative", "small-and-far"],
)
def test_classes_never_suppress_each_other(device, boxes, first_class):
    classes = torch.arange(300) % 4 + first_class
    kept = ops.batched_nms(boxes.to(device), SCORES.to(device), classes.to(device), 0.5)
    assert kept.tolist() == class_by_class(boxes, SCORES, classes, 0.5)


@pytest.mark.parametrize("tenths", [1, 3, 5, 6, 7])
def test_an_iou_equal_to_the_threshold_is_kept(device, tenths):
    boxes = [[0, 0, 10, 10], [0, 0, 10, tenths]]
    assert survivors(device, boxes, [2, 1], tenths / 10) == [0, 1]
    assert survivors(device, boxes, [2, 1], tenths / 10 - 1e-6) == [0]


def test_equal_scores_keep_their_order(device):
    boxes = torch.tensor([0, 0, 5, 5]) + 10 * (torch.arange(200) // 2)[:, None]
    assert survivors(device, boxes, [1] * 200, 0.5) == list(range(0, 200, 2))


def test_scores_of_any_sign_and_size_are_ranked(device):
    scores = [-0.0, 0.0, -1e-45, 1e-45, math.inf, -math.inf, -3e38, 3e38, -2, 2, -0.0, 2]
    boxes = torch.tensor([0, 0, 5, 5]) + 10 * torch.arange(len(scores))[:, None]
    assert survivors(device, boxes, scores, 0.5) == [4, 7, 9, 11, 3, 0, 1, 10, 2, 8, 6, 5]


@pytest.mark.parametrize("box", [[3, 3, 3, 3], [8, 8, 2, 2], [-3e38, -3e38, 3e38, 3e38]])
def test_duplicates_without_a_usable_area_are_both_kept(device, box):
    assert survivors(device, [box, box], [1, 2], 0.5) == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_boxes_are_compared_in_float32(device, dtype):
    boxes = [[0, 0, 1024, 1024], [0, 0, 1024, 1016]]  # areas beyond float16
    with torch.autocast(device.type, torch.float16):
        assert survivors(device, boxes, [1, 2], 0.99, dtype) == [1]
        assert survivors(device, boxes, [1, 2], 0.9925, dtype) == [1, 0]


def test_no_boxes(device):
    boxes, scores = BOXES[:0].to(device), SCORES[:0].to(device)
    for kept in (ops.nms(boxes, scores, 0.5), ops.batched_nms(boxes, scores, scores.long(), 0.5)):
        assert (kept.shape, kept.dtype, kept.device) == ((0,), torch.int64, boxes.device)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_values_name_their_row(device, value):
    boxes, scores = BOXES.clone(), SCORES.clone()
    boxes[17, 2], scores[5] = value, math.nan
    with pytest.raises(ValueError, match="boxes row 17 has a corner that is not finite"):
        survivors(device, boxes, SCORES, 0.5)
    with pytest.raises(ValueError, match="scores row 5 is not a number"):
        survivors(device, BOXES, scores, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BOXES[:, :3], SCORES, SCORES, 0.5), r"shape \[K, 4\]"),
        ((BOXES, SCORES[1:], SCORES, 0.5), r"scores must have shape \[300\]"),
        ((BOXES, SCORES, SCORES[1:], 0.5), r"idxs must have shape \[300\]"),
        ((BOXES, SCORES, SCORES, math.nan), "iou_threshold"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.batched_nms(*arguments)


@pytest.mark.parametrize("spread", [1e-30, 1, 1e30])
def test_the_kernel_ranks_scores_as_a_stable_sort_does(device, spread):
    scores = cases.random_map(700).mul(spread).repeat(3)
    boxes = torch.tensor([0, 0, 5, 5]) + 10 * torch.arange(len(scores))[:, None]
    expected = scores.argsort(descending=True, stable=True).tolist()
    assert survivors(device, boxes, scores, 0.5) == expected


def test_views_with_gaps_and_gradients_are_read_as_their_values(device):
    table = torch.cat([BOXES, SCORES[:, None]], dim=1).to(device).requires_grad_()
    kept = ops.nms(table[:, :4], table[:, 4], 0.5)
    assert kept.tolist() == torchvision.ops.nms(BOXES, SCORES, 0.5).tolist()


@pytest.mark.parametrize("corners", [[0, 3, math.inf, 3], [-math.inf] * 4, [0, 0, 9, math.nan]])
def test_a_bad_box_of_no_area_is_named_too(device, corners):
    with pytest.raises(ValueError, match="boxes row 1 has a corner"):
        survivors(device, [[0, 0, 9, 9], corners], [2, 1], 0.5)


def test_functionalized_calls_read_the_real_values():
    classes = torch.arange(300) % 4
    kept = torch.func.functionalize(ops.batched_nms)(BOXES, SCORES, classes, 0.5)
    assert kept.tolist() == class_by_class(BOXES, SCORES, classes, 0.5)


def test_a_traced_call_follows_new_boxes():
    trace = make_fx(lambda *given: ops.nms(*given, 0.5), _error_on_data_dependent_ops=False)
    traced = trace(BOXES, SCORES)
    assert traced(BOXES, -SCORES).tolist() == torchvision.ops.nms(BOXES, -SCORES, 0.5).tolist()


def test_lazily_negated_scores_are_ranked_by_their_values():
    scores = torch.complex(SCORES, SCORES).conj().imag
    assert scores.is_neg()
    assert ops.nms(BOXES, scores, 0.5).tolist() == torchvision.ops.nms(BOXES, -SCORES, 0.5).tolist()
