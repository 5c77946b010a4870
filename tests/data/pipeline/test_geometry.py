"""For any shape and any crop, zoom, flip, turn or occlusion, the box is that of the mask."""

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.config import schema
from detkit.data.loading import load_training_data
from detkit.data.pipeline import transforms
from detkit.data.pipeline.copy_paste import copy_paste
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet, load_example
from detkit.errors import InputError
from detkit.ops.masks import paste_mask
from tests.coco_files import annotation, content, write

HEIGHT, WIDTH = SIZE = 700, 900
DIAGONAL = [[50, 60, 52, 60, 850, 630, 848, 630]]


def labelled(root, polygon, as_rle=False, color="white"):
    """Return a split of one image that shows `polygon` on black, and its settings."""
    rle = coco_mask.merge(coco_mask.frPyObjects(polygon, *SIZE))
    points = np.concatenate(polygon).reshape(-1, 2)
    box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    if as_rle:
        box = coco_mask.toBbox(rle).tolist()
        polygon = {"size": list(SIZE), "counts": rle["counts"].decode()}
    write(root / "labels.json", content([annotation(box=box, segmentation=polygon)], 1, size=SIZE))
    image = Image.new("RGB", SIZE[::-1])
    image.paste(color, mask=Image.fromarray(coco_mask.decode(rle) > 0))
    image.save(root / "1.png", compress_level=1)
    settings = schema.to_settings({"data.root": str(root), "preprocess.short_side": None})
    return load_training_data(settings.data, 0).train, settings


def example_of(root, polygon, with_masks=True, **options):
    return load_example(labelled(root, polygon, **options)[0], 0, None, with_masks)


def box_of(pixels):
    return Image.fromarray(pixels).getbbox()


@pytest.mark.parametrize("with_masks", [True, False])
@pytest.mark.parametrize("as_rle", [False, True])
def test_a_cropped_diagonal_keeps_its_box(tmp_path, as_rle, with_masks):
    example = example_of(tmp_path, DIAGONAL, with_masks, as_rle=as_rle)
    cropped = transforms.resize_and_crop(example, SIZE, (0, 0), (HEIGHT, 840))
    assert cropped.boxes.tolist() == [pytest.approx([50, 60, 840, 623.5], abs=1)]


def wire(rng):
    """A bent line, 3 pixels wide."""
    x = np.sort(rng.uniform(20, WIDTH - 20, 5)) + np.arange(5)
    points = np.stack([x, rng.uniform(20, HEIGHT - 20, 5)], 1)
    steps = np.diff(points, axis=0)
    sides = 1.5 * steps[:, ::-1] * (1, -1) / np.hypot(*steps.T)[:, None]
    return [
        np.ravel([a + side, b + side, b - side, a - side]).tolist()
        for a, b, side in zip(points, points[1:], sides, strict=False)
    ]


def gear(rng):
    """A concave shape, often larger than the window."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False) + rng.uniform(0, 1)
    radii = rng.uniform(90, 330, 8).repeat(2)[:, None]
    return [
        (np.array([450, 350]) + radii * np.stack([np.cos(angles), np.sin(angles)], 1))
        .ravel()
        .tolist()
    ]


def islands(rng):
    corners = rng.uniform(10, (WIDTH - 70, HEIGHT - 70), (6, 2))
    return [[x, y, x + 50, y + 9, x + 40, y + 60, x + 5, y + 30] for x, y in corners.tolist()]


def shuffle(example, rng):
    if rng.random() < 0.5:
        example = transforms.flip(example, vertically=rng.random() < 0.5)
    if rng.random() < 0.5:
        example = transforms.quarter_turn(example, clockwise=rng.random() < 0.5)
    return example


def crop(example, rng):
    size = (np.array(example.image.size[::-1]) * rng.uniform(0.6, 1.3)).astype(int)
    window = (size * rng.uniform(0.5, 1, 2)).astype(int)
    corner = rng.integers(size - window + 1)
    return transforms.resize_and_crop(example, *(tuple(v.tolist()) for v in (size, corner, window)))


def assert_fits(box, brightness, slack=3):
    """The box holds all that is clearly the object, and no more than its blurred edge."""
    inner, outer = box_of(brightness > 110), box_of(brightness > 0)
    outward = np.array([-1, -1, 1, 1])
    assert inner is None or ((inner - box) * outward < slack).all()
    assert ((box - outer) * outward < slack).all()


@pytest.mark.parametrize("as_rle", [False, True], ids=["polygon", "rle"])
@pytest.mark.parametrize("shape", [wire, gear, islands])
@pytest.mark.parametrize("seed", range(2))
def test_the_box_is_that_of_the_transformed_mask(tmp_path, shape, as_rle, seed):
    rng = np.random.default_rng(seed)
    loaded, compared = example_of(tmp_path, shape(rng), as_rle=as_rle), 0
    for _ in range(8):
        example = shuffle(crop(shuffle(loaded, rng), rng), rng)
        if rng.random() < 0.5:
            example = crop(example, rng)
        brightness = np.asarray(example.image.convert("L"))
        if len(example.boxes) == 0:
            assert len(example.crowds) or (brightness > 110).sum() < 5
            continue
        compared += 1
        assert_fits(example.boxes[0], brightness)
        if shape is gear:
            grid, size = torch.tensor(example.masks[0].copy()) / 255, brightness.shape
            mask = paste_mask(grid, torch.tensor(example.boxes[0]), *size).to_full(*size)
            assert (mask ^ (brightness > 127)).sum() < 0.05 * mask.sum()
    assert compared >= 4


@pytest.mark.parametrize("as_rle", [False, True], ids=["polygon", "rle"])
@pytest.mark.parametrize(("below", "above"), [(wire, gear), (islands, gear), (gear, wire)])
def test_the_box_is_that_of_what_a_pasted_object_leaves(tmp_path, below, above, as_rle):
    rng, pasted = np.random.default_rng(0), 0
    target = example_of(tmp_path / "a", below(rng), as_rle=as_rle, color="red")
    source = example_of(tmp_path / "b", above(rng), as_rle=as_rle, color="lime")
    source = source._replace(labels=source.labels + 1)
    for _ in range(10):
        example = copy_paste(shuffle(crop(target, rng), rng), shuffle(source, rng), rng)
        pasted += len(example.boxes) == 2
        for box, label in zip(example.boxes, example.labels, strict=True):
            assert_fits(box, np.asarray(example.image)[..., label])
    assert pasted >= 2


def test_a_small_crop_of_a_large_object_keeps_its_edges(tmp_path):
    example = example_of(tmp_path, [[0, 0, 900, 100, 0, 700]])
    cropped = transforms.resize_and_crop(example, SIZE, (440, 330), (56, 56))
    bright = np.asarray(cropped.image.convert("L")) > 127
    assert cropped.boxes.tolist() == [pytest.approx([0, 0, 56, 40], abs=1e-3)]
    grid, box = torch.tensor(cropped.masks[0]) / 255, torch.tensor(cropped.boxes[0])
    assert (paste_mask(grid, box, 56, 56).to_full(56, 56) ^ bright).sum() < 30


def test_masks_that_a_transform_replaced_decide_the_box(tmp_path):
    example = example_of(tmp_path, [[100, 100, 800, 100, 100, 600]])
    mirrored = example._replace(masks=example.masks[:, :, ::-1].copy())
    cropped = transforms.resize_and_crop(mirrored, SIZE, (0, 0), (HEIGHT, 450))
    assert cropped.boxes.tolist() == [pytest.approx([100, 100, 450, 350], abs=10)]


def test_a_transform_can_unpack_the_eight_fields_and_keeps_attributes(tmp_path):
    def rebuild(example, rng):
        image, boxes, labels, masks, has_mask, crowds, keypoints, mirror = example
        return type(example)(image, boxes + 1, labels, masks, has_mask, crowds, keypoints, mirror)

    split, settings = labelled(tmp_path, DIAGONAL)
    plain, moved = (
        TrainingSet(split, settings, extra).example(0, BatchStyle(), np.random.default_rng(0))
        for extra in ([], [rebuild])
    )
    assert np.array_equal(moved.boxes, plain.boxes + 1)
    tagged = plain._replace(attributes=np.ones((1, 2)))._replace(labels=plain.labels)
    assert tagged.select(np.array([False])).attributes.shape == (0, 2)

    vars(split)["attribute_targets"] = np.ones((1, 2), np.float32)
    with pytest.raises(InputError, match="attributes for 0"):
        TrainingSet(split, settings, [rebuild]).example(0, BatchStyle(), np.random.default_rng(0))
