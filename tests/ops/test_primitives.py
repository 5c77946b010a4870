"""How the operators are registered with PyTorch."""

import pytest
import torch
from torch.library import opcheck

from detkit import ops
from detkit.ops import primitives
from detkit.ops.contract import memory_format
from tests.ops import cases


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck_roi_align(device, channels_last):
    case = cases.pyramid(channels=3, count=2, depth=2)
    layout = memory_format(channels_last)
    features = [x.to(device, copy=True, memory_format=layout) for x in case.features]
    features = [level.requires_grad_() for level in features]
    rows = (case.rois.to(device), case.levels.to(device))
    opcheck(primitives.roi_align, (features, *rows, *case.pooling, channels_last))
    backward = (case.pooling.scales, 2, [13, 19, 6, 9], 2, True, channels_last)
    opcheck(primitives.roi_align_backward, (case.gradient().to(device), *rows, *backward))


def test_opcheck_nms_and_match(device):
    boxes, groups, threshold, limit = cases.nms_case(20, images=2, groups=2)
    opcheck(primitives.nms, (boxes.to(device), groups.to(device), threshold, limit))
    opcheck(primitives.match, tuple(x.to(device) for x in cases.MATCHING["tied-objects"]))


def test_public_roi_align_compiles_as_one_graph():
    inputs = (cases.random_map(2, 3, 9, 9), cases.random_rois(4, 2, 9), 3)
    compiled = torch.compile(ops.roi_align, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), ops.roi_align(*inputs))


def test_shapes_that_would_mislead_a_kernel_are_refused():
    case = cases.pyramid()
    boxes, groups, *_ = cases.nms_case(20, images=3)
    with pytest.raises(ValueError, match="levels must be int64"):
        primitives.roi_align(case.features, case.rois, case.levels[1:], *case.pooling, True)
    with pytest.raises(ValueError, match="groups must be int64"):
        primitives.nms(boxes, groups.int(), 0.5, 5)
    with pytest.raises(ValueError, match="float32 or float64"):
        primitives.nms(boxes.half(), groups, 0.5, 5)
    with pytest.raises(ValueError, match="shared or given per image"):
        primitives.match(boxes[:2], boxes)
