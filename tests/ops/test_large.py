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
def roomy(device):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0]
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if room < 15 << 30:
        pytest.skip("needs 15 GB of memory")
    return device


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_roi_align_reads_past_2_to_the_31(roomy, layout):
    features = torch.empty(SHAPE, device=roomy, memory_format=layout)
    features[-1] = torch.arange(64.0, device=roomy)[:, None, None]
    rois = torch.tensor([[32.0, 1000, 1000, 1020, 1020]], device=roomy)
    pooled = ops.roi_align(features, rois, 2, sampling_ratio=2).cpu()
    torch.testing.assert_close(pooled, torch.arange(64.0)[:, None, None].expand(1, 64, 2, 2))


def test_roi_align_backward_writes_past_2_to_the_31(roomy):
    rois = torch.tensor([[32.0, 1000, 1000, 1020, 1020]], device=roomy)
    grad, levels = torch.ones((1, 64, 2, 2), device=roomy), rois.new_zeros(1, dtype=torch.int64)
    layout = backends.choose(roomy).name == "native"  # the others would convert, and need twice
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
