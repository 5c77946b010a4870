"""A prediction as COCO annotations for the journal, and back for a job that resumes."""

from collections.abc import Sequence
from typing import Any

import torch

from detkit.inference.lazy_masks import Masks
from detkit.inference.results import Prediction, to_results
from detkit.inference.shapes import has_mask
from detkit.inference.writers.journal import Entry
from detkit.ops.masks import MaskRuns
from detkit.structures import PIXEL_CENTRE, Category, MaskFragments


def make_entry(found: Prediction, name: str, classes: Sequence[Category]) -> Entry:
    """Return the `image` and the `annotations` without their ids, and what `recall` needs."""
    annotations = to_results(found, None, [category.id for category in classes])
    for row, own in enumerate(annotations):
        if "keypoints" in own:
            own["num_keypoints"] = sum(score > 0 for score in own["keypoints"][2::3])
        if found.masks is not None and has_mask(found, row):
            own["area"] = found.masks.runs(row).area
        else:
            own |= {"segmentation": []} if "segmentation" in own else {}
            own["area"] = round(own["bbox"][2] * own["bbox"][3], 2)
        own["iscrowd"] = 0
        if found.tracks is not None:
            own["track_id"] = int(found.tracks[row])
    image = {"file_name": name, "height": found.size[0], "width": found.size[1]}
    entry: Entry = {"image": image, "annotations": annotations}
    if found.frame is not None:
        image["frame"] = found.frame
    return entry | {"boxes": found.boxes.tolist(), "labels": found.labels.tolist()}


def recall(entry: Entry, classes: Sequence[Category]) -> Prediction:
    """Return as much of an entry's prediction as tracking, drawing and label images need."""
    size, annotations = (entry["image"]["height"], entry["image"]["width"]), entry["annotations"]
    boxes = torch.tensor(entry["boxes"]).reshape(-1, 4)
    rles = {row: rle for row, own in enumerate(annotations) if (rle := own.get("segmentation"))}
    fragments = {row: _as_fragment(rle) for row, rle in rles.items()}
    keypoints = None
    if annotations and "keypoints" in annotations[0]:
        keypoints = torch.tensor([own["keypoints"] for own in annotations]).unflatten(1, (-1, 3))
        keypoints = keypoints + torch.tensor([PIXEL_CENTRE, PIXEL_CENTRE, 0])
    return Prediction(
        boxes,
        torch.tensor([own["score"] for own in annotations]),
        torch.tensor(entry["labels"], dtype=torch.int64),
        [classes[label].name for label in entry["labels"]],
        Masks(torch.zeros(len(boxes), 1, 1), boxes, size, fragments),
        size,
        keypoints,
        has_mask=torch.tensor([row in rles for row in range(len(boxes))], dtype=torch.bool),
    )


def _as_fragment(rle: dict[str, Any]) -> MaskFragments:
    runs, height = MaskRuns.from_rle(rle), rle["size"][0]
    pixels = torch.from_numpy(runs.crop(height).pixels)
    return MaskFragments([pixels], torch.tensor([runs.bounds(height)], dtype=torch.float32))
