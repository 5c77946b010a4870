"""Loads checked splits from the `data` settings, for training, evaluation and `check_data`."""

import collections
import contextlib
import filecmp
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from detkit.config.schema import AttributeTable, DataSettings, KeypointHeadSettings
from detkit.data.checks.attributes import encode_attributes
from detkit.data.checks.images import inspect_images, skip_budget
from detkit.data.checks.problems import Problems
from detkit.data.classes import remap_classes
from detkit.data.formats.coco import read_annotations
from detkit.data.formats.image_paths import locate_images
from detkit.data.formats.layouts import Source, find_other_annotation_files, find_source
from detkit.data.holdout import hold_out
from detkit.data.keypoints import remap_keypoints
from detkit.data.split import Split
from detkit.errors import InputError

log = logging.getLogger(__name__)

# How far the images are checked: only located if present, their headers read, or fully decoded
# if there are any at all.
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
    raw = read_annotations(source.annotations, problems, source.with_keypoints, with_attributes)
    unusable: dict[int, str] = {}
    if depth == "optional":
        with contextlib.suppress(InputError):
            locate_images(raw.split, source, Problems())
    else:
        locate_images(raw.split, source, problems)
        if (raw.split.paths != "").any():
            unusable = inspect_images(raw.split, raw.label_extents(), depth == "decode", problems)
        elif depth == "decode" and source.images is None:
            problems.add(source.annotations, "images_absent", [], len(raw.split))
        else:
            raise InputError(
                f"None of the images of {source.annotations}, such as {raw.split.names[0]}, is "
                f"in {source.images or source.root}. "
                f"Set their folder with data.{source.role}.images=FOLDER."
            )
    split = raw.finish()
    if held_out and 2 * (chosen := _among(split, held_out)).sum() > len(held_out):
        log.info("Scoring the %d images that training held out of %s.", chosen.sum(), split.file)
        lost = [text for image, text in unusable.items() if chosen[image]]
        problems.add(split.file, "image_unusable", lost, len(lost))
        return split.subset(chosen)
    can_skip = may_skip and len(unusable) <= skip_budget(len(split))
    kind = "image_skipped" if can_skip else "image_unusable"
    problems.add(split.file, kind, unusable.values(), len(unusable))
    return split.subset(~np.isin(np.arange(len(split)), list(unusable))) if unusable else split


def find_training_source(settings: DataSettings, with_keypoints: bool = False) -> Source:
    """Return where the training split's files are, or raise `InputError`."""
    if source := find_source(settings, "train", with_keypoints):
        return source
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
    source = find_training_source(settings, head.enabled)
    val_source = find_source(settings, "val", head.enabled)
    if settings.root and Path(settings.root).is_dir() and not settings.train.annotations:
        named = val_source and val_source.annotations
        unread = [
            str(file)
            for file in find_other_annotation_files(source, without_role=True)
            if file != named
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
    if val_source is None or (
        val_source.annotations == source.annotations and not settings.val.annotations
    ):
        return train, None
    val = read_split(val_source, depth, problems, with_attributes=with_attributes)
    val = remap_classes(val, train.classes, problems)
    val = remap_keypoints(val, head, train.keypoints and train.keypoints.names, problems)
    _check_overlap(train, val, problems)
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
        if held_out is None:
            chosen = hold_out(train, settings.val_fraction, seed)
        else:
            chosen = _among(train, held_out)
        train, val = train.subset(~chosen), train.subset(chosen)
        names = val.names.tolist()
        log.info("There is no validation split, so %d images are held out as one.", len(val))
    if not settings.keep_empty:
        objects = train.with_keypoints() if head.enabled else train.non_crowd
        is_empty = np.bincount(objects["image"], minlength=len(train)) == 0
        log.info("data.keep_empty=false skips %d images.", is_empty.sum())
        train = train.subset(~is_empty)
    return TrainingData(train, val, names)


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
    source = find_source(settings, settings.split, with_keypoints)
    if source and (settings.split != "val" or settings.val.annotations):
        return read_split(source, depth, problems)
    if source:  # training would have split it, if it is the only file
        is_only_file = held_out and not find_other_annotation_files(source)
        return read_split(source, depth, problems, held_out=held_out if is_only_file else None)
    if settings.split != "val" or not (source := find_source(settings, "train", with_keypoints)):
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


def _check_overlap(train: Split, val: Split, problems: Problems) -> None:
    """Report images that are in both splits: by content, or by name if there are no files."""
    if (val.paths == "").all():
        shared = val.names[_among(val, train.names.tolist())].tolist()
    else:
        by_file_size = collections.defaultdict(list)
        for path in filter(None, train.paths.tolist()):
            by_file_size[Path(path).stat().st_size].append(path)
        shared = []
        for path in filter(None, val.paths.tolist()):
            candidates = by_file_size.get(Path(path).stat().st_size, [])
            if len(candidates) > 50:  # uncompressed images all have the same file size
                candidates = [other for other in candidates if Path(other).name == Path(path).name]
            if duplicate := next(
                (p for p in candidates if filecmp.cmp(p, path, shallow=False)), None
            ):
                shared.append(path if duplicate == path else f"{path} is {duplicate}")
    problems.add(val.file, "image_in_both", shared, len(shared))
