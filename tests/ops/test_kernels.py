"""Each backend against the oracles, through the unchecked operators that the model calls."""

import functools

import pytest
import torch
from torch.testing import assert_close

from detkit.ops import primitives, reference
from detkit.ops.contract import is_channels_last, memory_format
from tests.ops import cases


def each(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def pool(case, device, dtype=torch.float32, layouts=(True, True)):
    """Return the output and each level's gradient. `layouts`: channels-last input and output."""
    maps, pooled_layout = (memory_format(layout) for layout in layouts)
    features = [
        level.to(device, dtype, copy=True, memory_format=maps).requires_grad_()
        for level in case.features
    ]
    rois = case.rois.to(device, torch.promote_types(dtype, torch.float32))
    pooled = primitives.roi_align(features, rois, case.levels.to(device), *case.pooling, layouts[1])
    assert pooled.dtype == dtype
    assert pooled.is_contiguous(memory_format=pooled_layout)
    grad = case.gradient().to(device, dtype).contiguous(memory_format=pooled_layout)
    return [part.detach().cpu() for part in (pooled, *torch.autograd.grad(pooled, features, grad))]


def oracle(case, geometry=torch.float64, values=torch.float32):
    features = [level.to(values) for level in case.features]
    rest = (case.rois.to(geometry), case.levels, case.pooling, False)
    shapes = [level.shape for level in features]
    return [
        reference.roi_align(features, *rest),
        *reference.roi_align_backward(case.gradient().to(values), shapes, *rest),
    ]


@functools.cache
def exact(name, values=torch.float32):
    return oracle(cases.POOLING[name], values=values)


def assert_near(found, expected, tolerance=1e-5):
    assert_close(found, expected, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", cases.POOLING)
def test_roi_align_agrees_with_the_float64_reference(device, either_backward, name):
    assert_near(pool(cases.POOLING[name], device), exact(name))


@pytest.mark.parametrize("layouts", [(False, False), (False, True), (True, False)], ids=str)
@pytest.mark.parametrize("name", ["7x7", "107-channels"])
def test_roi_align_takes_and_gives_either_layout(device, name, layouts):
    found = pool(cases.POOLING[name], device, layouts=layouts)
    assert_near(found, exact(name))
    assert is_channels_last(found[1]) == layouts[0]


@pytest.mark.parametrize("name", ["aligned-ratio0", "legacy-ratio2", "3-channels"])
def test_roi_align_in_float64(device, either_backward, name):
    assert_near(pool(cases.POOLING[name], device, torch.float64), exact(name), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["300-rois", "264-channels", "3-channels"])
def test_roi_align_rounds_half_features_once(device, either_backward, name, dtype):
    assert_close(
        pool(cases.POOLING[name], device, dtype),
        exact(name, dtype),
        rtol=torch.finfo(dtype).eps / 2,
        atol=1e-5,
        check_dtype=False,
    )


@each(cases.DEGENERATE_POOLING)
@pytest.mark.parametrize("channels_last", [True, False])
def test_roi_align_of_empty_inverted_and_enormous_boxes(
    device, either_backward, case, channels_last
):
    found = pool(case, device, layouts=(channels_last, channels_last))
    assert all(part.isfinite().all() for part in found)
    # In float32: where samples a billion pixels apart fall depends on the rounding.
    assert_near(found, oracle(case, torch.float32))


@each(cases.INVALID_POOLING)
@pytest.mark.parametrize("channels_last", [True, False])
def test_roi_align_gives_zeros_for_invalid_rows(device, either_backward, case, channels_last):
    found = pool(case, device, layouts=(channels_last, channels_last))
    assert found[0].shape == case.gradient().shape
    assert not any(part.any() for part in found)


def test_roi_align_reads_views(device):
    case = cases.pyramid(channels=8, depth=1)
    level = case.features[0].to(device)
    storage = torch.cat([level.new_zeros(1), level.permute(0, 2, 3, 1).flatten()])
    misaligned = storage[1:].view(2, 13, 19, 8).permute(0, 3, 1, 2)
    strided = level.repeat_interleave(2, dim=3)[..., ::2]
    rois = case.rois.to(device).T.contiguous().T
    levels = torch.zeros((), dtype=torch.int64, device=device).expand(len(rois))
    for view in (misaligned, strided):
        pooled = primitives.roi_align([view], rois, levels, *case.pooling, True)
        assert_near(pooled.cpu(), oracle(case)[0])


@functools.cache
def greedy(name, dtype):
    case = cases.NMS[name]
    return reference.nms(case.boxes.to(dtype), *case[1:])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in cases.NMS]
    + [(name, torch.float64) for name in ("images-and-groups", "extreme-at-0.5")],
    ids=str,
)
def test_nms_is_identical_to_the_reference(device, name, dtype):
    boxes, groups, threshold, limit = cases.NMS[name]
    kept = primitives.nms(boxes.to(device, dtype), groups.to(device), threshold, limit)
    assert torch.equal(kept.cpu(), greedy(name, dtype))


def dense_match(candidates, objects):
    """Match by the full IoU matrix, using none of detkit's code."""
    a, b = objects[:, :, None], candidates[:, None]
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    overlap = sides.clamp(min=0).prod(3)
    areas = (a[..., 2:] - a[..., :2]).prod(3) + (b[..., 2:] - b[..., :2]).prod(3)
    iou = overlap / (areas - overlap)
    iou = torch.where(iou > 0, iou, 0)  # [B, G, N]
    if iou.numel() == 0:
        return iou.sum(1), iou.sum(1).long(), iou.any(1)
    return *iou.max(1), ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)


@each(cases.MATCHING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_match_is_identical_to_the_dense_matrix(device, case, dtype):
    case = [boxes.to(dtype) for boxes in case]
    found = primitives.match(*(boxes.to(device) for boxes in case))
    assert_close([part.cpu() for part in found], list(dense_match(*case)), rtol=0, atol=0)


def test_match_in_the_reference_does_not_depend_on_the_chunk(monkeypatch):
    monkeypatch.setattr(reference, "_MATCH_CHUNK", 1)
    case = cases.MATCHING["tied-objects"]
    assert_close(reference.match(*case), dense_match(*case), rtol=0, atol=0)


@each(cases.MATCHING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_match_to_crowds_is_identical_to_the_dense_matrix(device, case, dtype):
    candidates, crowds = (boxes.to(dtype) for boxes in case)
    a, b = crowds[:, :, None], candidates[:, None]
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    overlap, area = sides.clamp(min=0).prod(3), (b[..., 2:] - b[..., :2]).prod(3)
    found = primitives.in_crowd(candidates.to(device), crowds.to(device))
    assert torch.equal(found.cpu(), ((overlap > area / 2) & (overlap > 0)).any(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["7x7", "107-channels"])
def test_roi_align_adds_its_gradient_to_given_maps(device, either_backward, name, dtype):
    case = cases.POOLING[name]
    totals = [torch.ones(x.permute(0, 2, 3, 1).shape, device=device) for x in case.features]
    scales, _, _, ratio, aligned = case.pooling
    given = (case.gradient().to(device, dtype), case.rois.to(device), case.levels.to(device))
    primitives.roi_align_accumulate(totals, *given, scales, ratio, aligned)
    assert_near([total.cpu().permute(0, 3, 1, 2) - 1 for total in totals], exact(name, dtype)[1:])
