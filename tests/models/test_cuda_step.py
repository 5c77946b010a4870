"""The training step never makes the host wait for the device, and compiles as one graph.

Meta and fake tensors have shapes but no values, so no GPU is needed. Autograd refuses fake CUDA
tensors on a machine without one; they therefore take the forward pass, and meta the whole step.
"""

import copy
import functools
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detkit.autoconfig.rules import resolve
from detkit.config.compose import Config
from detkit.data.pipeline.loader import MicroBatch
from detkit.models.builder import build_rcnn
from detkit.structures import MASK_SIDE, Images, MaskPoints, Targets
from detkit.training.ema import ModelEMA
from detkit.training.step import TrainStep
from tests.tiny import ACCURATE, TINY

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
OUR_OPERATORS = {"detkit.roi_align", "detkit.nms", "detkit.match"}


def make_model(overrides=None):
    settings, _ = resolve(Config("quickstart", TINY | (overrides or {})), train=None)
    torch.manual_seed(0)
    return build_rcnn(settings.model, settings.preprocess, num_classes=3), settings


def with_points(part):
    points = MaskPoints(torch.tensor([[0, 1], [0, -1]]), torch.rand(2, 2, 64, 4))
    return part._replace(mask_points=points)


def make_part(height=64, width=96):
    pixels = torch.randint(256, (2, 3, height, width), dtype=torch.uint8)
    boxes = torch.tensor([[5.0, 5, 40, 30], [20, 10, 60, 50], [0, 0, 0, 0]]).repeat(2, 1, 1)
    valid = torch.tensor([[True, True, False], [True, False, False]])
    masks = torch.full((2, 3, MASK_SIDE, MASK_SIDE), 255, dtype=torch.uint8)
    targets = Targets(boxes, valid.long(), valid, masks, valid.clone(), boxes[:, 1:] + 9)
    return MicroBatch(Images(pixels, torch.tensor([[height, width], [50, 70]])), targets, seed=0)


class StallError(AssertionError):
    pass


class NoStalls(TorchDispatchMode):
    """Raises at any operator that would wait for a GPU, and lists the others."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, str(operator.overloadpacket)
        if self.stalls(operator, args, kwargs):
            raise StallError(name)
        self.seen.add(name)
        if name.startswith("aten._fused_"):  # in place, and not all have a meta kernel
            return None
        return operator(*args, **kwargs)

    @staticmethod
    def stalls(operator, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator.overloadpacket in (aten._to_copy, aten.copy_):
            is_copy = operator.overloadpacket is aten.copy_
            source = args[is_copy].device
            target = args[0].device if is_copy else kwargs.get("device") or source
            in_background = kwargs.get("non_blocking") or args[2:] == (True,)
            return source.type != target.type and (target == CPU or not in_background)
        if all(tensor.is_cpu for tensor in tensors):
            return False
        if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            indices = [index for index in args[1] if index is not None]
            return any(index.is_cpu or index.dtype == torch.bool for index in indices)
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return bool(needs_values & set(operator.tags))


def refusing_constants(make):
    """Guard `make`: `torch.tensor(..., device=gpu)` is a blocking copy no dispatch mode sees."""

    def guarded(*args, **kwargs):
        result = make(*args, **kwargs)
        if not result.is_cpu and not isinstance(args[-1], torch.Tensor):
            raise StallError(make.__name__)
        return result

    return guarded


@pytest.fixture
def meta_as_a_card(monkeypatch):
    for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")):
        monkeypatch.setattr(owner, name, refusing_constants(getattr(owner, name)))
    # Autocast, the fused optimisers and the gradient norm check the device's name.
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kw: autocast("cpu", *args, **kw))
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    monkeypatch.setattr(optimizers, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr(_foreach_utils, "_get_foreach_kernels_supported_devices", lambda: ["meta"])


STALLS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "host-index": lambda x: x[torch.arange(2)],
    "read-back": lambda x: x.cpu(),
    "blocking-copy": lambda x: torch.ones(3).to(x.device),
    "constant": lambda x: torch.tensor([1, 2], device=x.device),
}


@pytest.mark.parametrize("stall", STALLS.values(), ids=STALLS)
def test_cuda_stalls_are_noticed(meta_as_a_card, stall):
    with NoStalls(), pytest.raises(StallError):
        stall(torch.ones(3, device=META))


@pytest.mark.parametrize(
    "overrides",
    [
        {"optim.name": "adamw", "train.precision": "bf16"},
        {"optim.name": "sgd", "train.precision": "fp16", "optim.clip_norm": 1.0},
    ],
    ids=["adamw-bf16", "sgd-fp16"],
)
def test_cuda_training_step_never_waits_for_the_device(request, overrides):
    model, settings = make_model(overrides)
    request.getfixturevalue("meta_as_a_card")  # not before: building may make constants
    train_step = TrainStep(model.to(META).train(), settings, META)
    average, batches = ModelEMA(model, 0.9), [make_part(), make_part(96, 128)]
    with NoStalls() as watch:
        report = train_step(batches, lr=0.01)
        average.update(step=1)
    assert {"loss", "loss_mask", "grad_norm"} <= set(report)
    assert all(value.is_meta and value.shape == () for value in report.values())
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    step = {"detkit.roi_align_accumulate", f"aten._fused_{settings.optim.name}_"}
    assert OUR_OPERATORS | step <= watch.seen


FINE = ACCURATE | {"model.mask_head.scoring": True, "model.detections.soft_nms": True}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_cuda_fine_masks_foundation_and_muon_never_wait_either(request, precision):
    model, settings = make_model(FINE | {"train.precision": precision})
    request.getfixturevalue("meta_as_a_card")
    train_step = TrainStep(model.to(META).train(), settings, META)
    with NoStalls() as watch:
        report = train_step([with_points(make_part()), make_part(96, 128)], lr=0.01)
        model.eval().predict(make_part().images.to(META))
    assert {"loss_mask_detail", "loss_mask_score"} <= set(report)
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    assert "aten.baddbmm" in watch.seen


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("overrides", [{}, FINE], ids=["plain", "fine"])
def test_cuda_autocast_keeps_losses_and_boxes_in_float32(monkeypatch, dtype, overrides):
    (model, _), batch, gpu = make_model(overrides), make_part(), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to(gpu)
        with NoStalls() as watch, torch.autocast("cuda", dtype):
            images, targets = batch.images.to(gpu), batch.targets.to(gpu)
            assert model.features(images)[0].dtype == dtype
            losses, found = model.losses(images, targets), model.predict(images)
    results = [*losses.values(), found.boxes, found.scores, found.masks]
    results += found.fine_masks or []
    assert {(result.device, result.dtype) for result in results} == {(gpu, torch.float32)}
    assert watch.seen >= OUR_OPERATORS


@pytest.mark.parametrize(
    ("sizes", "overrides"),
    [
        ([(64, 96)], {}),
        pytest.param([(64, 96), (96, 128), (128, 160)], {}, marks=pytest.mark.slow),
        pytest.param([(64, 96), (96, 128)], FINE, marks=pytest.mark.slow),
    ],
    ids=["one-size", "growing", "fine"],
)
def test_cuda_training_step_compiles_as_one_graph(monkeypatch, sizes, overrides):
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", whole)
    torch.compiler.reset()
    model, settings = make_model(overrides | {"train.compile": True})
    compiled = TrainStep(model, settings, CPU)
    eager = TrainStep(copy.deepcopy(model), make_model(overrides)[1], CPU)
    for size in sizes:
        batches = [with_points(make_part(*size)) if overrides else make_part(*size)]
        torch.testing.assert_close(
            compiled(batches, 0.0), eager(batches, 0.0), rtol=1e-3, atol=1e-5
        )
