"""How much work the GPU's step is, and that its shortcuts leave the result unchanged."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import maskrcnn_resnet50_fpn

import detkit
from detkit.config import schema
from detkit.data.pipeline.loader import MicroBatch
from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm
from detkit.ops import fast_paths, padded
from detkit.structures import MASK_SIDE, Images, Targets
from detkit.training.ema import ModelEMA
from detkit.training.row_budget import MIN_STEPS
from detkit.training.step import TrainStep
from tests.models import cases
from tests.models import test_cuda_step as step
from tests.models.test_cuda_step import CPU, META, meta_as_a_card  # noqa: F401

SIZE = (800, 1088)
KEYPOINTS = {"model.keypoint_head.enabled": True, "model.keypoint_head.names": ["a", "b"]}


@pytest.fixture(scope="module")
def r50():
    keys = {"pretrained": False, "norm": "frozen", "frozen_stages": 2}
    return detkit.build_model("mask_rcnn_r50_fpn_1x", {"model.backbone": keys}, num_classes=90)


def coco_batch(images=2):
    pixels = torch.zeros((images, *SIZE, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    boxes, valid = torch.zeros(images, 32, 4), torch.ones(images, 32, dtype=torch.bool)
    masks = torch.zeros((images, 32, MASK_SIDE, MASK_SIDE), dtype=torch.uint8)
    targets = Targets(boxes, valid.long(), valid, masks, valid, crowds=boxes)
    return MicroBatch(Images(pixels, torch.tensor([SIZE] * images)), targets, seed=0)


class Trace(TorchDispatchMode):
    """Lists each operator that is not a view, with its arguments; a tensor stands as its shape."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator.namespace != "profiler":
            shapes = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))
            self.calls.append((str(operator), shapes))
        is_fused = str(operator).startswith("aten._fused_")  # not all have a meta kernel
        return None if is_fused else operator(*args, **(kwargs or {}))


def test_cuda_pass_of_r50_dispatches_at_most_900_operators(r50, request):
    model, micro_batch = copy.deepcopy(r50).to(META), coco_batch()
    request.getfixturevalue("meta_as_a_card")
    inputs = [fields.to(META) for fields in micro_batch[:2]]
    with Trace() as trace:
        losses = model(*inputs, torch.arange(96, device=META))
        del losses["foreground_rois"]
        torch.stack(list(losses.values())).sum().backward()
    assert 500 < len(trace.calls) <= 900
    names = [name for name, _ in trace.calls]
    assert not [name for name in names if "upsample" in name or "roi_align_backward" in name]
    finest = (2, SIZE[0] // 4, SIZE[1] // 4, 256)
    zeroed = [given for name, given in trace.calls if "zeros" in name and list(finest) in given[0]]
    assert (len(zeroed), names.count("detkit.roi_align_accumulate.default")) == (1, 3)


def torchvision_flops(foreground):
    """Count the FLOPs of one image's step. Only the layers run, as the sampling needs values."""
    with torch.device("meta"):
        baseline = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
        for name, parameter in baseline.backbone.body.named_parameters():
            parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
        heads = baseline.roi_heads
        with FlopCounterMode(display=False) as counter:
            logits, deltas = baseline.rpn.head(
                list(baseline.backbone(torch.empty(1, 3, *SIZE)).values())
            )
            boxes = heads.box_head(torch.empty(512, 256, 7, 7, requires_grad=True))
            masks = heads.mask_head(torch.empty(foreground, 256, 14, 14, requires_grad=True))
            outputs = [*logits, *deltas, *heads.box_predictor(boxes), heads.mask_predictor(masks)]
            sum(output.sum() for output in outputs).backward()
    return counter.get_total_flops()


def test_cuda_step_with_35_foreground_rois_is_90_percent_of_torchvisions_arithmetic(r50, request):
    model, micro_batch, theirs = (
        copy.deepcopy(r50).to(META),
        coco_batch(),
        2 * torchvision_flops(35),
    )
    request.getfixturevalue("meta_as_a_card")
    train_step = TrainStep(model, schema.to_settings({"train.precision": "fp32"}), META)

    def share():
        with Trace(), FlopCounterMode(display=False) as counter:
            train_step([micro_batch], lr=0.01)
        return counter.get_total_flops() / theirs

    assert share() > 1  # on all rows, as a run starts
    for _ in range(MIN_STEPS):
        train_step.budget.adapt(2 * 35)
    assert 0.8 < share() <= 0.9


@pytest.mark.parametrize(
    "overrides",
    [{"optim.name": "adamw"}, {"optim.name": "sgd", "train.precision": "fp16"}],
    ids=str,
)
def test_cuda_trace_is_the_same_for_any_batch_lr_and_step(request, overrides):
    model, settings = step.make_model(overrides)
    request.getfixturevalue("meta_as_a_card")
    train_step, traces = TrainStep(model.to(META), settings, META), []
    average, scale = ModelEMA(model, 0.9), train_step.state_dict()["scale"]
    for number in range(3):
        micro_batch = step.make_part()._replace(seed=number)
        micro_batch.targets.valid[:, number:] = False
        with Trace() as trace:
            train_step([micro_batch], lr=0.1**number)
            average.update(number)
        traces.append([repr(call) for call in trace.calls])
    assert traces[1] == traces[2]  # the first also makes the optimiser's state
    assert train_step.state_dict()["scale"] is scale


@pytest.mark.parametrize("name", ["resnet50", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_a_bf16_step_gives_every_trainable_parameter_a_gradient(name):
    """The RPN's head runs first without gradients, and autocast keeps the weights that it cast."""
    keys = {"model.backbone.name": name, "model.backbone.norm": "frozen", "train.precision": "bf16"}
    model, settings = step.make_model(keys | {"model.backbone.frozen_stages": 2})
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm):
            norm.weight.fill_(0.5)  # timm starts a block's last at zero, which stops the gradient
    micro_batch = step.make_part()
    micro_batch.targets.boxes[0, 0] = torch.tensor([0, 0, 96, 64])
    TrainStep(model, settings, CPU)([micro_batch], lr=0)
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert [name for name, p in learning.items() if p.grad is None] == []
    idle = [name for name, p in learning.items() if not p.grad.any()]
    assert all(name.startswith("neck.outputs") for name in idle)  # levels that no sample lay on


def take_gpu_paths(monkeypatch):
    monkeypatch.setattr(fast_paths, "_device_types", {"cpu"})


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.anchors.aspect_ratios": [[1], [0.5, 2], [1], [1], [0.5, 1, 2]]},
        {"model.cascade.enabled": True, "model.backbone.gradient_checkpointing": True},
        {"model.fpn.enabled": False, "model.anchors.sizes": [[16, 32]]},
    ],
    ids=["uneven anchors", "cascade", "C4"],
)
def test_cuda_paths_give_the_cpus_losses_and_gradients(monkeypatch, overrides):
    model, batch = cases.make_model(overrides).double(), cases.make_batch()
    batch = batch[0], batch[1]._replace(boxes=batch[1].boxes.double())
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm):
            for buffer in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                buffer.uniform_(0.5, 1)
    expected = copy.deepcopy(cases.take_step(model, batch))
    take_gpu_paths(monkeypatch)
    assert_close(cases.take_step(model, batch), expected)


def test_cuda_norms_follow_a_change_to_their_buffers(monkeypatch):
    model, (images, _) = cases.make_model(), cases.make_batch()
    take_gpu_paths(monkeypatch)
    before = model.features(images)[0]
    model.backbone.body.bn1.bias.data += 1
    after = model.features(images)[0]
    monkeypatch.undo()
    assert not torch.allclose(before, after)
    assert_close(after, model.features(images)[0])


def budgeted_losses(overrides, rows):
    model, (images, targets) = cases.make_model(overrides), cases.make_batch()
    points = torch.cat([targets.boxes.unflatten(2, (2, 2)), torch.ones(2, 3, 2, 1)], dim=3)
    torch.manual_seed(0)
    slots = [] if rows is None else [torch.arange(rows)]
    return model(images, targets._replace(keypoints=points), *slots)


@pytest.mark.parametrize("overrides", [KEYPOINTS, cases.LIVE_NORMS], ids=["keypoints", "norms"])
def test_a_budget_that_holds_the_foreground_changes_no_loss(overrides):
    count = int(budgeted_losses(overrides, 8)["foreground_rois"])
    assert 1 < count < 8
    for rows in (count, 8):
        losses = budgeted_losses(overrides, rows)
        assert losses.pop("foreground_rois") == count
        assert_close(losses, budgeted_losses(overrides, None))
    assert budgeted_losses(overrides, 1)["foreground_rois"] == count


def test_a_short_budget_draws_each_foreground_row_equally_often():
    torch.manual_seed(0)
    valid = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]], dtype=torch.bool)
    draws = torch.stack([padded.sample_rows(valid, torch.arange(3)) for _ in range(2000)])
    assert (draws.sort().values.diff() > 0).all()
    shares = draws.flatten().bincount(minlength=10) / 2000
    assert_close(shares, valid.flatten() / 2, atol=0.04, rtol=0)
