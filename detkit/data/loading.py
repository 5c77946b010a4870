"""Loads checked splits from the `data` settings, for training, evaluation and `check_data`."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from detkit.config.schema import AttributeTable, DataSettings, KeypointHeadSettings
from detkit.data.checks.attributes import encode_attributes
from detkit.data.checks.copies import check_copies, check_overlap
from detkit.data.checks.images import inspect_images, skip_budget
from detkit.data.checks.problems import Problems
from detkit.data.checks.repairs import RawSplit
from detkit.data.classes import remap_classes
from detkit.data.formats.base import Request
from detkit.data.formats.coco import read_annotations, to_raw_split
from detkit.data.formats.image_paths import locate_images
from detkit.data.formats.json_file import gc_paused
from detkit.data.formats.layouts import Layout, Source
from detkit.data.formats.registry import FORMATS
from detkit.data.holdout import hold_out
from detkit.data.keypoints import remap_keypoints
from detkit.data.split import Split
from detkit.errors import InputError

log = logging.getLogger(__name__)

# How far the images are checked: the headers of those that are present, the headers of all, or
# fully decoded if there are any at all.
Depth = Literal["optional", "headers", "decode"]

_NO_KEYPOINTS = KeypointHeadSettings()


class TrainingData(NamedTuple):
    """The training and validation splits of a run."""

    train: Split
    val: Split  # remapped to the training split's classes
    held_out: list[str] | None  # the validation images' names, if detkit chose them


def read_split(
    source: Source,
    depth: Depth,
    problems: Problems,
    may_skip: bool = False,
    held_out: Sequence[str] | None = None,
    with_attributes: bool = False,
) -> Split:
    """Read one split, locate and check its images, and record what is wrong in `problems`.

    With `may_skip`, a few missing or damaged images are skipped instead of being an error.
    If the file lists most of the images in `held_out`, only those are kept.
    """
    raw = _read_labels(source, problems, with_attributes)
    unusable: dict[int, str] = {}
    rotation = source.settings.exif_rotation
    if depth == "optional":
        with contextlib.suppress(InputError):
            locate_images(raw.split, source, Problems())
        if (raw.split.paths != "").any():  # so that the labels are those that training sees
            inspect_images(raw, False, rotation, problems)
    else:
        locate_images(raw.split, source, problems)
        if (raw.split.paths != "").any():
            unusable = inspect_images(raw, depth == "decode", rotation, problems)
        elif depth == "decode" and source.images is None:
            problems.add(source.annotations, "images_absent", [], len(raw.split))
        else:
            raise InputError(
                f"None of the images of {source.annotations}, such as {raw.split.names[0]}, is "
                f"in {source.images or source.root}. "
                f"Set their folder with data.{source.role}.images=FOLDER."
            )
    split = raw.finish()
    if held_out and 2 * (chosen := _among(split, held_out)).sum() > len(set(held_out)):
        log.info("Scoring the %d images that training held out of %s.", chosen.sum(), split.file)
        _check_held_out(split, held_out, problems)
        lost = [text for image, text in unusable.items() if chosen[image]]
        problems.add(split.file, "image_unusable", lost, len(lost))
        return split.subset(chosen)
    can_skip = may_skip and len(unusable) <= skip_budget(len(split))
    kind = "image_skipped" if can_skip else "image_unusable"
    problems.add(split.file, kind, unusable.values(), len(unusable))
    return split.subset(~np.isin(np.arange(len(split)), list(unusable))) if unusable else split


def _read_labels(source: Source, problems: Problems, with_attributes: bool) -> RawSplit:
    options = (source.annotations, problems, source.with_keypoints, with_attributes)
    if source.tree is None:
        return read_annotations(*options)
    if len(source.listings) > 1:
        raise InputError(f"{source.annotations} holds several sets of labels for one split.")
    with gc_paused():
        request = Request(source.listings[0], source.tree, problems, source.settings)
        return to_raw_split(FORMATS[source.format].read(request), *options, source.format)


def _training_source(layout: Layout) -> Source:
    if source := layout.source("train"):
        return source
    settings = layout.settings
    if settings.root:
        raise InputError(
            f"data.root={settings.root} has no training split. Set data.train.annotations=FILE."
        )
    raise InputError("There is no data. Set data.root=FOLDER, or data.train.annotations=FILE.")


def read_splits(
    settings: DataSettings,
    depth: Depth,
    problems: Problems,
    head: KeypointHeadSettings = _NO_KEYPOINTS,
    with_attributes: bool = False,
) -> tuple[Split, Split | None]:
    """Read the training split, and the validation split if the data has one."""
    layout = Layout(settings, head.enabled)
    source, val_source = _training_source(layout), layout.source("val")
    if settings.root and Path(settings.root).is_dir() and not settings.train.annotations:
        named = val_source and val_source.annotations
        unread = [
            str(file) for file in layout.other_labels(source, without_role=True) if file != named
        ]
        problems.add(source.root, "file_unused", unread, len(unread))
    train = read_split(source, depth, problems, may_skip=True, with_attributes=with_attributes)
    train = remap_keypoints(train, head, head.names, problems)
    if head.enabled and len(train.with_keypoints()) == 0:
        problems.add(train.file, "no_keypoints", [])
    if len(train.non_crowd) == 0:
        problems.add(train.file, "no_objects", [])
    else:
        unused = [
            c.name for c, n in zip(train.classes, train.objects_per_class(), strict=True) if not n
        ]
        problems.add(train.file, "category_unused", unused, len(unused))
    if val_source is None or (val_source.has_labels_of(source) and not settings.val.annotations):
        if depth == "decode":  # training looks when it holds images out
            check_copies(train, problems)
        return train, None
    val = read_split(val_source, depth, problems, with_attributes=with_attributes)
    val = remap_classes(val, train.classes, problems)
    val = remap_keypoints(val, head, train.keypoints and train.keypoints.names, problems)
    if len(absent := [split for split in (train, val) if (split.paths == "").all()]) == 1:
        lost = (f"{name} was not found" for name in absent[0].names.tolist())
        problems.add(absent[0].file, "image_unusable", lost, len(absent[0]))
    else:
        check_overlap(train, val, problems)
    _check_scorable(val, problems, train)
    return train, val


def load_training_data(
    settings: DataSettings,
    seed: int,
    held_out: Sequence[str] | None = None,
    head: KeypointHeadSettings = _NO_KEYPOINTS,
    with_attributes: bool = False,
) -> TrainingData:
    """Load both splits for training, holding out validation images if the data has none.

    `held_out` names the validation images of a run that is being resumed.
    """
    problems = Problems()
    train, val = read_splits(settings, "headers", problems, head, with_attributes)
    problems.announce()
    names = None
    if val is None and len(train) == 1:
        log.warning("%s has one image, so it is used for validation too.", train.file)
        val = train
    elif val is None:
        train, val = _hold_out(train, settings.val_fraction, seed, held_out)
        names = val.names.tolist()
        log.info("There is no validation split, so %d images are held out as one.", len(val))
    if not settings.keep_empty:
        objects = train.with_keypoints() if head.enabled else train.non_crowd
        is_empty = np.bincount(objects["image"], minlength=len(train)) == 0
        log.info("data.keep_empty=false skips %d images.", is_empty.sum())
        train = train.subset(~is_empty)
    return TrainingData(train, val, names)


def _hold_out(
    split: Split, fraction: float, seed: int, held_out: Sequence[str] | None
) -> tuple[Split, Split]:
    """Divide `split` for training and validation: by the names `held_out`, or else at random."""
    problems = Problems()
    if held_out is None:
        chosen = hold_out(split, fraction, seed, check_copies(split, problems))
    else:
        chosen = _among(split, held_out)
        _check_held_out(split, held_out, problems)
    train, val = split.subset(~chosen), split.subset(chosen)
    check_overlap(train, val, problems)  # a stored list may predate a copy
    _check_scorable(val, problems, train)
    problems.announce()
    return train, val


def with_attribute_targets(data: TrainingData, table: AttributeTable | None) -> TrainingData:
    """Encode both splits' attributes as the targets that `table` describes."""
    if not table:
        return data
    problems = Problems()
    train = encode_attributes(data.train, table, problems, is_training=True)
    val = encode_attributes(data.val, table, problems, is_training=False)
    problems.announce()
    return data._replace(train=train, val=val)


def load_evaluation_data(
    settings: DataSettings,
    depth: Depth,
    problems: Problems,
    held_out: Sequence[str] | None,
    with_keypoints: bool = False,
) -> Split:
    """Load the split `data.split`. `held_out` names the checkpoint's validation images."""
    split = _read_evaluation_split(settings, depth, problems, held_out, with_keypoints)
    if settings.split != "test":  # which may well have no labels
        _check_scorable(split, problems)
    return split


def _read_evaluation_split(
    settings: DataSettings,
    depth: Depth,
    problems: Problems,
    held_out: Sequence[str] | None,
    with_keypoints: bool,
) -> Split:
    layout = Layout(settings, with_keypoints)
    source = layout.source(settings.split)
    if source and (settings.split != "val" or settings.val.annotations):
        return read_split(source, depth, problems)
    if source:  # training would have split it, if it is the only file
        is_only_file = held_out and not layout.other_labels(source)
        return read_split(source, depth, problems, held_out=held_out if is_only_file else None)
    if settings.split != "val" or not (source := layout.source("train")):
        key = f"data.{settings.split}.annotations=FILE"
        where = f"data.root={settings.root} has no" if settings.root else "There is no"
        raise InputError(f"{where} {settings.split} split. Set data.root=FOLDER, or {key}.")
    split = read_split(source, depth, problems, held_out=held_out)
    if not (held_out and _among(split, held_out).all()):
        log.warning("There is no validation split, so all of %s is scored.", split.file)
    return split


def _among(split: Split, names: Sequence[str]) -> np.ndarray:
    """Return a boolean mask [N] of the images whose name is in `names`."""
    name_set = set(names)
    return np.array([name in name_set for name in split.names.tolist()])


def _check_held_out(split: Split, held_out: Sequence[str], problems: Problems) -> None:
    gone = sorted(set(held_out) - set(split.names.tolist()))
    problems.add(split.file, "held_out_missing", gone, len(gone))


def _check_scorable(val: Split, problems: Problems, train: Split | None = None) -> None:
    """Report a validation split that gives no AP: at all, or for a task that `train` has."""
    if len(val.non_crowd) == 0:
        problems.add(val.file, "nothing_to_score", [], len(val))
    elif train is not None:
        lacks = {
            "masks": train.has_masks and not val.has_masks,
            "keypoints": len(train.with_keypoints()) and not len(val.with_keypoints()),
        }
        if tasks := [task for task, is_lacking in lacks.items() if is_lacking]:
            problems.add(val.file, "task_unscored", tasks, len(val))
