import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from detkit.inference.tiling import detect_in_tiles, tile_boxes
from detkit.ops.masks import paste_mask
from detkit.structures import Instances


def detect(image):
    """Detect perfectly, in images in which each grey value is one object."""
    pixels = torch.from_numpy(np.array(image))
    boxes, masks = [], []
    for value in pixels.unique()[pixels.unique() > 0]:
        rows, columns = (pixels == value).nonzero().T
        x1, y1, x2, y2 = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        boxes.append([x1, y1, x2, y2])
        masks.append(
            F.interpolate((pixels == value)[None, None, y1:y2, x1:x2].float(), 28, mode="area")[0]
        )
    count = len(boxes)
    grids = torch.cat([torch.zeros(0, 28, 28), *masks])
    return Instances(
        torch.tensor(boxes).reshape(-1, 4).float(),
        torch.full([count], 0.9),
        torch.zeros(count).long(),
        grids,
    )


def discs(seed, size=(300, 420)):
    """Draw discs, of which some are smaller than the overlap and some larger than a tile."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(size)
    pixels = np.zeros(size, np.uint8)
    for value, radius in enumerate([70, 35, 30, *rng.integers(4, 14, 60)], 1):
        row, column = rng.integers(size)
        if not pixels[np.hypot(y - row, x - column) < radius + 3].any():
            pixels[np.hypot(y - row, x - column) < radius] = value
    return Image.fromarray(pixels)


@pytest.mark.parametrize("seed", range(5))
def test_each_object_comes_out_once_and_whole(seed):
    image = discs(seed)
    expected, found = detect(image), detect_in_tiles(detect, image, 100, 0.25, 0.5)
    assert sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())
    for box, grid in zip(found.boxes, found.masks, strict=True):
        mask = paste_mask(grid, box, 300, 420).to_full(300, 420)
        ground_truth = np.array(image) == np.median(np.array(image)[mask])
        assert (mask & ground_truth).sum() / (mask | ground_truth).sum() > 0.9


def test_an_empty_image():
    assert len(detect_in_tiles(detect, Image.new("L", (250, 250)), 100, 0.25, 0.5).boxes) == 0


@pytest.mark.parametrize("size", [(50, 50), (100, 101), (333, 1000)])
def test_tiles_cover_the_image_and_overlap(size):
    tiles = tile_boxes(*size, 100, 0.25)
    assert tiles[0, :2].tolist() == [0, 0] and tiles[-1, 2:].tolist() == list(size[::-1])
    assert all((tiles[:, axis].unique().diff() <= 75).all() for axis in (0, 1))
