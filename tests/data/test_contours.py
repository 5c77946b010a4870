"""Masks as polygons, which pycocotools must fill with the same pixels."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detkit.data.contours import as_one_ring, as_rings, trace
from detkit.ops.masks import MaskPatch
from tests.coco_files import square


def fill(rings, size):
    parts = coco_mask.frPyObjects([ring.ravel().tolist() for ring in rings], *size)
    return coco_mask.decode(coco_mask.merge(parts)).astype(bool)


def signed_area(ring):
    x, y = ring.T
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


@pytest.mark.parametrize("density", [0.1, 0.4, 0.6, 0.9, 1])
def test_any_mask_keeps_its_pixels(density):
    rng = np.random.default_rng(0)
    for _ in range(20):
        patch = MaskPatch(rng.random((13, 17)) < density, *rng.integers(3, size=2).tolist())
        rle, expected = patch.to_rle(15, 19), patch.to_full(15, 19)
        assert (fill(as_rings(rle), (15, 19)) == expected).all()
        assert (fill([as_one_ring(rle, 15, 19)], (15, 19)) == expected).all()
        assert sum(signed_area(ring) for part in trace(patch) for ring in part) == expected.sum()


def test_holes_belong_to_their_part():
    pixels = np.ones((9, 12), bool)
    pixels[1:8, 1:8] = pixels[2, 9] = pixels[2, 10] = False
    pixels[3:6, 3:6] = True  # an island in the first hole, with a hole of its own
    pixels[4, 4] = False
    areas = [[signed_area(ring) for ring in part] for part in trace(MaskPatch(pixels, 0, 0))]
    assert areas == [[108, -49, -2], [9, -1]]


@pytest.mark.parametrize("pixels", [np.eye(5, dtype=bool), np.eye(5, dtype=bool)[::-1]])
def test_a_diagonal_line_is_one_part(pixels):
    assert len(trace(MaskPatch(pixels, 0, 0))) == 1


@pytest.mark.parametrize("second", [square(6, 6, 8), square(12.5, 1.5, 5)])
def test_rings_become_one_whether_or_not_they_overlap(second):
    polygon = [square(2, 2, 8), second]
    expected = fill(as_rings(polygon), (20, 20))
    assert (fill([as_one_ring(polygon, 20, 20)], (20, 20)) == expected).all()


def test_an_empty_mask_has_no_ring():
    assert as_one_ring(MaskPatch(np.zeros((2, 2), bool), 0, 0).to_rle(4, 4), 4, 4) is None
