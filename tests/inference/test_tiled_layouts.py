"""For any layout of objects, a faultless detector finds the same ones with tiles as without."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from detkit.evaluation.encoding import ResultEncoder
from detkit.inference.results import make_prediction, to_results
from detkit.inference.tiling import detect_in_tiles, merge_tiles, tile_boxes
from detkit.structures import Category, Instances

HEIGHT, WIDTH = SIZE = 300, 380
MIDDLE = np.array([WIDTH, HEIGHT]) / 2
CLASSES = [Category(1, "thing")]


def stroke(points, width):
    image = Image.new("1", (WIDTH, HEIGHT))
    ImageDraw.Draw(image).line([*map(tuple, points)], 1, int(width), joint="curve")
    return np.array(image)


def disc(centre, radius):
    y, x = np.indices(SIZE)
    return np.hypot(x - centre[0], y - centre[1]) < radius


def anywhere(rng):
    return rng.uniform(0.1, 0.9, 2) * (WIDTH, HEIGHT)


def line(rng, width, centre=None, angle=None):
    centre = anywhere(rng) if centre is None else centre
    angle = rng.uniform(0, np.pi) if angle is None else angle
    reach = rng.uniform(60, 250) * np.array([np.cos(angle), np.sin(angle)])
    return stroke([centre - reach, centre + reach], width)


def long_lines(rng):
    return [line(rng, rng.integers(5, 16))]


def thin(rng):
    return [line(rng, 3, angle=angle) for angle in rng.uniform(0, np.pi) + np.array([0, 1.2])]


def crossing(rng):
    centre, first = anywhere(rng), rng.uniform(0, np.pi)
    return [line(rng, rng.integers(5, 12), centre, first + turn) for turn in (0, 1, 2.1)]


def parallel(rng):
    centre, angle = MIDDLE, rng.uniform(0, np.pi)
    step = rng.uniform(14, 25) * np.array([-np.sin(angle), np.cos(angle)])
    return [line(rng, 7, centre + n * step, angle) for n in (-1, 0, 1, 2)]


def curved(rng):
    x = np.linspace(10, WIDTH - 10, 200)
    y = HEIGHT / 2 + rng.uniform(40, 130) * np.sin(x / rng.uniform(12, 50) + rng.uniform(0, 6))
    return [stroke(np.stack([x, y], 1), rng.integers(6, 11))]


def rings(rng):
    centre, radius = MIDDLE + rng.uniform(-20, 20, 2), rng.uniform(95, 125)
    hoops = [disc(centre, r) & ~disc(centre, r - 10) for r in (radius, radius - 22)]
    return [*hoops, disc(centre, rng.uniform(8, 50))]


def nested(rng):
    centre = MIDDLE + rng.uniform(-30, 30, 2)
    inner = [disc(centre + rng.uniform(-40, 40, 2), radius) for radius in (9, rng.uniform(25, 45))]
    return [disc(centre, rng.uniform(100, 140)), *inner]


def touching(rng):
    """Cells that fill the image, from smaller than the overlap to larger than a tile."""
    y, x = np.indices(SIZE)
    seeds = rng.uniform(0, 1, (rng.integers(4, 25), 2)) * (WIDTH, HEIGHT)
    nearest = np.argmin([np.hypot(x - sx, y - sy) for sx, sy in seeds], axis=0)
    return [nearest == index for index in range(len(seeds))]


LAYOUTS = [long_lines, thin, crossing, parallel, curved, rings, nested, touching]


def components(mask):
    """Yield the connected parts of a mask."""
    image = Image.fromarray(mask.astype(np.uint8)).copy()
    while (left := np.argwhere(np.array(image) == 1)).size:
        before = np.array(image)
        ImageDraw.floodfill(image, tuple(left[0, ::-1].tolist()), 0)
        yield before > np.array(image)


def faultless(with_masks=True, by_parts=False):
    """Return a detector for images in which each bit of a pixel belongs to one object.

    With `by_parts` it takes the parts of an object that are not connected for separate ones.
    """

    def detect(image):
        bits = np.array(image)
        masks = [mask for bit in range(31) if (mask := (bits >> bit & 1) > 0).any()]
        if by_parts:
            masks = [part for mask in masks for part in components(mask)]
        images = [Image.fromarray(mask.astype(np.float32)) for mask in masks]
        boxes = [own.getbbox() for own in images]
        grids = [own.crop(own.getbbox()).resize((28, 28), Image.Resampling.BOX) for own in images]
        return Instances(
            torch.tensor(boxes).reshape(-1, 4).float(),
            torch.full([len(boxes)], 0.9),
            torch.zeros(len(boxes)).long(),
            torch.tensor(np.array(grids, np.float32)).reshape(-1, 28, 28) if with_masks else None,
        )

    return detect


def paint(masks):
    return Image.fromarray(sum(mask.astype(np.int32) << bit for bit, mask in enumerate(masks)))


def check(layout, seed, **options):
    rng = np.random.default_rng(seed)
    masks, detect = layout(rng), faultless(**options)
    side, overlap = int(rng.integers(64, 128)), rng.choice([0.15, 0.25, 0.4, 0.6])
    expected = faultless()(paint(masks))
    found = make_prediction(
        detect_in_tiles(detect, paint(masks), side, overlap, 0.5), CLASSES, SIZE
    )
    assert sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())
    pasted = [mask.numpy() for mask in found.masks or []]
    for mask in masks if pasted else ():
        iou = max((mask & own).sum() / (mask | own).sum() for own in pasted)
        assert iou > (0.5 if layout is thin else 0.8)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_give_the_same_objects(layout, seed):
    check(layout, seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", [curved, rings])
def test_arms_that_meet_in_another_tile_are_one_object(layout, seed):
    check(layout, seed, by_parts=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_object_is_joined_without_masks(seed):
    check(long_lines, seed, with_masks=False)


def test_two_diagonals_with_one_box_stay_two():
    masks = [stroke([(9, 9), (370, 290)], 8), stroke([(9, 290), (370, 9)], 8)]
    assert len(detect_in_tiles(faultless(), paint(masks), 100, 0.25, 0.5).boxes) == 2


def test_a_second_detection_of_a_long_object_is_suppressed():
    def twice(image):
        found = faultless()(image)
        return Instances.concatenate([found, found._replace(scores=found.scores / 3)])

    image = paint([stroke([(9, 9), (370, 290)], 12)])
    assert detect_in_tiles(twice, image, 100, 0.25, 0.5).scores.tolist() == [pytest.approx(0.9)]


def test_a_joined_mask_survives_slicing_and_encoding():
    masks = [disc((30, 250), 9), stroke([(9, 9), (370, 290)], 6)]
    objects = detect_in_tiles(faultless(), paint(masks), 100, 0.25, 0.5)
    found = make_prediction(objects, CLASSES, SIZE)
    wire = found.masks[1].numpy()
    assert (wire & masks[1]).sum() / (wire | masks[1]).sum() > 0.85
    flipped = make_prediction(objects.select(torch.tensor([1, 0])), CLASSES, SIZE)
    for same in (found.masks[-1], found.masks[1:][0], found.above(0.5).masks[1], flipped.masks[0]):
        assert np.array_equal(same, wire)
    results = to_results(found, 1, [1])
    assert np.array_equal(coco_mask.decode(results[1]["segmentation"]), wire)
    with ResultEncoder(CLASSES, workers=0) as encoder:
        encoder.add(objects, 1, SIZE)
        assert encoder.finish() == results


def test_merging_many_tiles_takes_no_memory_for_each_two_of_them():
    tiles = tile_boxes(3000, 3000, 20, 0.25).float()  # each two of them would take 6 GB
    empty = Instances(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0).long())
    one = Instances(torch.tensor([[2.0, 2, 9, 9]]), torch.ones(1), torch.zeros(1).long())
    merged = merge_tiles([one, *[empty] * (len(tiles) - 1)], tiles, 0.5)
    assert merged.boxes.tolist() == one.boxes.tolist()
