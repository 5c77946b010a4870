"""The fast paths' self-test: they are enabled only if they match the plain ones on a tiny model."""

import functools
import logging

import torch
from torch import Tensor, nn

from detkit.config import schema
from detkit.data.pipeline.loader import MicroBatch
from detkit.errors import first_line
from detkit.models.builder import build_rcnn
from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm
from detkit.models.layers.sync_batch_norm import SyncBatchNorm
from detkit.models.rcnn import RCNN
from detkit.ops import fast_paths
from detkit.ops.padded import stable_topk
from detkit.structures import MASK_SIDE, Images, Targets
from detkit.training.ema import ModelEMA
from detkit.training.step import TrainStep

log = logging.getLogger(__name__)

_TINY = {
    "model.backbone.name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.fpn.channels": 8,
    "model.anchors.sizes": [[16], [32], [64], [128], [256]],
    "model.rpn.samples": 16,
    "model.rpn.train_proposals": 20,
    "model.rpn.test_proposals": 20,
    "model.box_head.fc_width": 16,
    "model.box_head.samples": 16,
    "model.mask_head.convs": 1,
    "model.mask_head.channels": 8,
    "model.detections.limit": 4,
    "train.precision": "fp32",  # no autocast
}
_TOLERANCE = 1e-5  # of a tensor's largest value; learning rates are sent as float32


def enable_fast_paths(device: torch.device) -> None:
    """On a GPU, enable the fast paths if they pass the self-test, which runs once per process."""
    if device.type == "cuda":
        _enable_once(device)


@functools.cache
def _enable_once(device: torch.device) -> None:
    failure = find_failure(device)
    fast_paths.set_enabled(device, on=not failure)
    if failure:
        log.warning(
            "The fast paths failed their self-test on %s: %s. Using the plain ones, which are "
            "slower.",
            *(device, failure),
        )


def find_failure(device: torch.device) -> str:
    """Return how the fast paths differ from the plain ones on `device`; empty if they match."""
    were_on = fast_paths.is_enabled(device)
    try:
        expected, actual = (_run_tiny_model(device, fast) for fast in (False, True))
    except (RuntimeError, TypeError) as error:
        return first_line(error)
    finally:
        fast_paths.set_enabled(device, were_on)
    for name, plain in expected.items():
        if not (actual[name] - plain).abs().max() <= _TOLERANCE * plain.abs().max():
            return f"they change {name}"
    return ""


@torch.inference_mode(False)
def _run_tiny_model(device: torch.device, fast: bool) -> dict[str, Tensor]:
    """Predict and train briefly, and return named results. float64 keeps the boxes' order."""
    fast_paths.set_enabled(device, fast)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        # Half-precision scores have ties, and take a different code path from float64.
        results = {"the ranking": stable_topk(torch.randn(2, 5000).to(device, torch.bfloat16), 300)}
        results |= _sync_norm(device, fused=fast and device.type == "cuda")
        model, micro_batch = _random_model().to(device), _random_batch()
        start, average = _weights(model), ModelEMA(model, 0.5)
        results["the detections"] = _detect(model, micro_batch.images.to(device), batched=fast)
        for name, lrs in (("sgd", (1e-3, 3e-3)), ("adamw", (1e-4,))):
            train_step = TrainStep(model, schema.to_settings(_TINY | {"optim.name": name}), device)
            for step, lr in enumerate(lrs):
                results |= train_step([micro_batch], lr)
                average.update(step)
            results[f"{name}'s update"] = _weights(model) - start
        return results | {"the moving average": _weights(average.model) - start}


def _random_model() -> RCNN:
    settings = schema.to_settings(_TINY)
    model = build_rcnn(settings.model, settings.preprocess, num_classes=2).double()
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm):
            for buffer in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                buffer.uniform_(0.5, 1)
    return model


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _random_batch() -> MicroBatch:
    pixels = torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8)
    boxes = torch.tensor([[5, 5, 40, 30], [20, 10, 60, 50]], dtype=torch.float64).repeat(2, 1, 1)
    valid = torch.tensor([[True, True], [True, False]])
    masks = torch.randint(256, (2, 2, MASK_SIDE, MASK_SIDE), dtype=torch.uint8)
    images = Images(pixels, torch.tensor([[64, 96], [62, 92]]))
    return MicroBatch(images, Targets(boxes, valid.long(), valid, masks), seed=0)


@torch.no_grad()
def _detect(model: RCNN, images: Images, batched: bool) -> Tensor:
    chunks = zip(*(field.chunk(1 if batched else 2) for field in images), strict=True)
    return torch.cat([model.predict(Images(*chunk)).boxes for chunk in chunks])


def _sync_norm(device: torch.device, fused: bool) -> dict[str, Tensor]:
    """Run SyncBN forward and backward in this process alone, on rows that include padding."""
    norm = SyncBatchNorm(nn.BatchNorm2d(8)).to(device, torch.float64)
    x, gradient = (torch.randn(2, 4, 8, 3, 5) + 1).to(device, torch.float64)
    normalise = norm.fused if fused else norm.plain
    output = normalise(x.requires_grad_(), torch.arange(4, device=device) < 3, lambda _: None)
    tensors = (
        output,
        norm.running_var,
        *torch.autograd.grad(output, [x, *norm.parameters()], gradient),
    )
    return {"SyncBN": torch.cat([tensor.detach().flatten() for tensor in tensors])}
