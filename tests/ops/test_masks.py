"""Mask pasting and run-length encoding."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torch.nn import functional as F

from detkit.ops.masks import MaskPatch, decode_rle, paste_mask


def test_run_lengths_agree_with_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width = rng.integers(1, 300, 2).tolist()
        rows, columns = (
            int(rng.choice([height, rng.integers(height + 1)])),
            int(rng.integers(width + 1)),
        )
        pixels = rng.random((rows, columns)) < rng.choice([0, 0.02, 0.5, 1])
        patch = MaskPatch(
            pixels, int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1))
        )
        full = patch.to_full(height, width)
        counts = coco_mask.encode(np.asfortranarray(full))["counts"].decode()
        assert patch.to_rle(height, width) == {"size": [height, width], "counts": counts}
        runs = decode_rle(counts)
        assert np.array_equal((np.arange(len(runs)) % 2).repeat(runs), full.ravel("F"))


@pytest.mark.parametrize("counts", ["", "o", "1 2", "é", "oooooooooo0"])
def test_damaged_counts_are_refused(counts):
    with pytest.raises(ValueError):
        decode_rle(counts)


@pytest.mark.parametrize("box", [[3.3, 5.8, 41.2, 30.1], [-9, -4, 20, 70], [10, 10, 10.6, 10.6]])
def test_pasting_samples_each_pixel_centre(box):
    grid, box = torch.rand(28, 28, generator=torch.Generator().manual_seed(0)), torch.tensor(box)
    x = (torch.arange(50) + 0.5 - box[0]) / (box[2] - box[0]) * 2 - 1
    y = (torch.arange(40) + 0.5 - box[1]) / (box[3] - box[1]) * 2 - 1
    grid_points = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)
    expected = F.grid_sample(grid[None, None], grid_points[None], align_corners=False)[0, 0] >= 0.5
    assert np.array_equal(paste_mask(grid, box, 40, 50).to_full(40, 50), expected.numpy())
