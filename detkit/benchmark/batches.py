"""A batch like COCO's for the model benchmarks, and torchvision's training step on it."""

from typing import Any

import torch
from torch.nn import functional as F

from detkit.benchmark.timing import Work
from detkit.models.rcnn import RCNN
from detkit.ops.boxes import box_iou
from detkit.ops.masks import paste_mask
from detkit.structures import MASK_SIDE, Images, Targets
from detkit.utils.devices import Fields, autocast, to_device, tuned_convolutions

# About what a model that is trained on COCO has in each image.
OBJECTS, _FOREGROUND = 7, 32


def draw_images(count: int, size: tuple[int, int]) -> Images:
    """Clouds with detail at every scale, as photographs have."""
    octaves = [
        F.interpolate(torch.randn(count, 3, n, n), size, mode="bilinear") for n in (4, 16, 64, 256)
    ]
    pixels = (128 + 35 * torch.stack(octaves).sum(0)).clamp(0, 255).to(torch.uint8)
    return Images(
        pixels.contiguous(memory_format=torch.channels_last), torch.tensor([size] * count)
    )


@torch.no_grad()
def draw_targets(model: RCNN, images: Images, device: torch.device) -> tuple[Targets, int]:
    """Objects that lie where the RPN's proposals cluster, and their foreground RoIs."""
    on_device = to_device(images, device)
    proposals = model.rpn.train_proposals(model.features(on_device), on_device.sizes)
    boxes, foreground = [], 0
    for own in proposals.boxes.cpu():
        near = box_iou(own, own) >= 0.5
        misfit = (near.sum(1) + 1 - _FOREGROUND / OBJECTS).abs() + torch.rand(len(own))
        misfit += 100 * (own[:, 2:] - own[:, :2] < 16).any(1)
        chosen = misfit.argsort()[:OBJECTS]
        boxes.append(own[chosen])
        foreground += int(near[chosen].any(0).sum()) + OBJECTS
    steps = torch.linspace(-1, 1, MASK_SIDE)
    disc = 255 * (steps[:, None].hypot(steps) < 1).to(torch.uint8)
    labels = torch.randint(90, (len(boxes), OBJECTS))
    masks = disc.expand(len(boxes), OBJECTS, -1, -1).contiguous()
    return Targets(torch.stack(boxes), labels, labels >= 0, masks), foreground


def peer_step(
    model: Any, images: Images, targets: Targets, dtype: torch.dtype, device: torch.device
) -> Work:
    """On a GPU it has detkit's advantages: pinned bytes, tuned cuDNN and a fused optimiser."""
    size, is_gpu = images.pixels.shape[2:], device.type == "cuda"
    pictures = [picture.contiguous() for picture in images.pixels]
    pictures = [picture.pin_memory() if is_gpu else picture / 255 for picture in pictures]
    assert targets.masks is not None
    labelled = []
    for boxes, labels, grids in zip(targets.boxes, targets.labels, targets.masks, strict=True):
        patches = (
            paste_mask(grid / 255, box, *size) for grid, box in zip(grids, boxes, strict=True)
        )
        masks = torch.stack([torch.from_numpy(patch.to_full(*size)) for patch in patches])
        own = {"boxes": boxes, "labels": labels + 1, "masks": masks.to(torch.uint8)}
        labelled.append({k: v.pin_memory() for k, v in own.items()} if is_gpu else own)
    learning = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(
        learning, lr=0, momentum=0.9, weight_decay=1e-4, fused=is_gpu or None
    )
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    @tuned_convolutions()
    def step() -> None:
        optimizer.zero_grad()
        moved = [{k: v.to(device, non_blocking=True) for k, v in own.items()} for own in labelled]
        inputs = [own.to(device, non_blocking=True) / 255 if is_gpu else own for own in pictures]
        with autocast(device, dtype):
            losses = model(inputs, moved)
        scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def pinned(fields: Fields, device: torch.device) -> Fields:
    """Where the loader leaves a batch for a GPU."""
    if device.type != "cuda":
        return fields
    moved: Any = (None if field is None else field.pin_memory() for field in fields)
    return type(fields)(*moved)
