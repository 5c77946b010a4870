"""`MaskingJob`: segments a data set's boxes that have no mask, and can be stopped and resumed."""

import collections
import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from detkit.config.schema import Settings
from detkit.data.editing import Rle, SplitEditor, model_labelled
from detkit.data.split import Split
from detkit.evaluation.evaluator import read_labelled_image
from detkit.images.parts import ImagePart, Window
from detkit.inference.writers.journal import Entry, Journal
from detkit.labelling.sam import Segmenter
from detkit.ops.masks import MaskPatch
from detkit.structures import Size
from detkit.utils import files
from detkit.utils.console import Progress
from detkit.utils.outputs import OutputFolder

log = logging.getLogger(__name__)

# SAM's masks have 256 cells a side, so an object then spans at least 8 of them.
_WINDOW_PER_OBJECT = 32
_SMALLEST_CROP = 512


class NewMask(NamedTuple):
    """The mask that the model gave a box."""

    role: str
    index: int  # type: ignore[assignment]  # in its split's `objects`
    rle: Rle
    confidence: float


class _Task(NamedTuple):
    role: str
    image: int
    indices: np.ndarray  # of the image's objects without a mask
    windows: dict[Window, list[int]]  # positions in `indices`


def plan_windows(size: Size, boxes: np.ndarray) -> dict[Window, list[int]]:
    """Return the windows to encode, each with its rows of `boxes` [N, 4].

    That is the whole image, but for objects that would be too small in it. Those go to the crops
    of a grid, whose side is a power of two, so that neighbours share one.
    """
    limits, longer = np.array(size[::-1]), (boxes[:, 2:] - boxes[:, :2]).max(1)

    def cell(box: np.ndarray, side: int) -> Window:
        step = side * 7 // 8
        corner = (np.floor((box[:2] + box[2:]) / 2 / step) * step - (side - step) // 2).astype(int)
        corner = corner.clip(0, np.maximum(limits - side, 0))
        x1, y1, x2, y2 = np.r_[corner, np.minimum(corner + side, limits)].tolist()
        return x1, y1, x2, y2

    windows: dict[Window, list[int]] = collections.defaultdict(list)
    for row in longer.argsort(kind="stable").tolist():
        box, side = boxes[row], _SMALLEST_CROP
        while 2 * side <= max(size):
            window = cell(box, side)
            is_inside = (box[:2] >= window[:2]).all() and (box[2:] <= window[2:]).all()
            is_shared = window in windows and 2 * longer[row] <= side
            if is_inside and (is_shared or 2 * side > _WINDOW_PER_OBJECT * longer[row]):
                break
            side *= 2
        else:
            window = (0, 0, size[1], size[0])
        windows[window].append(row)
    return dict(windows)


class MaskingJob:
    """The work on `splits`, by role. Each finished window goes into a journal in `output`."""

    def __init__(
        self, splits: Mapping[str, Split], settings: Settings, output: OutputFolder
    ) -> None:
        self._splits, self._settings, self._output = splits, settings, output
        self._tasks, stamps = dict[str, _Task](), {}
        for role, split in splits.items():
            lacking = ~split.objects["has_mask"] & ~split.objects["crowd"]
            for image in np.unique(split.objects["image"][lacking]).tolist():
                indices = (own := split.indices_of(image))[lacking[own]]
                boxes, name = split.corners(split.objects[indices]), f"{role}/{split.ids[image]}"
                windows = plan_windows(split.size_of(image), boxes)
                self._tasks[name] = _Task(role, image, indices, windows)
                stamps[name] = _stamp(Path(split.paths[image]), boxes)
        preprocess = settings.preprocess
        description = {"add_masks.model": settings.add_masks.model}
        bands = {"preprocess.bands": preprocess.bands, "preprocess.levels": preprocess.levels}
        self._journal = Journal(output.path, description | bands, stamps)

    def __len__(self) -> int:
        return sum(len(task.indices) for task in self._tasks.values())

    def run(self, device: torch.device) -> list[NewMask]:
        """Segment what is not yet done, and return all the masks."""
        done = collections.Counter[str]()
        if self._settings.resume:
            self._journal.check()
            done = self._journal.snapshot().progress().frames
        total = sum(len(task.windows) for task in self._tasks.values())
        if done:
            log.info("Resuming after %s of %s images and crops.", f"{done.total():,}", f"{total:,}")
        if done.total() < total:
            segmenter = Segmenter(self._settings.add_masks.model, device)
            try:
                with Progress("Segmenting") as progress:
                    for count, record in enumerate(self._segment(segmenter, done), done.total()):
                        self._output.claim()
                        if count == 0:
                            self._journal.clear()
                        self._journal.append(*record)
                        progress.update((count + 1) / total, f"{count + 1} of {total}")
            except KeyboardInterrupt:
                log.info("The same command with resume=true goes on from here.")
                raise
            finally:
                self._journal.close()
        return [
            NewMask(task.role, int(task.indices[row]), rle, confidence)
            for _, entry in self._journal.snapshot().entries()
            for task in [self._tasks[entry["task"]]]
            for row, rle, confidence in entry["masks"]
        ]

    def _segment(
        self, segmenter: Segmenter, done: Mapping[str, int]
    ) -> Iterator[tuple[str, int, Entry]]:
        for name, (role, index, indices, windows) in self._tasks.items():
            if not (left := list(enumerate(windows.items()))[done[name] :]):
                continue
            split = self._splits[role]
            image = read_labelled_image(split, index, self._settings.preprocess)
            boxes, size = split.corners(split.objects[indices]), split.size_of(index)
            for position, (window, rows) in left:
                found = zip(rows, segmenter.segment(image, window, boxes[rows]), strict=True)
                masks = [(r, m.to_rle(*size), _confidence(m, score)) for r, (m, score) in found]
                yield name, position, {"task": name, "masks": masks}


def _stamp(path: Path, boxes: np.ndarray) -> str:
    digest = hashlib.sha256(boxes.tobytes()).hexdigest()[:16]
    return f"{path.name}:{files.stamp(ImagePart.parse(path).path)}:{digest}"


def _confidence(mask: MaskPatch, score: float) -> float:
    """Return SAM's `score`, times the share of the box that the mask's own box takes."""
    spans = (np.flatnonzero(mask.pixels.any(axis)) for axis in (0, 1))
    area = np.prod([own[-1] - own[0] + 1 if len(own) else 0 for own in spans])
    return float(np.clip(score, 0, 1) * area / mask.pixels.size)


def with_masks(splits: Mapping[str, Split], masks: list[NewMask], model: str) -> dict[str, Split]:
    """Return `splits` with `masks`, which are marked as the work of `model`."""
    editors = {role: SplitEditor(split) for role, split in splits.items()}
    for role, index, rle, confidence in masks:
        editors[role].set_mask(index, rle, model_labelled(model, confidence))
    return {role: editor.finish() for role, editor in editors.items()}
