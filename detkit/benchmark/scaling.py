"""The `scaling` suite: how time and memory grow when a job is several times as large."""

import contextlib
import json
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from detkit.benchmark.timing import Case, Work, peak_bytes
from detkit.config import presets, schema
from detkit.config.schema import Settings
from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.data.loading import load_training_data
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.data.rasterizing import encode
from detkit.data.split import Split
from detkit.evaluation import analysis
from detkit.evaluation.metrics import score
from detkit.inference.tiling import merge_tiles, tile_boxes
from detkit.models.builder import build_rcnn
from detkit.structures import Instances
from detkit.training.validator import Validator
from detkit.utils.distributed import ProcessGroup

_CPU = torch.device("cpu")
_ROUNDS = 3

Job = Callable[[int, Path], Work]  # prepares the work of a size, with its files in a folder


def run_scaling() -> Iterator[Case]:
    """Measure each job at two sizes."""
    yield measure("merge_tiles", _merge_tiles, 2_704, 10_816)
    yield measure("find_images_of_another_computer", _find_images, 200, 2_000)
    yield measure("score_objects_in_one_image", lambda n, f: _score(f, n, 1, 1), 500, 5_000)
    yield measure("score_classes", lambda n, f: _score(f, 5 * n, 200, n), 100, 1_000)
    yield measure("load_crops_of_pixels", _load_crops, 2_400_000, 24_000_000)
    yield measure("validate_pixels_in_12_s", _validate_in_a_budget, 2_400_000, 24_000_000)


def measure(name: str, job: Job, small: int, large: int) -> Case:
    """Return the least CPU time of some rounds and the peak memory, at both sizes."""
    seconds, peaks = [], []
    for size in (small, large):
        with tempfile.TemporaryDirectory() as folder, _quietly():
            work = job(size, Path(folder))
            seconds.append(min(_cpu_seconds(work) for _ in range(_ROUNDS)))
            peaks.append(peak_bytes(work, _CPU))
    return {
        "name": name,
        "sizes": [small, large],
        "seconds": seconds[1],
        "small_seconds": seconds[0],
        "time_ratio": seconds[1] / seconds[0],
        "peak_bytes": peaks[1],
        "small_peak_bytes": peaks[0],
        "memory_ratio": peaks[1] / peaks[0] if peaks[0] and peaks[1] else None,
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the repairs and warnings that the jobs are made to cause."""
    logger = logging.getLogger("detkit")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _cpu_seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _merge_tiles(count: int, folder: Path) -> Work:
    """Merge a grid of tiles with a square in each, and one in each overlap of side-by-side ones."""
    columns = math.isqrt(count)
    tiles = tile_boxes(192 * columns + 64, 192 * columns + 64, 256, 0.25).float()
    squares = torch.tensor([[20.0, 100, 40, 120], [100, 100, 120, 120], [212, 100, 232, 120]])
    found = Instances(squares, torch.ones(3), torch.zeros(3).long(), torch.ones(3, 28, 28))
    parts = [found._replace(boxes=squares + tile[:2].repeat(2)) for tile in tiles]
    expected = columns * (2 * columns + 1)
    return lambda: torch.testing.assert_close(len(merge_tiles(parts, tiles, 0.5).boxes), expected)


def _write_labels(
    folder: Path, names: list[str], size: tuple[int, int], objects: int, classes: int = 1
) -> Path:
    """Write a COCO file with squares at random places, spread evenly over images and classes."""
    rng, (height, width) = np.random.default_rng(0), size
    annotations = [
        {
            "id": n + 1,
            "image_id": n % len(names) + 1,
            "category_id": int(rng.integers(classes)) + 1,
            "bbox": [x, y, 20, 20],
            "area": 400,
            "segmentation": [_square(x, y)],
        }
        for n, (x, y) in enumerate(rng.uniform(0, (width - 20, height - 20), (objects, 2)).tolist())
    ]
    images = [
        {"id": n, "file_name": name, "height": height, "width": width}
        for n, name in enumerate(names, 1)
    ]
    categories = [{"id": n, "name": f"thing {n}"} for n in range(1, classes + 1)]
    path = folder / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def _square(x: float, y: float) -> list[float]:
    return [x, y, x + 20, y, x + 20, y + 20, x, y + 20]


def _find_images(count: int, folder: Path) -> Work:
    """Read a set of many clips of two frames, whose file names are another computer's paths."""
    names = [f"clip{n // 2}/frame{n % 2}.png" for n in range(count)]
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(24, 24), dtype=np.uint8)).save(folder / name)
    _write_labels(folder, [f"D:/work/videos/{name}" for name in names], (24, 24), count)
    settings = schema.to_settings({"data.root": str(folder)}).data

    def work() -> None:
        data = load_training_data(settings, 0)
        torch.testing.assert_close(len(data.train) + len(data.val), count)

    return work


def _score(folder: Path, objects: int, images: int, classes: int) -> Work:
    """Score boxes and masks, one detection for each object, with all that the report computes."""
    side = 60 + int(40 * math.sqrt(objects / images))
    labels = _write_labels(
        folder, [f"{n}.png" for n in range(images)], (side, side), objects, classes
    )
    truth, rng = read_annotations(labels, Problems()).finish().to_coco(), np.random.default_rng(0)
    results = []
    for entry in truth["annotations"]:
        x, y = (entry["bbox"][:2] + rng.normal(0, 2, 2)).tolist()
        rle = encode([_square(x, y)], side, side)
        rle["counts"] = rle["counts"].decode("ascii")
        results.append(entry | {"bbox": [x, y, 20, 20], "segmentation": rle, "score": rng.random()})

    def work() -> None:
        for task in ("bbox", "segm"):
            scored = score(truth, results, task)
            analysis.ap_interval(analysis.collect_matches(scored, task), images)
            analysis.ap_lost(scored)
            analysis.confusions(scored, 0.5)

    return work


def _large_images(pixels: int, folder: Path, **keys: Any) -> tuple[Split, Settings]:
    """Return a split of photos with 25 objects a megapixel, and settings for crops of 512."""
    height = math.isqrt(pixels * 2 // 3)
    size, rng = (height, pixels // height), np.random.default_rng(0)
    for name in (names := ["a.jpg", "b.jpg", "c.jpg"]):
        noise = rng.integers(256, size=(size[0] // 8, size[1] // 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(size[::-1]).save(folder / name)
    _write_labels(folder, names, size, len(names) * pixels // 40_000)
    crops = {"data.crop_size": 512, "predict.tile_size": 512, "preprocess.short_side": None}
    settings = schema.to_settings({**keys, **crops, "data.root": str(folder)})
    return load_training_data(settings.data, 0).train, settings


def _load_crops(pixels: int, folder: Path) -> Work:
    """Load eight training crops with no cache."""
    dataset = TrainingSet(*_large_images(pixels, folder, **{"data.cache_megabytes": 0}))
    rng = np.random.default_rng(0)
    return lambda: [dataset.example(n % 2, BatchStyle(), rng) for n in range(8)]


def _validate_in_a_budget(pixels: int, folder: Path) -> Work:
    """Plan a validation for a budget of 12 seconds and run it, with an untrained ResNet-18."""
    keys = presets.compose("model/slim") | presets.compose("backbone/resnet18")
    split, settings = _large_images(pixels, folder, **keys, **{"train.max_minutes": 0.2})
    model = build_rcnn(settings.model, settings.preprocess, 1, load_pretrained=False)

    def work() -> None:
        validator = Validator(split, settings, _CPU, ProcessGroup())
        validator.estimate_seconds(model)
        validator(model)

    return work
