"""The `ops` suite: RoIAlign, NMS and the CPU's layers, sized for an 800 x 1088 batch of two."""

import copy
from collections.abc import Callable, Iterator

import torch
import torchvision
from torch import Tensor, nn

from detkit import ops
from detkit.benchmark.timing import Case, compare
from detkit.ops import layers

_SIZE = (800, 1088)
_STRIDES = (4, 8, 16, 32)
_ROUNDS = 5


def random_boxes(count: int, min_side: float = 16, max_side: float = 400) -> Tensor:
    """Return boxes [count, 4] inside the image, with log-uniform sizes."""
    extent = torch.tensor(_SIZE[::-1])
    size = min_side * (max_side / min_side) ** torch.rand(count, 1)
    sides = size * 2 ** (torch.rand(count, 2) - 0.5)
    corner = torch.rand(count, 2) * (extent - sides)
    return torch.cat([corner, corner + sides], dim=1)


def clustered_boxes(count: int, objects: int) -> Tensor:
    """Return boxes [count, 4] clustered around a few objects, like a detector's output."""
    boxes = random_boxes(objects)[torch.randint(objects, (count,))]
    return boxes + 0.12 * torch.randn(count, 4).clamp(-3, 3) * (boxes[:, 2:] - boxes[:, :2]).repeat(
        1, 2
    )


def _maps(
    strides: tuple[int, ...], layout: torch.memory_format, device: torch.device
) -> list[Tensor]:
    maps = (torch.randn(2, 256, _SIZE[0] // s, _SIZE[1] // s, device=device) for s in strides)
    return [level.contiguous(memory_format=layout).requires_grad_() for level in maps]


def _pooling_cases(
    name: str, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], maps: list[Tensor]
) -> Iterator[Case]:
    device, pooled = maps[0].device, [ours(), theirs()]
    grad = torch.randn_like(pooled[1])

    def backward(side: int) -> tuple[Tensor, ...]:
        return torch.autograd.grad(pooled[side], maps, grad, retain_graph=True)

    torch.testing.assert_close(pooled[0], pooled[1], rtol=0, atol=5e-4)
    torch.testing.assert_close(backward(0), backward(1), rtol=0, atol=5e-4)
    yield compare(name.format("forward"), ours, {"torchvision": theirs}, device, _ROUNDS)
    baseline = {"torchvision": lambda: backward(1)}
    yield compare(name.format("backward"), lambda: backward(0), baseline, device, _ROUNDS)


def _one_level(name: str, layout: torch.memory_format, device: torch.device) -> Iterator[Case]:
    maps = _maps((4,), layout, device)
    boxes = [random_boxes(512, max_side=112).to(device) for _ in range(2)]
    arguments = (maps[0], boxes, 7, 0.25, 2, True)
    yield from _pooling_cases(
        name, lambda: ops.roi_align(*arguments), lambda: torchvision.ops.roi_align(*arguments), maps
    )


def _pyramid(device: torch.device) -> Iterator[Case]:
    maps = _maps(_STRIDES, torch.channels_last, device)
    boxes = [random_boxes(512, max_side=560).to(device) for _ in range(2)]
    named = {str(level): feature for level, feature in enumerate(maps)}
    baseline = torchvision.ops.MultiScaleRoIAlign(list(named), 7, 2)
    yield from _pooling_cases(
        "multilevel_roi_align_{}",
        lambda: ops.multilevel_roi_align(maps, boxes, 7, [1 / s for s in _STRIDES], 2),
        lambda: baseline(named, boxes, [_SIZE] * 2),
        maps,
    )


def _suppression(name: str, function: str, *arguments: Tensor | float) -> Case:
    ours, theirs = getattr(ops, function), getattr(torchvision.ops, function)
    torch.testing.assert_close(ours(*arguments), theirs(*arguments))
    device = ours(*arguments).device
    case = compare(
        name, lambda: ours(*arguments), {"torchvision": lambda: theirs(*arguments)}, device, _ROUNDS
    )
    return case | {"kept": len(ours(*arguments))}


def _layer(name: str, plain: nn.Module, x: Tensor) -> Case:
    """Time the forward pass of a layer on detkit's kernel against PyTorch's own."""
    fast = copy.deepcopy(plain.requires_grad_(False).to(memory_format=torch.channels_last))
    layers.use_fast_kernels(fast)
    torch.testing.assert_close(fast(x), plain(x), rtol=0, atol=5e-4)
    return compare(name, lambda: fast(x), {"torch": lambda: plain(x)}, x.device, _ROUNDS)


def _cpu_layers(device: torch.device) -> Iterator[Case]:
    x = _maps((16,), torch.channels_last, device)[0].detach()
    yield _layer("conv3x3", nn.Conv2d(256, 256, 3, padding=1), x)
    yield _layer("conv1x1", nn.Conv2d(256, 1024, 1), x)
    yield _layer("linear", nn.Linear(256 * 7 * 7, 1024), torch.randn(1024, 256 * 7 * 7))


def run_ops(device: torch.device) -> Iterator[Case]:
    """Time each operator against torchvision's or torch's, once their results agree."""
    yield from _one_level("roi_align_{}", torch.channels_last, device)
    yield from _one_level("roi_align_{}_channels_first", torch.contiguous_format, device)
    yield from _pyramid(device)

    def scored(boxes: Tensor) -> tuple[Tensor, Tensor]:
        return boxes.to(device), torch.randperm(len(boxes), device=device) / len(boxes)

    yield _suppression("nms", "nms", *scored(clustered_boxes(5000, 50)), 0.5)
    # Integer corners, so that torchvision's offsetting of the boxes by level rounds nothing.
    candidates = scored(clustered_boxes(10_000, 100).clamp(min=0).round())
    levels = torch.arange(10_000, device=device) % 5
    yield _suppression("batched_nms_rpn", "batched_nms", *candidates, levels, 0.7)
    if device.type == "cpu":
        yield from _cpu_layers(device)
