"""A training step and a prediction of Mask R-CNN, from pixels on the host to the end."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from detkit import schema
from detkit.benchmark.timing import Case, Work, compare, matmul_gflops, peak_bytes
from detkit.benchmark.twins import Twins, make_twins
from detkit.data.loader import Part
from detkit.detector import ModelDetector
from detkit.devices import choose_dtype
from detkit.engine.stepper import Stepper, to_device
from detkit.ops.boxes import box_iou
from detkit.ops.masks import paste_mask
from detkit.prediction import make_prediction
from detkit.settings import Settings
from detkit.structures import MASK_SIDE, Category, Images, Targets

_MODELS = {"r18": ("resnet18", (384, 512)), "r50": ("resnet50", (800, 1088))}
# About what a model that is trained on COCO has in each image.
_OBJECTS, _FOREGROUND, _DETECTIONS = 7, 32, 30
_PEERS = ("torchvision", "torchvision, channels last")


def _pixels(size: tuple[int, int]) -> Tensor:
    """uint8 [2, 3, H, W]: clouds with detail at every scale, as photographs have."""
    octaves = [
        F.interpolate(torch.randn(2, 3, n, n), size, mode="bilinear") for n in (4, 16, 64, 256)
    ]
    pixels = (128 + 35 * torch.stack(octaves).sum(0)).clamp(0, 255).to(torch.uint8)
    return pixels.contiguous(memory_format=torch.channels_last)


def _prepare(
    name: str, settings: Settings, device: torch.device
) -> tuple[Twins, list[Any], Images]:
    """The twins, both forms of the peer, and a batch on which the twins were seen to agree."""
    backbone, size = _MODELS[name]
    own = {"train.precision": settings.train.precision, "train.compile": settings.train.compile}
    twins = make_twins(backbone, size[0], own)
    images = Images(_pixels(size), torch.tensor([size] * 2))
    first = to_device(Images(images.pixels[:1], images.sizes[:1]), device)
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    with torch.no_grad():
        ours = twins.ours.to(device).predict(first)
        (theirs,) = twins.theirs.to(device)([first.pixels[0].contiguous() / 255])
    torch.backends.cudnn.allow_tf32 = tf32
    gaps = (theirs["boxes"][:, None] - ours.boxes[0]).abs().amax(2)
    near = (gaps < 0.1) & ((theirs["scores"][:, None] - ours.scores[0]).abs() < 1e-3)
    if not (agreement := near.any(1).float().mean()) >= 0.95:
        raise AssertionError(f"only {agreement:.0%} of the {name} models' detections agree")
    peers = [twins.theirs, copy.deepcopy(twins.theirs).to(memory_format=torch.channels_last)]
    return twins, peers, images


@torch.no_grad()
def _targets(twins: Twins, images: Images, device: torch.device) -> tuple[Targets, int]:
    """Objects that lie where the RPN's proposals cluster, and their foreground RoIs."""
    on_device = to_device(images, device)
    proposals = twins.ours.rpn.train_proposals(twins.ours.features(on_device), on_device.sizes)
    boxes, foreground = [], 0
    for own in proposals.boxes.cpu():
        near = box_iou(own, own) >= 0.5
        misfit = (near.sum(1) + 1 - _FOREGROUND / _OBJECTS).abs() + torch.rand(len(own))
        misfit += 100 * (own[:, 2:] - own[:, :2] < 16).any(1)
        chosen = misfit.argsort()[:_OBJECTS]
        boxes.append(own[chosen])
        foreground += int(near[chosen].any(0).sum()) + _OBJECTS
    steps = torch.linspace(-1, 1, MASK_SIDE)
    disc = 255 * (steps[:, None].hypot(steps) < 1).to(torch.uint8)
    labels = torch.randint(90, (2, _OBJECTS))
    masks = disc.expand(2, _OBJECTS, -1, -1).contiguous()
    return Targets(torch.stack(boxes), labels, labels >= 0, masks), foreground


def _peer_step(
    model: Any, images: Images, targets: Targets, dtype: torch.dtype, device: torch.device
) -> Work:
    size = images.pixels.shape[2:]
    pictures = [picture.contiguous() / 255 for picture in images.pixels]
    assert targets.masks is not None
    labelled = []
    for boxes, labels, grids in zip(targets.boxes, targets.labels, targets.masks, strict=True):
        patches = (
            paste_mask(grid / 255, box, *size) for grid, box in zip(grids, boxes, strict=True)
        )
        masks = torch.stack([torch.from_numpy(patch.to_full(*size)) for patch in patches])
        labelled.append({"boxes": boxes, "labels": labels + 1, "masks": masks.to(torch.uint8)})
    learning = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(learning, lr=0, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def step() -> None:
        optimizer.zero_grad()
        moved = [{key: value.to(device) for key, value in own.items()} for own in labelled]
        with (
            torch.autocast(device.type, enabled=False)
            if dtype == torch.float32
            else torch.autocast(device.type, dtype)
        ):
            losses = model([picture.to(device) for picture in pictures], moved)
        scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def _add_costs(
    case: Case, ours: Work, theirs: Work, device: torch.device, dtype: torch.dtype
) -> Case:
    """`matmul_share` counts the peer's arithmetic, so doing less of it can take it past 1."""
    with FlopCounterMode(display=False) as counter:
        theirs()
    gflop = counter.get_total_flops() / 1e9
    return case | {
        "peak_bytes": peak_bytes(ours, device),
        "peer_peak_bytes": peak_bytes(theirs, device),
        "peer_gflop": gflop,
        "matmul_share": gflop / case["seconds"] / matmul_gflops(device, dtype),
    }


def _train_cases(name: str, settings: Settings, device: torch.device) -> Iterator[Case]:
    twins, peers, images = _prepare(name, settings, device)
    targets, foreground = _targets(twins, images, device)
    dtype, rounds = (
        choose_dtype(settings.train.precision, device),
        3 if device.type == "cpu" else 15,
    )
    stepper = Stepper(twins.ours.train(), twins.settings, device)

    # At a rate of zero the weights stay the same, and so does the work.
    def step(own: Targets = targets) -> None:
        stepper([Part(images, own, seed=0)], rate=0)

    steps = [_peer_step(peer, images, targets, dtype, device) for peer in peers]
    case = compare(
        f"train_step_{name}", step, dict(zip(_PEERS, steps, strict=True)), device, rounds
    )
    yield _add_costs(case, step, steps[0], device, dtype) | {"foreground_rois": foreground}

    if name == "r18":
        # With the foreground capped below what either batch has, only the objects differ.
        cap = {
            "model.box_head.positive_fraction": 16 / 512,
            "train.precision": settings.train.precision,
        }
        stepper = Stepper(
            make_twins("resnet18", 384, cap).ours.to(device).train(), twins.settings, device
        )
        many = Targets._make(None if f is None else f.repeat_interleave(10, 1) for f in targets)
        many = many._replace(
            boxes=many.boxes * torch.linspace(1, 0.5, 10).repeat(_OBJECTS)[:, None]
        )
        few = {"detkit, a tenth of the objects": step}
        case = compare("train_step_r18_crowded", lambda: step(many), few, device, rounds)
        yield case | {
            "peak_bytes": peak_bytes(lambda: step(many), device),
            "peer_peak_bytes": peak_bytes(step, device),
        }


def _infer_case(name: str, settings: Settings, device: torch.device) -> Case:
    twins, peers, images = _prepare(name, settings, device)
    picture = Image.fromarray(images.pixels[0].permute(1, 2, 0).numpy())
    detector = ModelDetector(twins.ours, twins.settings, device)
    limited = schema.update(twins.settings, {"model.detections.limit": _DETECTIONS})
    twins.ours.roi_heads.settings = limited.model.detections
    classes = [Category(id, str(id)) for id in range(90)]

    def ours() -> list[Tensor]:
        return list(make_prediction(detector(picture), classes, picture.size[::-1]).masks or [])

    def peer(model: Any) -> Work:
        model.roi_heads.detections_per_img = _DETECTIONS
        pixels = images.pixels[0].contiguous()
        return torch.no_grad()(lambda: (model([pixels.to(device) / 255])[0]["masks"] >= 0.5).cpu())

    works = dict(zip(_PEERS, map(peer, peers), strict=True))
    case = compare(f"infer_{name}", ours, works, device, 5)
    return _add_costs(case, ours, works[_PEERS[0]], device, torch.float32) | {
        "detections": len(ours())
    }


def run_train(settings: Settings, device: torch.device) -> Iterator[Case]:
    for name in _MODELS:
        yield from _train_cases(name, settings, device)


def run_infer(settings: Settings, device: torch.device) -> Iterator[Case]:
    for name in _MODELS:
        yield _infer_case(name, settings, device)
