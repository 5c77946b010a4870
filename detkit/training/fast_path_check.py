"""Compares the GPU's fast paths with the plain ones on a tiny model, and turns them on if equal."""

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
_TOLERANCE = 1e-5  # of a tensor's largest value; the rates travel in float32


def enable_fast_paths(device: torch.device) -> None:
    """On a GPU, check the fast paths once for each process, and warn if they must stay off."""
    if device.type == "cuda":
        _enable_once(device)


@functools.cache
def _enable_once(device: torch.device) -> None:
    fault = find_failure(device)
    fast_paths.set_enabled(device, on=not fault)
    if fault:
        log.warning(
            "The fast paths failed their self-test on %s: %s. Using the plain ones, which are "
            "slower.",
            *(device, fault),
        )


def find_failure(device: torch.device) -> str:
    """How the fast paths differ from the plain ones on `device`; empty if they do not."""
    were_on = fast_paths.is_enabled(device)
    try:
        wanted, found = (_trial(device, fast) for fast in (False, True))
    except (RuntimeError, TypeError) as error:
        return first_line(error)
    finally:
        fast_paths.set_enabled(device, were_on)
    for name, plain in wanted.items():
        if not (found[name] - plain).abs().max() <= _TOLERANCE * plain.abs().max():
            return f"they change {name}"
    return ""


@torch.inference_mode(False)
def _trial(device: torch.device, fast: bool) -> dict[str, Tensor]:
    """In float64, so that rounding reorders no boxes."""
    fast_paths.set_enabled(device, fast)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        # Ties among scores of half precision, which take another path than float64's.
        results = {"the ranking": stable_topk(torch.randn(2, 5000).to(device, torch.bfloat16), 300)}
        results |= _sync_norm(device, fused=fast and device.type == "cuda")
        model, part = _draw_model().to(device), _draw_batch()
        start, average = _weights(model), ModelEMA(model, 0.5)
        results["the detections"] = _detect(model, part.images.to(device), together=fast)
        for name, lrs in (("sgd", (1e-3, 3e-3)), ("adamw", (1e-4,))):
            train_step = TrainStep(model, schema.to_settings(_TINY | {"optim.name": name}), device)
            for step, lr in enumerate(lrs):
                results |= train_step([part], lr)
                average.update(step)
            results[f"{name}'s update"] = _weights(model) - start
        return results | {"the moving average": _weights(average.model) - start}


def _draw_model() -> RCNN:
    settings = schema.to_settings(_TINY)
    model = build_rcnn(settings.model, settings.preprocess, num_classes=2).double()
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm):
            for buffer in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                buffer.uniform_(0.5, 1)
    return model


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _draw_batch() -> MicroBatch:
    pixels = torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8)
    boxes = torch.tensor([[5, 5, 40, 30], [20, 10, 60, 50]], dtype=torch.float64).repeat(2, 1, 1)
    valid = torch.tensor([[True, True], [True, False]])
    masks = torch.randint(256, (2, 2, MASK_SIDE, MASK_SIDE), dtype=torch.uint8)
    images = Images(pixels, torch.tensor([[64, 96], [62, 92]]))
    return MicroBatch(images, Targets(boxes, valid.long(), valid, masks), seed=0)


@torch.no_grad()
def _detect(model: RCNN, images: Images, together: bool) -> Tensor:
    pieces = zip(*(field.chunk(1 if together else 2) for field in images), strict=True)
    return torch.cat([model.predict(Images(*piece)).boxes for piece in pieces])


def _sync_norm(device: torch.device, fused: bool) -> dict[str, Tensor]:
    """On this process's rows alone, of which some are padding."""
    norm = SyncBatchNorm(nn.BatchNorm2d(8)).to(device, torch.float64)
    x, gradient = (torch.randn(2, 4, 8, 3, 5) + 1).to(device, torch.float64)
    normalise = norm.fused if fused else norm.plain
    output = normalise(x.requires_grad_(), torch.arange(4, device=device) < 3, lambda _: None)
    parts = (
        output,
        norm.running_var,
        *torch.autograd.grad(output, [x, *norm.parameters()], gradient),
    )
    return {"SyncBN": torch.cat([part.detach().flatten() for part in parts])}
