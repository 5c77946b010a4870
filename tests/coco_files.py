"""Small hand-made COCO sets."""

import json

from PIL import Image

from detkit.config.schema import DataSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.data.loading import load_training_data, read_splits
from tests.noise import noise


def square(x, y, side):
    return [x, y, x + side, y, x + side, y + side, x, y + side]


def annotation(id=1, image=1, category=1, box=(10, 10, 20, 20), **changes):
    """An ordinary object. A change to `...` removes the field."""
    x, y, width, height = box
    entry = {
        "id": id,
        "image_id": image,
        "category_id": category,
        "bbox": list(box),
        "area": width * height,
        "iscrowd": 0,
        "segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]],
        **changes,
    }
    return {key: value for key, value in entry.items() if value is not ...}


def content(annotations=None, images=2, names=("cat", "dog"), prefix="", size=(60, 80)):
    return {
        "images": [
            {"id": n, "file_name": f"{prefix}{n}.png", "height": size[0], "width": size[1]}
            for n in range(1, images + 1)
        ],
        "annotations": [annotation(n, n) for n in range(1, images + 1)]
        if annotations is None
        else annotations,
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
    }


def write(path, data, images=None):
    """Writes the file, and if `images` is a folder, an image of noise for each entry."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    for entry in data["images"] if images else []:
        write_image(images / entry["file_name"], (entry["height"], entry["width"]))
    return path


def write_image(path, size=(60, 80), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(path, (*size, 3))).save(path, **options)
    return path


def read_file(path):
    """The split, and the count of each kind of problem."""
    problems = Problems()
    split = read_annotations(path, problems).finish()
    return split, counts(problems)


def read(folder, data):
    return read_file(write(folder / "labels.json", data))


def load(root, **settings):
    return load_training_data(DataSettings(root=str(root), **settings), seed=0)


def check(root, depth="headers", announce=False, **settings):
    """The training split under `root`, and the count of each kind of problem in both splits."""
    problems = Problems()
    train, _ = read_splits(DataSettings(root=str(root), **settings), depth, problems)
    if announce:
        problems.announce()
    return train, counts(problems)


def counts(problems):
    return {problem.kind: problem.count for problem in problems}


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif
