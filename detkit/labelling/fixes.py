"""`fixes.json`, a list of corrections to a data set's labels: its entries, and applying them."""

import collections
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.editing import SplitEditor, model_labelled
from detkit.data.formats.json_file import read_json
from detkit.data.masks import MAX_COORDINATE, check_rle, encode
from detkit.data.split import Split
from detkit.errors import InputError, suggest
from detkit.utils.notices import Notices

_Position = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
_Length = Annotated[float, msgspec.Meta(gt=0, le=MAX_COORDINATE)]
Bbox = tuple[_Position, _Position, _Length, _Length]

_TOLERANCE = 0.02  # pixels, as `convert` rounds boxes


class Label(msgspec.Struct, forbid_unknown_fields=True):
    """An object as the data set has it, by which a fix finds it."""

    name: str = msgspec.field(name="class")
    bbox: Bbox
    annotation_id: int | str | None = None


class Proposal(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What an object is to become. Without a `bbox`, its shape stays."""

    name: str = msgspec.field(name="class")
    bbox: Bbox | None = None
    segmentation: dict[str, Any] | None = None  # RLE
    model: str | None = None  # which drew the mask
    confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1


class Fix(msgspec.Struct, forbid_unknown_fields=True):
    """Replaces `label` with `proposal`. Without the first it adds, and without the last removes."""

    split: str
    image: str
    label: Label | None
    proposal: Proposal | None
    image_id: int | str | None = None  # tells images of one name apart


def read_fixes(path: Path) -> list[Fix]:
    """Read a `fixes.json`. Raises InputError if it is not one."""
    try:
        return msgspec.convert(read_json(path), list[Fix])
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not a list of fixes: {error}. Give the file that the page of audit saves."
        ) from None


def apply_fixes(splits: Mapping[str, Split], fixes: list[Fix], path: Path) -> dict[str, Split]:
    """Return `splits`, by role, with all the `fixes` from `path`. Raises if one does not fit."""
    notices = Notices()
    fixers = {role: _Fixer(split, notices) for role, split in splits.items()}
    for number, fix in enumerate(fixes, 1):
        try:
            if fix.split not in fixers:
                raise InputError(f"the data has no {fix.split} split.")
            fixers[fix.split].apply(fix)
        except InputError as error:
            raise InputError(
                f"{path}, fix {number}, for {fix.image}: {error} Fixes apply to the labels that "
                "were audited. Nothing was written."
            ) from None
    notices.report()
    return {role: fixer.editor.finish() for role, fixer in fixers.items()}


class _Fixer:
    """Applies fixes to one split."""

    def __init__(self, split: Split, notices: Notices) -> None:
        self._split, self.editor, self._notices = split, SplitEditor(split), notices
        self._labels = {category.name: label for label, category in enumerate(split.classes)}
        self._changed, self._added = set[int](), set[tuple[int, int, Bbox]]()

    @functools.cached_property
    def _images(self) -> dict[str, list[int]]:
        images = collections.defaultdict(list)
        for image, name in enumerate(self._split.names.tolist()):
            images[name].append(image)
        return images

    def apply(self, fix: Fix) -> None:
        images = self._images.get(fix.image, [])
        if len(images) > 1:
            images = [image for image in images if self._split.id_of(image) == fix.image_id]
        if not images:
            raise InputError(f"{self._split.file} has no such image.")
        image, new = images[0], fix.proposal
        index = None if fix.label is None else self._take(image, fix.label)
        if new is None:
            if index is None:
                raise InputError("it has neither a label nor a proposal.")
            self.editor.remove(index)
            return
        self._check_shape(image, new)
        label = self._label(new.name)
        marks = model_labelled(new.model, new.confidence) if new.model else {}
        if index is None:
            if new.bbox is None:
                raise InputError("a new object needs a bbox.")
            if self._has(image, new, new.bbox) or (image, label, new.bbox) in self._added:
                raise InputError("the new object is there already.")
            self._added.add((image, label, new.bbox))
            self.editor.add(image, label, new.bbox, new.segmentation, marks)
            return
        self.editor.set_label(index, label)
        if new.bbox:
            self.editor.set_box(index, new.bbox)
            if self._split.objects["has_mask"][index] and not new.segmentation:
                what = "Masks that were removed, as their box has moved"
                self._notices.add(what, fix="add_masks draws new ones.", example=fix.image)
        if new.bbox or new.segmentation:
            self.editor.set_mask(index, new.segmentation, marks)

    def _label(self, name: str) -> int:
        if name not in self._labels:
            raise InputError(f"the data has no class '{name}'. {suggest(name, self._labels)}")
        return self._labels[name]

    def _find(self, image: int, label: Label) -> list[int]:
        indices, objects = self._split.indices_of(image), self._split.objects_of(image)
        fits = np.abs(objects["bbox"] - label.bbox).max(1) <= _TOLERANCE
        return indices[fits & (objects["label"] == self._label(label.name))].tolist()

    def _has(self, image: int, new: Proposal, bbox: Bbox) -> bool:
        """Return whether the object is there. YOLO and LabelMe keep only its mask's box."""
        boxes = [bbox]
        if new.segmentation:
            height, width = self._split.size_of(image)
            boxes.append(tuple(coco_mask.toBbox(encode(new.segmentation, height, width))))
        return any(self._find(image, Label(new.name, box)) for box in boxes)

    def _take(self, image: int, label: Label) -> int:
        """Return the index of the object `label`, which no other fix may then change."""
        if not (found := self._find(image, label)):
            raise InputError(f"it has no '{label.name}' at {list(label.bbox)}.")
        if not (found := [index for index in found if index not in self._changed]):
            raise InputError("an earlier fix changes the same label.")
        ids = {self._split.annotation_id(self._split.objects["row"][n]): n for n in found[::-1]}
        self._changed.add(index := ids.get(label.annotation_id, found[0]))
        return index

    def _check_shape(self, image: int, new: Proposal) -> None:
        height, width = self._split.size_of(image)
        if new.bbox and height:
            x, y, across, down = new.bbox
            if not (-across < x < width and -down < y < height):
                raise InputError(f"the new box lies outside the image of {width} x {height}.")
        if new.segmentation is not None:
            try:
                size = check_rle(new.segmentation)[:2]
            except ValueError as error:
                raise InputError(f"the new mask is invalid: {error}.") from None
            if size != (height, width):
                raise InputError(f"the new mask is not of the image's size, {width} x {height}.")
