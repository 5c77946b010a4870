"""The `data`, `annotations` and `eval` suites: loading images, reading labels and scoring."""

import contextlib
import io
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import datasets
from torchvision.transforms import v2

from detkit.benchmark.timing import Case, compare, reset_peak_memory
from detkit.benchmark.yolo import yolo_case
from detkit.config import presets, schema
from detkit.config.schema import Settings
from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.data.formats.coco_results import read_results
from detkit.data.loading import load_training_data
from detkit.data.pipeline.loader import training_batches
from detkit.data.split import Split
from detkit.data.synthetic import generate_shapes
from detkit.evaluation.metrics import score

_CPU = torch.device("cpu")
_OBJECTS_PER_IMAGE = 860_000 / 118_000


def _quietly(work: Callable[[], Any]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return work()


def run_data(settings: Settings) -> Iterator[Case]:
    """Time decoding, masks, resizing to 800 and flipping, in one process and with no cache."""
    with tempfile.TemporaryDirectory() as folder:
        overrides: dict[str, Any] = {
            "data.workers": 0,
            "data.cache_megabytes": 0,
            "data.keep_empty": False,
        }
        overrides |= presets.compose("augment/flip") | {"preprocess.short_side": 800}
        if not (settings.data.root or settings.data.train.annotations):
            overrides["data.root"] = str(generate_shapes(Path(folder), 48, 1, (480, 640)))
        settings = schema.update(settings, {**overrides, "train.batch_size": 2})
        split = load_training_data(settings.data, 0).train
        split = split.subset(np.arange(len(split)) < min(len(split) // 2 * 2, 200))

        augment = v2.Compose(
            [v2.ToImage(), v2.RandomShortestSize(800, 1333), v2.RandomHorizontalFlip()]
        )
        root = split.paths[0].removesuffix(split.names[0])
        baseline = _quietly(
            lambda: datasets.CocoDetection(root, str(split.file), transforms=augment)
        )
        baseline.ids = [split.id_of(image) for image in range(len(split))]
        baseline = datasets.wrap_dataset_for_transforms_v2(baseline, ("boxes", "labels", "masks"))

        def ours() -> int:
            batches = itertools.islice(training_batches(split, settings, _CPU), len(split) // 2)
            return sum(int(batch.micro_batches[0].targets.valid.sum()) for batch in batches)

        def theirs() -> int:
            return sum(len(baseline[image][1]["masks"]) for image in range(len(split)))

        torch.testing.assert_close(ours() + int(split.objects["crowd"].sum()), theirs())
        case = compare("load_images", ours, {"torchvision": theirs}, _CPU, 5)
        yield case | {"images": len(split), "objects": len(split.non_crowd)}


def write_like_coco(path: Path, images: int) -> Path:
    """Write synthetic labels with COCO's 80 classes, objects per image and points per polygon."""
    rng = np.random.default_rng(0)
    listed = [
        {"id": n, "file_name": f"{n:012}.jpg", "height": 480, "width": 640} for n in range(images)
    ]
    categories = [{"id": n, "name": f"thing {n}"} for n in range(1, 81)]
    angles = np.linspace(0, 2 * np.pi, 27, endpoint=False)
    ring = (np.column_stack([np.cos(angles), np.sin(angles)]) + 1) / 2
    with path.open("w") as file:
        file.write(json.dumps({"info": {}, "images": listed, "categories": categories})[:-1])
        file.write(', "annotations": [')
        count = round(images * _OBJECTS_PER_IMAGE)
        for ids in np.array_split(np.arange(1, count + 1), 1 + count // 20_000):
            sizes = (
                8 * 2 ** rng.uniform(0, 5, (len(ids), 1)) * rng.uniform(0.7, 1.4, (len(ids), 2))
            ).round(2)
            corners = (rng.random(sizes.shape) * ([640, 480] - sizes)).round(2)
            outlines = (corners[:, None] + ring * sizes[:, None]).round(2).reshape(len(ids), 1, -1)
            columns = {
                "segmentation": outlines,
                "area": 0.78 * sizes.prod(1),
                "iscrowd": 0 * ids,
                "image_id": rng.integers(images, size=len(ids)),
                "bbox": np.hstack([corners, sizes]),
                "category_id": rng.zipf(1.4, len(ids)) % 80 + 1,
                "id": ids,
            }
            rows = zip(*(column.tolist() for column in columns.values()), strict=True)
            entries = [dict(zip(columns, row, strict=True)) for row in rows]
            file.write("," * bool(ids[0] > 1) + json.dumps(entries, separators=(",", ":"))[1:-1])
        file.write("]}")
    return path


def _read(path: Path) -> Split:
    return read_annotations(path, Problems()).finish()


def _measure_load(load: Callable[[], Any], count: Callable[[Any], int]) -> tuple[int, int | None]:
    """Return the number of objects loaded, and the bytes that stay in use (None off Linux)."""
    if sys.platform != "linux":
        return count(load()), None
    before, loaded = reset_peak_memory(), load()
    return count(loaded), reset_peak_memory() - before


def _annotations_case(path: Path, images: int) -> Case:
    objects, held = _measure_load(lambda: _read(path), lambda split: len(split.objects))
    baseline_objects, baseline_held = _measure_load(
        lambda: _quietly(lambda: COCO(path)), lambda coco: len(coco.anns)
    )
    torch.testing.assert_close(objects, baseline_objects)
    baseline = {"pycocotools": lambda: _quietly(lambda: COCO(path))}
    case = compare(f"read_{images}_images", lambda: _read(path), baseline, _CPU, 1, warm_up=False)
    return case | {"objects": objects, "held_bytes": held, "peer_held_bytes": baseline_held}


def run_annotations() -> Iterator[Case]:
    """Time reading label files of COCO's size and of a tenth of it, against pycocotools.

    A YOLO set of 100,000 images follows.
    """
    with tempfile.TemporaryDirectory() as folder:
        for images in (11_800, 118_000):
            yield _annotations_case(write_like_coco(Path(folder, "labels.json"), images), images)
        yield yolo_case(Path(folder, "yolo"), 100_000)


def run_eval() -> Iterator[Case]:
    """Time scoring 5,000 images from the two files, with about seven detections per object."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        labels, results = (
            write_like_coco(Path(folder, "val.json"), 5000),
            Path(folder, "results.json"),
        )
        found = []
        for entry in json.loads(labels.read_text())["annotations"] * 7:
            noise = rng.uniform(0, 0.5)
            box = entry["bbox"] + noise * rng.uniform(-1, 1, 4) * np.tile(entry["bbox"][2:], 2)
            label = entry["category_id"] if rng.random() < 0.6 else int(rng.integers(1, 81))
            location = {"image_id": entry["image_id"], "bbox": box.round(2).tolist()}
            found.append(
                {**location, "category_id": label, "score": round(rng.uniform(0.5, 1) - noise, 4)}
            )
        results.write_text(json.dumps(found))
        ap = {}

        def ours() -> None:
            split = _read(labels)
            ap["ours"] = score(split.to_coco(), read_results(results, split), "bbox").metrics["AP"]

        def theirs() -> None:
            truth = COCO(labels)
            evaluator = COCOeval(truth, truth.loadRes(str(results)), "bbox")
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
            ap["theirs"] = float(evaluator.stats[0])

        baseline = {"pycocotools": lambda: _quietly(theirs)}
        case = compare("score_5000_images", ours, baseline, _CPU, 1, warm_up=False)
        torch.testing.assert_close(ap["ours"], ap["theirs"], rtol=0, atol=1e-6)
        yield case | {"detections": len(found), "AP": ap["ours"]}
