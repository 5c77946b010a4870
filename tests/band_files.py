"""Small COCO sets of TIFFs with any bands."""

import json

import numpy as np
import tifffile

from detkit.autoconfig.rules import resolve
from detkit.config.compose import Config
from detkit.data.loading import load_training_data
from tests.coco_files import annotation
from tests.tiny import TINY

GEOREFERENCE = [(34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32616))]


def no_data_tag(value):
    return [(42113, "s", 0, str(value))]


def write_tiff(path, values, **options):
    """Writes `values` [H, W, C] as one page."""
    layout = {"photometric": "minisblack", "planarconfig": "contig"} if values.shape[2] > 1 else {}
    tifffile.imwrite(path, values if layout else values[..., 0], **(layout | options))
    return path


def write_set(root, scenes, **options):
    """Writes `scenes`, each its values and its boxes. The last quarter is for validation."""
    (root / "images").mkdir(parents=True)
    first_val = len(scenes) - max(1, len(scenes) // 4)
    for role, ids in (("train", range(first_val)), ("val", range(first_val, len(scenes)))):
        images, annotations = [], []
        for id in ids:
            values, boxes = scenes[id]
            write_tiff(root / f"images/{id}.tif", values, **options)
            height, width = values.shape[:2]
            images.append({"id": id, "file_name": f"{id}.tif", "height": height, "width": width})
            annotations += [annotation(1000 * id + n, id, box=box) for n, box in enumerate(boxes)]
        content = {"images": images, "annotations": annotations}
        content["categories"] = [{"id": 1, "name": "square"}]
        (root / f"{role}.json").write_text(json.dumps(content))
    return root


def scene(seed, bands=5, size=(64, 64)):
    """Returns 16-bit noise, with one square that only the last band shows, and its box."""
    rng = np.random.default_rng(seed)
    values = rng.integers(1000, 1400, (*size, bands), np.uint16)
    side = int(rng.integers(16, 28))
    y, x = rng.integers(np.subtract(size, side)).tolist()
    values[y : y + side, x : x + side, -1] += 1000
    return values, [(x, y, side, side)]


def resolved(root, **changes):
    """Returns the training split, the settings and the reasons. Two underscores are a dot."""
    own = {key.replace("__", "."): value for key, value in changes.items()}
    config = Config("quickstart", {**TINY, "data.root": str(root), **own})
    train = load_training_data(config.settings().data, 0).train
    return train, *resolve(config, train)
