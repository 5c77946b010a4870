"""Seeded inputs for the kernels. Every backend, on every device, is tested on the same ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.ops.contract import Pooling

NAN, INF = math.nan, math.inf


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def random_boxes(count, extent, seed=0, largest=0.6):
    """Return boxes in a square image of side `extent`; some cross its border or lie outside."""
    noise = torch.rand((count, 4), generator=seeded(seed))
    centres, sides = (noise[:, :2] * 1.2 - 0.1) * extent, noise[:, 2:] * largest * extent
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1)


def clustered_boxes(count, clusters, seed=0):
    """Return jittered copies of a few objects, like a detector's output."""
    generator = seeded(seed + 1)
    objects = random_boxes(clusters, 800, seed, largest=0.3) + torch.tensor([0, 0, 20, 20])
    boxes = objects[torch.randint(clusters, (count,), generator=generator)]
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + torch.randn((count, 4), generator=generator) * 0.08 * sides


def random_rois(count, images, extent, seed=0):
    image = torch.randint(images, (count, 1), generator=seeded(seed))
    return torch.cat([image, random_boxes(count, extent, seed)], dim=1)


def random_map(*shape, seed=0):
    return torch.rand(shape, generator=seeded(seed))


# Finite, so the public functions accept them.
DEGENERATE_BOXES = torch.tensor(
    [
        [3, 3, 3, 3],
        [2, 1, 2, 7],
        [8, 7, 2, 1],
        [8, 1, 2, 7],
        [-50, -50, -20, -20],
        [100, 100, 120, 130],
        [-1e9, -1e9, 1e9, 1e9],
        [0, 0, 1e9, 1e9],
        [1e9, 1e9, 2e9, 2e9],
        [1e9, 1e9, -1e9, -1e9],
        [0, 2, 3e38, 6],
        [-3e38, -3e38, 3e38, 3e38],
        [3e38, 3e38, 3e38, 3e38],
        [-300, -200, 400, 300],
        [1, 1, 1 + 1e-6, 1 + 1e-6],
        [0, 0, 1e-40, 1e-40],
    ]
)
NON_FINITE_BOXES = torch.tensor(
    [
        [value if column == broken else corner for column, corner in enumerate([1, 1, 6, 6])]
        for value in (NAN, INF, -INF)
        for broken in range(4)
    ]
    + [[NAN] * 4, [-INF, -INF, INF, INF]]
)


class PoolingCase(NamedTuple):
    features: list[Tensor]
    rois: Tensor
    levels: Tensor
    pooling: Pooling

    def gradient(self):
        shape = (len(self.rois), self.features[0].shape[1], *self.pooling[1:3])
        return random_map(*shape, seed=9) - 0.5


def pyramid(channels=8, count=12, size=(3, 4), ratio=2, aligned=True, depth=3, images=2):
    features = [
        random_map(images, channels, max(13 >> level, 1), max(19 >> level, 1), seed=level)
        for level in range(depth)
    ]
    levels = torch.randint(depth, (count,), generator=seeded(5))
    scales = [0.25 / 2**level for level in range(depth)]
    rois = random_rois(count, images, 70)
    return PoolingCase(features, rois, levels, Pooling(scales, *size, ratio, aligned))


def on_one_map(boxes, ratio=2, aligned=True, size=(3, 3), shape=(2, 8, 9, 11)):
    """Return a single-level case. `boxes` is [K, 5], or [K, 4] for the last image."""
    if boxes.shape[1] == 4:
        boxes = torch.nn.functional.pad(boxes, (1, 0), value=shape[0] - 1)
    levels = torch.zeros(len(boxes), dtype=torch.int64)
    return PoolingCase([random_map(*shape)], boxes, levels, Pooling([1.0], *size, ratio, aligned))


MODES = {
    f"{'aligned' if aligned else 'legacy'}-ratio{ratio}": {"ratio": ratio, "aligned": aligned}
    for aligned in (True, False)
    for ratio in (0, 2)
}

POOLING = {
    **{name: pyramid(**mode) for name, mode in MODES.items()},
    # Every tail of the CPU's vector loops, and more than one pass of a warp.
    **{f"{channels}-channels": pyramid(channels, 5, depth=2) for channels in (1, 3, 107, 264)},
    "7x7": pyramid(size=(7, 7), count=5),
    "1x1-ratio5": pyramid(size=(1, 1), ratio=5),
    "more-bins-than-lanes": pyramid(size=(35, 34), count=2, ratio=1, depth=1, images=1),
    "300-rois": pyramid(channels=4, count=300, size=(1, 2), depth=2),
    "10-levels": pyramid(depth=10, count=30),
    "no-rois": pyramid(count=0),
}


def _bad_images():
    images = torch.tensor([-1, 2, 7, 1e9, -1e9, 3e38, 2**32, NAN, INF, -INF])
    return on_one_map(torch.cat([images[:, None], random_boxes(len(images), 9)], dim=1))


# No row of these is valid.
INVALID_POOLING = {
    **{f"non-finite-{name}": on_one_map(NON_FINITE_BOXES, **mode) for name, mode in MODES.items()},
    "bad-images": _bad_images(),
    "bad-levels": pyramid(count=6)._replace(
        levels=torch.tensor([-1, 3, 8, 2**32, 2**63 - 1, -(2**63)])
    ),
    "map-without-rows": on_one_map(random_boxes(3, 9), shape=(2, 8, 0, 11)),
    "map-without-channels": on_one_map(random_boxes(3, 9), shape=(2, 0, 9, 11)),
    "no-images": on_one_map(random_rois(3, 1, 9), shape=(0, 8, 9, 11)),
}

DEGENERATE_POOLING = {
    **{name: on_one_map(DEGENERATE_BOXES, **mode) for name, mode in MODES.items()},
    "one-pixel-map": on_one_map(DEGENERATE_BOXES, shape=(1, 8, 1, 1)),
    "last-pixel": on_one_map(torch.tensor([[10.0, 8, 12, 10], [10.4, 8.4, 11.4, 9.4]])),
}


class NmsCase(NamedTuple):
    boxes: Tensor
    groups: Tensor
    threshold: float
    limit: int


def nms_case(count, images=1, groups=1, clusters=20, threshold=0.5, limit=None):
    boxes = torch.stack([clustered_boxes(count, clusters, seed) for seed in range(images)])
    lowest = -1 if groups > 1 else 0
    labels = torch.randint(lowest, groups, (images, count), generator=seeded())
    return NmsCase(boxes, labels, threshold, count if limit is None else limit)


def one_group(boxes, threshold=0.5):
    return NmsCase(boxes[None], torch.zeros((1, len(boxes)), dtype=torch.int64), threshold, 400)


def _chain(count):
    """Return boxes that each suppress only the next, so every decision depends on the last."""
    left = torch.arange(count)[:, None] * 2.0
    return torch.tensor([0.0, 0, 10, 10]) + left * torch.tensor([1, 0, 1, 0])


EXTREME_BOXES = torch.cat([DEGENERATE_BOXES, NON_FINITE_BOXES, random_boxes(10, 9)]).repeat(2, 1)
SCATTERED_BOXES = random_boxes(600, 800, largest=0.1)

NMS = {
    **{f"{count}-boxes": nms_case(count) for count in (0, 1, 31, 32, 33, 256, 257)},
    "images-and-groups": nms_case(600, images=3, groups=4, threshold=0.7),
    "limit": nms_case(600, images=2, groups=3, limit=37),
    "limit-0": nms_case(40, limit=0),
    "limit-above-count": nms_case(40, limit=100),
    "70-images": nms_case(5, images=70, clusters=2),
    "no-images": NmsCase(torch.zeros((0, 5, 4)), torch.zeros((0, 5), dtype=torch.int64), 0.5, 3),
    "4500-boxes": nms_case(4500, groups=2, clusters=150, threshold=0.4),
    "all-ignored": nms_case(40)._replace(groups=torch.full((1, 40), -1)),
    "huge-group-ids": nms_case(90)._replace(groups=torch.arange(90)[None] % 3 << 32),
    "chain": one_group(_chain(600)),
    "iou-equals-threshold": one_group(torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 3]]), 0.3),
    **{f"extreme-at-{at}": one_group(EXTREME_BOXES, at) for at in (-1, 0, 0.5, 1)},
    # Enough survive for the CPU to sort them into a grid, whose range the first of them set.
    **{f"scattered-at-{at}": one_group(SCATTERED_BOXES, at) for at in (0, 0.1)},
    "extreme-first": one_group(torch.cat([EXTREME_BOXES, SCATTERED_BOXES]), 0.1),
    "extreme-last": one_group(torch.cat([SCATTERED_BOXES[:200], EXTREME_BOXES]), 0.1),
}


def _grid_of_anchors(side, step=8):
    y, x = torch.meshgrid(*[torch.arange(side) * float(step)] * 2, indexing="ij")
    return torch.stack([x, y, x + 32, y + 32], dim=2).reshape(1, -1, 4)


def _batch(images, count, seed):
    return random_boxes(images * count, 500, seed, largest=0.3).reshape(images, count, 4)


# Candidates and objects.
MATCHING = {
    "shared-candidates": (_batch(1, 700, 0), _batch(3, 9, 1)),
    "own-candidates": (_batch(3, 130, 0), _batch(3, 9, 1)),
    "many-objects": (_batch(1, 40, 0), _batch(1, 300, 1)),
    # An object inside many anchors ties them all, across blocks and threads.
    "tied-anchors": (_grid_of_anchors(70), _batch(2, 5, 2).round().clamp(min=0) // 4 + 400),
    "tied-objects": (_batch(1, 100, 0), _batch(2, 4, 1).repeat(1, 3, 1)),
    "padded-objects": (_grid_of_anchors(8), torch.zeros((2, 3, 4))),
    "object-beyond-all": (_grid_of_anchors(8), torch.tensor([[[900.0, 900, 950, 950]]])),
    "extreme": (EXTREME_BOXES[None], EXTREME_BOXES.flip(0)[None]),
    "no-objects": (_batch(1, 10, 0), _batch(2, 0, 1)),
    "no-candidates": (_batch(1, 0, 0), _batch(2, 3, 1)),
    "no-images": (_batch(1, 10, 0), _batch(0, 3, 1)),
}
