"""Sizes at which 32-bit offsets overflow. The RoIAlign tests need about 10 GB of memory."""

import os

import pytest
import torch

from detkit import ops
from detkit.ops import backends, primitives
from tests.ops import cases

pytestmark = pytest.mark.slow
SHAPE = (33, 64, 1024, 1024)  # the last image starts at element 2 ** 31


@pytest.fixture
def large_device(device):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info()[0]
    else:
        free_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if free_bytes < 15 << 30:
        pytest.skip("needs 15 GB of memory")
    return device


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_roi_align_reads_past_2_to_the_31(large_device, layout):
    features = torch.empty(SHAPE, device=large_device, memory_format=layout)
    features[-1] = torch.arange(64.0, device=large_device)[:, None, None]
    rois = torch.tensor([[32.0, 1000, 1000, 1020, 1020]], device=large_device)
    pooled = ops.roi_align(features, rois, 2, sampling_ratio=2).cpu()
    torch.testing.assert_close(pooled, torch.arange(64.0)[:, None, None].expand(1, 64, 2, 2))


def test_roi_align_backward_writes_past_2_to_the_31(large_device):
    rois = torch.tensor([[32.0, 1000, 1000, 1020, 1020]], device=large_device)
    grad, levels = (
        torch.ones((1, 64, 2, 2), device=large_device),
        rois.new_zeros(1, dtype=torch.int64),
    )
    layout = (
        backends.choose(large_device).name == "native"
    )  # the others would convert, and need twice
    (found,) = primitives.roi_align_backward(
        grad, rois, levels, [1.0], SHAPE[0], SHAPE[2:], 2, False, layout
    )
    assert found[-1, :, 1000:, 1000:].sum().item() == pytest.approx(64 * 4)
    assert not found[0].any()


def test_nms_of_400_000_boxes(device):
    objects = torch.tensor([0.0, 0, 5, 5]) + 10 * torch.arange(50)[:, None]
    scores = cases.random_map(400_000)
    kept = ops.nms(objects.repeat(8000, 1).to(device), scores.to(device), 0.5).cpu()
    assert sorted(kept.tolist()) == sorted(
        (scores.view(8000, 50).argmax(0) * 50 + torch.arange(50)).tolist()
    )
