import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detkit.data import rasterizing
from detkit.ops.masks import decode_rle
from tests.coco_files import annotation, content, square, write


@pytest.mark.parametrize("seed", range(20))
def test_a_polygon_drawn_in_pieces_has_pycocotools_pixels(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    polygon = [rng.uniform(-20, 90, 2 * rng.integers(10, 60)).tolist() for _ in range(seed % 3 + 1)]
    expected = coco_mask.merge(coco_mask.frPyObjects(polygon, 50, 70))
    monkeypatch.setattr(rasterizing, "_LENGTH_AT_ONCE", 150)
    assert rasterizing.is_heavy(polygon, 50, 70)
    assert rasterizing.encode(polygon, 50, 70) == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_far_vertex_does_not_bend_its_edges(seed):
    rng = np.random.default_rng(seed)
    ring = np.concatenate([rng.uniform(0, 60, (2, 2)), rng.uniform(500, 3000, (1, 2))])
    expected = coco_mask.decode(coco_mask.frPyObjects([ring.ravel().tolist()], 60, 60)[0])
    found = coco_mask.decode(rasterizing.encode(rasterizing.to_polygon([ring], 60, 60), 60, 60))
    assert (found ^ expected).sum() < 25


@pytest.mark.parametrize("seed", range(10))
def test_the_rectangles_of_runs_are_their_mask(seed):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random((4, 30)) < rng.choice([0.1, 0.5, 0.95]), np.uint8)
    boxes = rasterizing.run_rectangles(decode_rle(coco_mask.encode(mask)["counts"].decode()), 4)
    assert np.array_equal(rasterizing.rectangle_footprint(boxes, (4, 30)), mask)


def zigzag(points, side):
    steps = np.arange(points)
    return [np.stack([steps % 2 * side, steps * side / points], 1).round(4).ravel().tolist()]


# Reads the labels, draws them for training and for a report, and scores the true boxes.
USE_LABELS = """
import json, resource, sys
from pathlib import Path
import numpy as np
from detkit.data import rasterizing
from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.evaluation.metrics import score
from detkit.reports.pictures import Canvas
import hotcoco, pycocotools.cocoeval

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
problems = Problems()
split = read_annotations(Path(sys.argv[1]), problems).finish()
for entry, box in zip(split.objects, split.corners(split.objects)):
    if entry["has_mask"]:
        split.shapes.in_box(entry["row"], box)
        split.shapes.in_box(entry["row"], np.array([20.0, 20, 30, 30]))
        split.shapes.bounds(entry["row"], box)
for image in range(len(split)):
    Canvas(split, image, None).with_ground_truth()
truth = split.to_coco()
found = [{**entry, "score": 1} for entry in truth["annotations"]]
for entry in found:
    size = split.size_of(entry["image_id"] - 1)
    entry["segmentation"] = rasterizing.encode([[0, 0, 9, 0, 9, 9]], *size)
    entry["segmentation"]["counts"] = entry["segmentation"]["counts"].decode()
for library in ("hotcoco", "pycocotools"):
    score(truth, found, "segm", library)
print(json.dumps(split.objects["has_mask"].tolist()))
print(json.dumps({problem.kind: problem.count for problem in problems}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_extreme_masks_are_drawn_or_refused_under_a_memory_cap(tmp_path):
    pytest.importorskip("hotcoco")
    side = 1 << 15
    whole = {"size": [side, side], "counts": [5, side * side - 5]}
    cases = [  # the image, the changes to an ordinary object, and whether its mask is kept
        (1, {"segmentation": zigzag(1_000_000, 990)}, False),
        (1, {"segmentation": zigzag(100_000, 2)}, False),
        (1, {"segmentation": zigzag(3_000, 990), "box": (0, 0, 990, 990), "area": ...}, True),
        (1, {"segmentation": [[-9e5, -9e5, 9e5, -9e5, 9e5, 9e5]]}, True),
        (1, {"segmentation": [[0, 0, 1e12, 0, 1e12, 1e12]]}, False),
        (1, {"segmentation": ..., "box": (-9e5 / 2, -9e5 / 2, 9e5, 9e5)}, False),
        (1, {"segmentation": {"size": [10**6] * 2, "counts": [0, 10**12]}}, False),
        (2, {"segmentation": [square(9, 9, 50), square(30_000, 30_000, 50)], "area": ...}, True),
        (2, {"segmentation": whole, "box": (0, 0, side, side)}, True),
    ]
    entries = [annotation(n, image, **own) for n, (image, own, _) in enumerate(cases, 1)]
    data = content(entries, size=(1000, 1000))
    data["images"][1] |= {"height": side, "width": side}
    command = [sys.executable, "-c", USE_LABELS, write(tmp_path / "labels.json", data)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    has_mask, problems = map(json.loads, done.stdout.splitlines()[-2:])
    assert has_mask == [is_kept for *_, is_kept in cases]
    assert problems["mask_invalid"] == 4
