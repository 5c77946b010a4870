import itertools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.v2 import functional as vision

from detkit.config import schema
from detkit.data.loading import load_training_data
from detkit.data.pipeline import transforms
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.data.pipeline.loader import training_batches
from detkit.data.pipeline.sampler import BatchSampler, repeat_factors
from detkit.ops.masks import paste_mask
from tests.coco_files import annotation, content, orientation, read, write

CPU = torch.device("cpu")


def prepare(root, **values):
    settings = schema.to_settings({"data.root": str(root), "preprocess.short_side": 64, **values})
    return load_training_data(settings.data, 0).train, settings


def draw_wedge(root, exif=1, shrink=1):
    """Draw one asymmetric white object on black, so that the pixels show where its mask is."""
    outline = [90, 60, 330, 110, 200, 150, 130, 250]
    data = content(
        [annotation(box=(90, 60, 240, 190), segmentation=[outline])], images=1, size=(300, 400)
    )
    data["images"][0]["file_name"] = "a.jpg"
    write(root / "labels.json", data)
    image = Image.new("RGB", (400, 300))
    ImageDraw.Draw(image).polygon([value - 0.5 for value in outline], "white")
    image = image.reduce(shrink)
    if exif == 6:
        image = image.transpose(Image.Transpose.ROTATE_90)
    image.save(root / "a.jpg", quality=98, exif=orientation(exif))
    return root


@pytest.mark.parametrize("saved", [{}, {"exif": 6}, {"shrink": 2}], ids=str)
@pytest.mark.parametrize(
    "framing",
    [
        {"preprocess.short_side": 70, "augment.zoom": [0.8, 1.0]},
        {"preprocess.short_side": 150, "augment.zoom": [0.5, 2.5]},
        {"preprocess.short_side": None, "data.crop_size": 160},
    ],
    ids=["reduced", "zoomed", "cropped"],
)
def test_boxes_and_masks_stay_on_their_pixels(tmp_path, saved, framing):
    changes = {"augment.vertical_flip": 0.5, "augment.color": 0.1, "augment.hue": 0.2, **framing}
    dataset = TrainingSet(*prepare(draw_wedge(tmp_path, **saved), **changes))
    compared = 0
    for seed in range(25):
        style = BatchStyle(scale=(1, 0.8)[seed % 2], turned=seed % 3 == 0)
        example = dataset.example(0, style, np.random.default_rng(seed))
        bright = np.asarray(example.image.convert("L")) > 127
        if len(example.boxes) == 0:  # too little is left, and what is left is not background
            assert bright.sum() < 30 or len(example.crowds) == 1
            continue
        grid, box = torch.tensor(example.masks[0].copy()) / 255, torch.tensor(example.boxes[0])
        mask = paste_mask(grid, box, *bright.shape).to_full(*bright.shape)
        assert (mask ^ bright).sum() < 0.12 * bright.sum() + 40
        rows, columns = np.nonzero(bright)
        if bright.sum() > 200:
            extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.abs(example.boxes[0] - extent).max() < 0.1 * max(bright.shape)
            compared += 1
    assert compared > 12


def test_each_epoch_shows_every_image_in_batches_of_one_orientation():
    sizes = np.array([[60, 80]] * 8 + [[80, 60]] * 4)
    sampler = BatchSampler(sizes, batch_size=4, seed=0)
    epochs = [[sampler[3 * epoch + step].tolist() for step in range(3)] for epoch in range(2)]
    for batches in epochs:
        assert sorted(itertools.chain(*batches)) == list(range(12))
        assert all(len({index < 8 for index in batch}) == 1 for batch in batches)
    assert epochs[0] != epochs[1]


def test_pasted_objects_hide_what_lies_under_them(tmp_path):
    """Each class is a square of its own colour, so the pixels say where each mask must be."""
    entries = [annotation(n, n, n, (30, 20, 70, 70)) for n in (1, 2)]
    write(tmp_path / "train.json", content(entries, size=(120, 160)))
    write(tmp_path / "val.json", content(entries, size=(120, 160)))
    for number, color in ((1, "red"), (2, "lime")):
        image = Image.new("RGB", (160, 120))
        image.paste(color, (30, 20, 100, 90))
        image.save(tmp_path / f"{number}.png")
    changes = {"augment.copy_paste": 1, "augment.zoom": [0.6, 1.5], "preprocess.short_side": 120}
    dataset, hidden = TrainingSet(*prepare(tmp_path, **changes)), 0
    for seed in range(40):
        example = dataset.example(0, BatchStyle(), np.random.default_rng(seed))
        pixels = np.asarray(example.image) > 127
        painted = np.zeros_like(pixels)
        for box, grid, label in zip(example.boxes, example.masks, example.labels, strict=True):
            patch = paste_mask(
                torch.tensor(grid.copy()) / 255, torch.tensor(box), *pixels.shape[:2]
            )
            painted[..., label] |= patch.to_full(*pixels.shape[:2])
            assert patch.pixels[:3].any() and patch.pixels[:, -3:].any()  # the box is tight
        assert (painted ^ pixels).sum() < 0.15 * pixels.sum() or len(example.crowds)
        hidden += example.labels.tolist() == [0, 1] and example.masks[0].mean() < 230
    assert hidden >= 3


def test_images_of_rare_classes_are_repeated(tmp_path):
    entries = [annotation(n, n, 2 if n == 1 else 1) for n in range(1, 101)]
    split, _ = read(tmp_path, content(entries, images=100))
    weights = repeat_factors(split, threshold=0.16)
    assert weights.tolist() == [4] + [1] * 99
    sampler = BatchSampler(split.sizes, 10, 0, weights)
    drawn = np.bincount(np.concatenate([sampler[step] for step in range(500)]))
    assert drawn[0] / drawn[1:].mean() == pytest.approx(4, rel=0.05) and drawn.min() > 40


def test_a_set_smaller_than_a_batch_fills_it():
    assert sorted(BatchSampler(np.ones((2, 2)), 4, 0)[5]) == [0, 0, 1, 1]


def micro_batches(root, count, first_step=0, rank=0, world_size=1, **values):
    common = {"train.batch_size": 4, "augment.zoom": [0.7, 1.5], "augment.scales": [0.8, 1]}
    split, settings = prepare(root, **common | values)
    batches = training_batches(split, settings, CPU, first_step, rank, world_size)
    return [part for batch in itertools.islice(batches, count) for part in batch.micro_batches]


def assert_same(first, second):
    torch.testing.assert_close(
        [tuple(p) for p in first], [tuple(p) for p in second], rtol=0, atol=0
    )


def test_batches_depend_on_neither_workers_nor_cache_nor_starting_point(shapes):
    plain = micro_batches(shapes, 5, **{"data.workers": 0})
    assert_same(plain, micro_batches(shapes, 5, **{"data.workers": 2}))
    assert_same(plain, micro_batches(shapes, 5, **{"data.cache_megabytes": 0}))
    assert_same(plain[2:], micro_batches(shapes, 3, first_step=2))
    with pytest.raises(AssertionError):
        assert_same(plain, micro_batches(shapes, 5, seed=1))


def test_two_processes_get_the_micro_batches_of_one_that_accumulates(shapes):
    accumulated = micro_batches(shapes, 2, **{"train.accumulate": 2})
    for rank in range(2):
        assert_same(accumulated[rank::2], micro_batches(shapes, 2, rank=rank, world_size=2))


@pytest.mark.parametrize(("crowds", "regions"), [("ignore", [[[40, 10, 60, 30]]]), ("drop", None)])
def test_crowds_are_regions_and_never_objects(tmp_path, crowds, regions):
    entries = [annotation(), annotation(2, box=(40, 10, 20, 20), iscrowd=1)]
    write(tmp_path / "labels.json", content(entries, images=1), tmp_path)
    still = {"augment.horizontal_flip": 0, "augment.zoom": [1, 1], "augment.scales": [1]}
    changes = {"data.crowds": crowds, "train.batch_size": 1, "preprocess.short_side": None}
    targets = micro_batches(tmp_path, 1, **still | changes)[0].targets
    assert targets.boxes.tolist() == [[[10, 10, 30, 30]]]
    assert (targets.crowds if regions is None else targets.crowds.tolist()) == regions


def test_a_truncated_image_is_named_and_replaced(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "shapes")
    image = root / "images/train_003.jpg"
    image.write_bytes(image.read_bytes()[:900])
    (batch,) = itertools.islice(
        training_batches(*prepare(root, **{"train.batch_size": 12}), CPU), 1
    )
    assert len(batch.micro_batches[0].images.pixels) == 12
    assert len(batch.damaged) == 1 and "train_003.jpg" in batch.damaged[0]


def test_annotations_are_not_python_objects(shapes):
    split, _ = prepare(shapes)
    arrays = [v for v in {**vars(split), **vars(split.shapes)}.values() if hasattr(v, "dtype")]
    assert len(arrays) > 8 and not any(array.dtype == object for array in arrays)


@pytest.mark.parametrize("seed", range(4))
def test_colour_jitter_gives_torchvisions_pixels(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(40, 50, 3), dtype=np.uint8)
    expected, rng = Image.fromarray(pixels), np.random.default_rng(seed)
    example = transforms.Example(expected, *[None] * 5)
    for adjust in (vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation):
        expected = adjust(expected, rng.uniform(0.5, 1.5))
    found = transforms.change_colors(example, 0.5, 0, np.random.default_rng(seed)).image
    assert found.tobytes() == expected.tobytes()


def test_as_many_images_are_cached_as_fit(tmp_path):
    entries = [annotation(n, n) for n in range(1, 5)]
    for name in ("train", "val"):
        write(tmp_path / f"{name}.json", content(entries, images=4, size=(300, 400)), tmp_path)
    keys = {"preprocess.short_side": None, "data.crop_size": 64, "data.cache_megabytes": 1}
    dataset = TrainingSet(*prepare(tmp_path, **keys))
    for index in range(4):
        dataset.example(index, BatchStyle(), np.random.default_rng(0))
    assert list(dataset._cache) == [0, 1]
