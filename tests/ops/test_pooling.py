"""The public RoIAlign functions."""

import inspect
import math

import pytest
import torch
import torchvision
from torch.testing import assert_close

from detkit import ops
from detkit.ops.pooling import assign_levels
from tests.ops import cases

FEATURES = cases.random_map(2, 5, 14, 17)
ROIS = cases.random_rois(20, images=2, extent=32)


@pytest.mark.parametrize("name", ["roi_align", "RoIAlign", "nms", "batched_nms"])
def test_signatures_are_torchvisions(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in found]

    assert parameters(ops) == parameters(torchvision.ops)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 3])
def test_values_and_gradients_are_torchvisions(device, ratio, aligned):
    def run(roi_align, device):
        features = FEATURES.to(device, copy=True).requires_grad_()
        pooled = roi_align(features, ROIS.to(device), (3, 4), 0.5, ratio, aligned)
        assert pooled.is_contiguous()
        pooled.square().sum().backward()
        return pooled.cpu(), features.grad.cpu()

    expected = run(torchvision.ops.roi_align, "cpu")
    assert_close(run(ops.roi_align, device), expected, atol=1e-5, rtol=1e-5)


def test_empty_and_inverted_boxes_are_sampled_as_torchvision_does(device):
    rois = torch.nn.functional.pad(cases.DEGENERATE_BOXES[:6], (1, 0))
    for aligned in (False, True):
        pooled = ops.roi_align(FEATURES.to(device), rois.to(device), 3, 1.0, 2, aligned)
        assert_close(pooled.cpu(), torchvision.ops.roi_align(FEATURES, rois, 3, 1.0, 2, aligned))
    assert not ops.roi_align(FEATURES.to(device), rois.to(device), 3, 1.0, 0, True).any()


def test_lists_of_boxes_and_the_module(device):
    boxes = [cases.random_boxes(3, 17), cases.random_boxes(4, 17, seed=1)]
    module = ops.RoIAlign(2, 1.0, 2, aligned=True)
    for given in (boxes, boxes[:1], [boxes[0][:0], boxes[1]]):
        pooled = module(FEATURES.to(device), [part.to(device) for part in given])
        assert_close(pooled.cpu(), torchvision.ops.roi_align(FEATURES, given, 2, 1.0, 2, True))
    assert module(FEATURES.to(device), []).shape == (0, 5, 2, 2)
    assert "aligned=True" in repr(module)


def test_aligned_is_half_a_pixel(device):
    ramp = torch.arange(8.0, device=device).expand(1, 1, 8, 8)
    box = torch.tensor([[0.0, 2, 2, 4, 4]], device=device)
    assert ops.roi_align(ramp, box, 1, aligned=False).item() == 3
    assert ops.roi_align(ramp, box, 1, aligned=True).item() == 2.5


@pytest.mark.parametrize(("x", "value"), [(-1.01, 0), (-1, 1), (4, 4), (4.01, 0)])
def test_samples_count_from_minus_one_to_the_width(device, x, value):
    ramp = torch.arange(1.0, 5, device=device).expand(1, 1, 4, 4)
    box = torch.tensor([[0, x - 0.5, 1, x + 0.5, 2]], device=device)
    assert ops.roi_align(ramp, box, 1, sampling_ratio=1).item() == value


@pytest.mark.parametrize("mode", cases.MODES.values(), ids=cases.MODES)
def test_gradcheck(device, mode):
    features = cases.random_map(2, 1, 3, 4).to(device, torch.float64).requires_grad_()
    rois = cases.random_rois(3, 2, 4).to(device)
    assert torch.autograd.gradcheck(
        lambda x: ops.roi_align(x, rois, 2, 1.0, mode["ratio"], mode["aligned"]),
        features,
        nondet_tol=1e-12,
    )


def test_boxes_get_no_gradient(device):
    rois = ROIS.to(device, copy=True).requires_grad_()
    ops.roi_align(FEATURES.to(device, copy=True).requires_grad_(), rois, 2).sum().backward()
    assert rois.grad is None


def test_multilevel_is_torchvisions_multiscale(device):
    features = [cases.random_map(2, 3, 160 >> n, 160 >> n, seed=n) for n in range(4)]
    boxes = [cases.random_boxes(20, 640, seed, largest=1) for seed in range(2)]
    scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    assert assign_levels(torch.cat(boxes), scales).unique().tolist() == [0, 1, 2, 3]
    baseline = torchvision.ops.MultiScaleRoIAlign(list("0123"), 7, 2)
    expected = baseline(dict(zip("0123", features, strict=True)), boxes, [(640, 640)] * 2)
    moved = ([tensor.to(device) for tensor in group] for group in (features, boxes))
    assert_close(ops.multilevel_roi_align(*moved, 7, scales, 2).cpu(), expected, atol=5e-5, rtol=0)


def test_levels_change_at_exact_powers_of_two():
    sides = torch.tensor([0, 111.9, 112, 223.9, 224, 447.9, 448, 1e30])[:, None]
    levels = assign_levels(sides * torch.tensor([0, 0, 1, 1]), [1 / 4, 1 / 8, 1 / 16, 1 / 32])
    assert levels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_features_do_not_round_the_boxes(device, dtype, autocast):
    features = torch.zeros((1, 1, 2, 1400), dtype=dtype, device=device)
    features[..., 1333] = 1
    box = torch.tensor([[0, 1333.25, 0, 1334.25, 1]], device=device)
    with torch.autocast(device.type, dtype, enabled=autocast):
        pooled = ops.roi_align(features, box, 1, sampling_ratio=1, aligned=True)
    assert (pooled.dtype, pooled.item()) == (dtype, 0.75)


def test_autocast_leaves_float32_features_alone(device):
    inputs = (FEATURES.to(device), ROIS.to(device), 3)
    with torch.autocast(device.type, torch.float16):
        pooled = ops.roi_align(*inputs)
    assert_close(pooled, ops.roi_align(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("index", [2, -1, 0.5, 1e9, math.nan, math.inf])
def test_a_bad_image_index_names_its_row(device, index):
    rois = ROIS.to(device, copy=True)
    rois[7, 0] = index
    with pytest.raises(ValueError, match=r"boxes row 7 .* index of an image in the batch of 2"):
        ops.roi_align(FEATURES.to(device), rois, 3)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_corner_that_is_not_finite_names_its_row(device, value):
    features, rois = FEATURES.to(device), ROIS.to(device, copy=True)
    rois[[4, 9], 3] = value
    with pytest.raises(ValueError, match=r"boxes row 4 has a corner .*2 rows in all"):
        ops.roi_align(features, rois, 3)
    with pytest.raises(ValueError, match=r"boxes\[1\] row 2 has a corner"):
        ops.multilevel_roi_align([features], [rois[:2, 1:], rois[2:, 1:]], 3, [1.0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [ROIS[:, 1:]] * 3}, r"boxes\[2\] has no image"),
        ({"boxes": ROIS[:, 1:]}, r"shape \[K, 5\]"),
        ({"boxes": [ROIS]}, r"boxes\[0\] must have shape \[K, 4\]"),
        ({"boxes": [[0, 0, 1, 1]]}, "must be a tensor"),
        ({"input": FEATURES[0]}, r"\[N, C, H, W\]"),
        ({"input": FEATURES.long()}, "floating-point"),
        ({"output_size": 0}, "output_size"),
        ({"output_size": (1, 2, 3)}, "output_size"),
        ({"spatial_scale": 0}, "spatial scale"),
        ({"spatial_scale": math.nan}, "spatial scale"),
        ({"sampling_ratio": 10**9}, "sampling_ratio"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ops.roi_align(**{"input": FEATURES, "boxes": ROIS, "output_size": 3} | change)


@pytest.mark.parametrize(
    ("features", "scales", "message"),
    [
        ([FEATURES, FEATURES], [0.5, 1], "fine to coarse"),
        ([FEATURES, FEATURES], [1], "one spatial scale for each"),
        ([FEATURES, FEATURES[:1]], [1, 0.5], "same N and C"),
        ([FEATURES, FEATURES.half()], [1, 0.5], "one floating-point dtype"),
    ],
)
def test_a_mismatched_pyramid_is_refused(features, scales, message):
    with pytest.raises(ValueError, match=message):
        ops.multilevel_roi_align(features, ROIS, 3, scales)
