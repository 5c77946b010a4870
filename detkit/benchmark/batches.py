"""A synthetic COCO-like batch for the model benchmarks, and torchvision's training step on it."""

from typing import Any

import torch
from torch.nn import functional as F

from detkit.benchmark.timing import Work
from detkit.models.rcnn import RCNN
from detkit.ops.boxes import box_iou
from detkit.ops.masks import paste_mask
from detkit.structures import MASK_SIDE, BatchPart, Images, Targets
from detkit.utils.devices import autocast, cudnn_benchmark

# Typical counts of objects and of foreground RoIs when training on COCO.
OBJECTS_PER_IMAGE, _FOREGROUND_PER_IMAGE = 7, 32


def random_images(count: int, size: tuple[int, int]) -> Images:
    """Return `count` images of multi-scale noise, with detail at every scale like photographs."""
    octaves = [
        F.interpolate(torch.randn(count, 3, n, n), size, mode="bilinear") for n in (4, 16, 64, 256)
    ]
    pixels = (128 + 35 * torch.stack(octaves).sum(0)).clamp(0, 255).to(torch.uint8)
    return Images(
        pixels.contiguous(memory_format=torch.channels_last), torch.tensor([size] * count)
    )


@torch.no_grad()
def random_targets(model: RCNN, images: Images, device: torch.device) -> tuple[Targets, int]:
    """Return targets placed where the RPN's proposals cluster, and the foreground RoI count."""
    on_device = images.to(device)
    proposals = model.rpn.train_proposals(model.features(on_device), on_device.sizes)
    boxes, foreground = [], 0
    for candidates in proposals.boxes.cpu():
        near = box_iou(candidates, candidates) >= 0.5
        cost = (near.sum(1) + 1 - _FOREGROUND_PER_IMAGE / OBJECTS_PER_IMAGE).abs()
        cost += torch.rand(len(candidates))
        cost += 100 * (candidates[:, 2:] - candidates[:, :2] < 16).any(1)
        chosen = cost.argsort()[:OBJECTS_PER_IMAGE]
        boxes.append(candidates[chosen])
        foreground += int(near[chosen].any(0).sum()) + OBJECTS_PER_IMAGE
    steps = torch.linspace(-1, 1, MASK_SIDE)
    disc = 255 * (steps[:, None].hypot(steps) < 1).to(torch.uint8)
    labels = torch.randint(90, (len(boxes), OBJECTS_PER_IMAGE))
    masks = disc.expand(len(boxes), OBJECTS_PER_IMAGE, -1, -1).contiguous()
    return Targets(torch.stack(boxes), labels, labels >= 0, masks), foreground


def baseline_step(
    model: Any, images: Images, targets: Targets, dtype: torch.dtype, device: torch.device
) -> Work:
    """Return a function that runs one training step of torchvision's `model` on this batch.

    On a GPU it gets detkit's advantages: pinned uint8 input, cuDNN's benchmark mode and a fused
    optimiser.
    """
    size, is_gpu = images.pixels.shape[2:], device.type == "cuda"
    pixels = [image.contiguous() for image in images.pixels]
    pixels = [image.pin_memory() if is_gpu else image / 255 for image in pixels]
    assert targets.masks is not None
    labelled = []
    for boxes, labels, grids in zip(targets.boxes, targets.labels, targets.masks, strict=True):
        patches = (
            paste_mask(grid / 255, box, *size) for grid, box in zip(grids, boxes, strict=True)
        )
        masks = torch.stack([torch.from_numpy(patch.to_full(*size)) for patch in patches])
        item = {"boxes": boxes, "labels": labels + 1, "masks": masks.to(torch.uint8)}
        labelled.append({k: v.pin_memory() for k, v in item.items()} if is_gpu else item)
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(
        trainable, lr=0, momentum=0.9, weight_decay=1e-4, fused=is_gpu or None
    )
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    @cudnn_benchmark()
    def step() -> None:
        optimizer.zero_grad()
        moved = [{k: v.to(device, non_blocking=True) for k, v in item.items()} for item in labelled]
        inputs = [item.to(device, non_blocking=True) / 255 if is_gpu else item for item in pixels]
        with autocast(device, dtype):
            losses = model(inputs, moved)
        scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def pinned(fields: BatchPart, device: torch.device) -> BatchPart:
    """Return the tensors in pinned memory if `device` is a GPU, as the data loader would."""
    if device.type != "cuda":
        return fields
    moved: Any = (None if field is None else field.pin_memory() for field in fields)
    return type(fields)(*moved)
