"""Small hand-made YOLO sets, whose images are 80 x 60."""

from detkit.config.schema import DataSettings, KeypointHeadSettings
from detkit.data.checks.problems import Problems
from detkit.data.loading import read_splits
from tests.coco_files import counts, write_image

BOX, BOX_IN_PIXELS = "1 0.5 0.5 0.25 0.5\n", [30, 15, 20, 30]
NAMES = "names: [cat, dog]\n"


def make(root, files):
    """Writes each text under its name, and an image for each that is None."""
    for name, text in files.items():
        if text is None:
            write_image(root / name)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def pairs(images, labels, stems, text=BOX):
    return {f"{images}/{s}.jpg": None for s in stems} | {f"{labels}/{s}.txt": text for s in stems}


def read(root, keypoints=False, depth="headers", **settings):
    """The training and validation splits, and the count of each kind of problem that matters."""
    problems, head = Problems(), KeypointHeadSettings(enabled=keypoints)
    root = [str(own) for own in root] if isinstance(root, list) else root and str(root)
    splits = read_splits(DataSettings(root=root, **settings), depth, problems, head, True)
    return *splits, {kind: n for kind, n in counts(problems).items() if kind != "category_unused"}


def class_names(split):
    return [category.name for category in split.classes]


def stems(split):
    return split and "".join(name.rpartition("/")[2][0] for name in split.names.tolist())
