"""A user's own module that calls `detkit.ops` goes through PyTorch's exporters unchanged."""

import math

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim

from detkit.ops import RoIAlign, batched_nms, multilevel_roi_align, nms, roi_align
from detkit.ops.padded import stable_topk


class Pooling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = RoIAlign((3, 5), 0.25, sampling_ratio=2)

    def forward(self, features, rois):
        levels = [features, features[:, :, ::2, ::2] * 2]
        return self.pool(features, rois), multilevel_roi_align(
            levels, rois, 4, [0.25, 0.125], aligned=True
        )


class OtherPooling(torch.nn.Module):
    def forward(self, features, rois):
        return roi_align(features, rois, 2, 0.3, 3, True), roi_align(
            features, [rois[:, 1:]], (1, 2), 0.25
        )


class Suppression(torch.nn.Module):
    def forward(self, boxes, scores, classes):
        return nms(boxes, scores, 0.5), batched_nms(boxes, scores, classes, 0.3)


def exported(module, example, sides, format):
    """Trace `module` on `example`, and return a function of tensors."""
    if format == "pt2":
        program = torch.export.export(module.eval(), example, dynamic_shapes=sides)
        assert "detkit." not in "".join(str(node.target) for node in program.graph.nodes)
        return program.module()
    program = torch.onnx.export(
        module.eval(), example, dynamic_shapes=sides, opset_version=18, verbose=False
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert {node.domain for node in program.model.graph} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*tensors):
        feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


def boxes(count, extent):
    """Return random boxes, of which some lie outside the image and some are empty or inverted."""
    corners = (torch.rand(count, 2) * 1.4 - 0.2) * extent
    sides = (torch.rand(count, 2) - 0.1) * extent * (torch.rand(count, 2) > 0.05)
    return torch.cat([corners, corners + sides], dim=1)


def pooling_input(count, height, width):
    images = torch.randint(2, (count, 1))
    return torch.randn(2, 3, height, width), torch.cat([images, boxes(count, 4 * width)], dim=1)


@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.parametrize("module", [Pooling, pytest.param(OtherPooling, marks=pytest.mark.slow)])
def test_roi_align(module, format):
    torch.manual_seed(0)
    sides = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    run = exported(module(), pooling_input(7, 20, 30), sides, format)
    for shape in [(200, 50, 64), (0, 9, 9), (1, 33, 12)]:
        given = pooling_input(*shape)
        torch.testing.assert_close(run(*given), module()(*given), atol=1e-4, rtol=0)

    # Where the eager functions raise, a graph cannot; it gives zeros, as the kernels do.
    features, rois = pooling_input(4, 20, 30)
    rois[:3, 1:] = torch.tensor([8.0, 8, 40, 40])
    rois[0, 0], rois[1, 3], rois[2, 2] = 2, math.nan, -math.inf
    assert not run(features, rois)[0][:3].any()


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_nms(format):
    def given(count):
        # Far from the origin and with tied scores, where shifting or an unstable sort goes wrong.
        scores = torch.randint(-5, 5, (count,)).float()
        return boxes(count, 20) + 4000, scores, torch.randint(-2, 2, (count,)) * 1000

    torch.manual_seed(0)
    run = exported(Suppression(), given(9), ({0: Dim.DYNAMIC},) * 3, format)
    for count in (400, 0, 1, 30):
        tensors = given(count)
        torch.testing.assert_close(run(*tensors), Suppression()(*tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_ties_go_to_the_earlier_row(dtype):
    values = torch.tensor([-math.inf, -2.5, -1e-30, -0.0, 0.0, 1e-30, 3, math.inf], dtype=dtype)
    scores = values[torch.randint(8, (2, 3000), generator=torch.Generator().manual_seed(0))]
    expected = scores.argsort(dim=1, descending=True, stable=True)
    for count in (1, 700, 3000):
        assert torch.equal(stable_topk(scores, count), expected[:, :count])
