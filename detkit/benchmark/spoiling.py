"""Plants faults in a split's labels, so that an audit can be scored."""

from typing import NamedTuple

import numpy as np
import torch

from detkit.data.editing import Rle, SplitEditor
from detkit.data.split import Split
from detkit.ops.boxes import box_iou
from detkit.ops.masks import paste_mask

_MOVED_IOU = (0.3, 0.6)  # of a loose or shifted box with the true one
_EMPTY_IOU = 0.1  # the most that a label on nothing overlaps any true one
_TRIES = 200


class Fault(NamedTuple):
    """A planted fault."""

    kind: str
    image: int
    box: np.ndarray  # x1, y1, x2, y2: of the wrong label, or of the deleted one


def spoil(split: Split, share: float, seed: int) -> tuple[Split, list[Fault]]:
    """Return a copy in which `share` of the labels are wrong, equally many of each kind.

    A set of one class has no wrong classes.
    """
    random, editor, faults = np.random.default_rng(seed), SplitEditor(split), []
    used = np.unique(split.non_crowd["label"])
    kinds = ["missing", "location", "spurious", *["class"] * (len(used) > 1)]
    boxes, usable = split.corners(split.objects), np.flatnonzero(~split.objects["crowd"])
    for number, index in enumerate(random.permutation(usable)[: round(share * len(usable))]):
        kind, own, box = kinds[number % len(kinds)], split.objects[index], boxes[index]
        image = int(own["image"])
        if kind == "missing":
            editor.remove(index)
        elif kind == "class":
            editor.set_label(index, random.choice(used[used != own["label"]]))
        else:
            others = boxes[split.indices_of(image)] if kind == "spurious" else None
            if (box := _misplace(box, split.size_of(image), others, random)) is None:
                continue
            bbox, mask = [*box[:2], *box[2:] - box[:2]], _moved_mask(split, index, box)
            if kind == "spurious":
                editor.add(image, own["label"], bbox, mask)
            else:
                editor.set_box(index, bbox)
                editor.set_mask(index, mask)
        faults.append(Fault(kind, image, box))
    return editor.finish(), faults


def _misplace(
    box: np.ndarray, size: tuple[int, int], others: np.ndarray | None, random: np.random.Generator
) -> np.ndarray | None:
    """Return `box` loosened or shifted; or, given the image's `others`, moved clear of them."""
    sides, limits = box[2:] - box[:2], np.array(size[::-1])
    if others is not None:
        tries = np.tile(random.uniform(0, limits - sides, (_TRIES, 2)), 2) + np.r_[0, 0, sides]
    elif random.random() < 0.5:
        tries = box + random.uniform(0, 0.5, (_TRIES, 4)) * np.r_[-sides, sides]
    else:
        tries = box + np.tile(random.uniform(-0.5, 0.5, (_TRIES, 2)) * sides, 2)
    tries = tries.clip(0, np.tile(limits, 2))
    against = box[None] if others is None else others
    ious = box_iou(torch.from_numpy(tries), torch.from_numpy(against)).amax(1).numpy()
    low, high = _MOVED_IOU if others is None else (0, _EMPTY_IOU)
    return next(iter(tries[(low <= ious) & (ious <= high)]), None)


def _moved_mask(split: Split, index: int, box: np.ndarray) -> Rle | None:
    own = split.objects[index]
    if not own["has_mask"]:
        return None
    grid = torch.tensor(split.shapes.in_box(own["row"], split.corners(own[None])[0]) / 255)
    size = split.size_of(own["image"])
    return paste_mask(grid, torch.from_numpy(box), *size).to_rle(*size)
