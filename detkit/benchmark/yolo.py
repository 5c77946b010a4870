"""The YOLO case of the `annotations` suite: reading a set with a label file for each image."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from detkit.benchmark.timing import Case, time_call
from detkit.config.schema import DataSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits

_CLASSES = 80
_OBJECTS_PER_IMAGE = 7.3  # as in COCO


def write_yolo_set(folder: Path, images: int) -> int:
    """Write a training split of small JPEGs with boxes, and return the number of boxes."""
    rng, picture = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (64, 48)).save(picture, "JPEG")
    for part in ("images", "labels"):
        (folder / part / "train").mkdir(parents=True)
    counts = rng.poisson(_OBJECTS_PER_IMAGE, images).tolist()
    for image, count in enumerate(counts):
        boxes = rng.uniform((0.2, 0.2, 0.05, 0.05), (0.8, 0.8, 0.4, 0.4), (count, 4)).tolist()
        rows = zip(rng.integers(_CLASSES, size=count).tolist(), boxes, strict=True)
        lines = ("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *box) for label, box in rows)
        (folder / f"labels/train/{image:012}.txt").write_text("".join(lines))
        (folder / f"images/train/{image:012}.jpg").write_bytes(picture.getvalue())
    names = [f"thing {index}" for index in range(_CLASSES)]
    (folder / "data.yaml").write_text(f"train: images/train\nnames: {names}\n")
    return sum(counts)


def yolo_case(folder: Path, images: int) -> Case:
    """Time what training does with a `data.root`: detection, labels, image headers and checks."""
    objects = write_yolo_set(folder, images)

    def read() -> None:
        train, _ = read_splits(DataSettings(root=str(folder)), "headers", Problems())
        torch.testing.assert_close((len(train), len(train.objects)), (images, objects))

    seconds = time_call(read, torch.device("cpu"))
    return {"name": f"read_{images}_yolo_files", "seconds": seconds, "objects": objects}
