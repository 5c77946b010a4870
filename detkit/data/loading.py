"""Loads checked splits from the `data` settings, for training, evaluation and `check_data`."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.config.schema import AttributeTable, DataSettings, KeypointHeadSettings, show
from detkit.data.area_split import split_by_area
from detkit.data.checks.attributes import encode_attributes
from detkit.data.checks.copies import check_copies, check_overlap
from detkit.data.checks.problems import Problems
from detkit.data.classes import join_classes, remap_classes, with_classes_of
from detkit.data.formats.layouts import Layout, Source
from detkit.data.holdout import hold_out
from detkit.data.keypoints import remap_keypoints
from detkit.data.reading import Depth, among, check_held_out, read_labels, read_split
from detkit.data.split import Split
from detkit.errors import InputError, abridge

log = logging.getLogger(__name__)

_NO_KEYPOINTS = KeypointHeadSettings()


class TrainingData(NamedTuple):
    """The training and validation splits of a run."""

    train: Split
    val: Split  # remapped to the training split's classes
    held_out: list[str] | None  # the validation images' names, if detkit chose them


def _training_sources(layout: Layout, problems: Problems) -> list[Source]:
    """Return the training split's sources, and report the labels that no split reads."""
    settings = layout.settings
    if not (sources := layout.sources("train")):
        if not settings.root:
            raise InputError(
                "There is no data. Set data.root=FOLDER, or data.train.annotations=FILE."
            )
        raise InputError(
            f"data.root={show(settings.root)} has no training split. "
            "Set data.train.annotations=FILE."
        )
    named = {source.annotations for source in layout.sources("val")}
    for root in layout.roots if not settings.train.annotations else ():
        unread = [str(f) for f in root.other_labels("train", without_role=True) if f not in named]
        problems.add(Path(str(root.settings.root)), "file_unused", unread, len(unread))
    return sources


def _validation_sources(layout: Layout, train: list[Source], problems: Problems) -> list[Source]:
    """Return the validation split's sources, unless they are what `train` reads."""
    if layout.settings.val.annotations:
        return layout.sources("val")
    sources = [own for own in layout.sources("val") if not any(map(own.has_labels_of, train))]
    lacking = {own.settings.root for own in train} - {own.settings.root for own in sources}
    for root in sorted(map(str, lacking)) if sources else ():
        problems.add(Path(root), "root_unvalidated", [])
    return sources


def read_splits(
    settings: DataSettings,
    depth: Depth,
    problems: Problems,
    head: KeypointHeadSettings = _NO_KEYPOINTS,
    with_attributes: bool = False,
) -> tuple[Split, Split | None]:
    """Read the training split, and the validation split if the data has one."""
    return _read_splits(Layout(settings, head.enabled), depth, problems, head, with_attributes)


def read_whole_set(
    settings: DataSettings, problems: Problems, head: KeypointHeadSettings = _NO_KEYPOINTS
) -> dict[str, Split]:
    """Read every split that the data has, by role, with its keypoints and attributes."""
    layout = Layout(settings, head.enabled, reads_keypoints=True)
    train, val = _read_splits(layout, "decode", problems, head, with_attributes=True)
    splits, read = {"train": train} | ({"val": val} if val else {}), layout.sources("train")
    sources = [own for own in layout.sources("test") if not any(map(own.has_labels_of, read))]
    if sources:
        test = read_split(sources, "decode", problems, with_attributes=True)
        splits["train"] = train = _with_rare_classes(train, test)
        if val:
            gained = train.classes[len(val.classes) :]
            splits["val"] = dataclasses.replace(val, classes=[*val.classes, *gained])
        test = remap_classes(test, train.classes, problems)
        splits["test"] = remap_keypoints(
            test, head, train.keypoints and train.keypoints.names, problems
        )
    return splits


def require_images(splits: Mapping[str, Split], command: str) -> None:
    """Raise unless the images of all `splits`, by role, were found."""
    for role, split in splits.items():
        if (split.paths == "").any():
            raise InputError(
                f"{command} needs the images of {split.file}, such as {split.names[0]}. "
                f"Set their folder with data.{role}.images=FOLDER."
            )


def _read_splits(
    layout: Layout,
    depth: Depth,
    problems: Problems,
    head: KeypointHeadSettings,
    with_attributes: bool,
) -> tuple[Split, Split | None]:
    sources = _training_sources(layout, problems)
    val_sources = _validation_sources(layout, sources, problems)
    train = read_split(sources, depth, problems, for_training=True, with_attributes=with_attributes)
    train = remap_keypoints(train, head, head.names, problems)
    val = None
    if val_sources:
        val = read_split(val_sources, depth, problems, with_attributes=with_attributes)
        train = _with_rare_classes(train, val)
    _check_learnable(train, head, problems)
    if val is None:
        if depth == "decode":  # training looks when it holds images out
            check_copies(train, problems)
        return train, None
    val = remap_classes(val, train.classes, problems)
    val = remap_keypoints(val, head, train.keypoints and train.keypoints.names, problems)
    if len(absent := [split for split in (train, val) if (split.paths == "").all()]) == 1:
        lost = (f"{name} was not found" for name in absent[0].names.tolist())
        problems.add(absent[0].file, "image_unusable", lost, len(absent[0]))
    else:
        check_overlap(train, val, problems)
    _check_scorable(val, problems, train)
    return train, val


def _with_rare_classes(train: Split, val: Split) -> Split:
    """Give `train` the classes that only `val` has, unless it has a COCO file's list of them.

    Other formats may know a class only from its objects.
    """
    return train if train.format == "coco" and train.has_class_ids else with_classes_of(train, val)


def _check_learnable(train: Split, head: KeypointHeadSettings, problems: Problems) -> None:
    if head.enabled and len(train.with_keypoints()) == 0:
        problems.add(train.file, "no_keypoints", [])
    if len(train.non_crowd) == 0:
        problems.add(train.file, "no_objects", [])
    else:
        counts = zip(train.classes, train.objects_per_class(), strict=True)
        unused = [category.name for category, count in counts if not count]
        problems.add(train.file, "category_unused", unused, len(unused))


def load_training_data(
    settings: DataSettings,
    seed: int,
    held_out: Sequence[str] | None = None,
    head: KeypointHeadSettings = _NO_KEYPOINTS,
    with_attributes: bool = False,
) -> TrainingData:
    """Load both splits for training, holding out validation images if the data has none.

    `held_out` names the validation images of a run that is being resumed, if there are any.
    """
    problems = Problems()
    train, val = read_splits(settings, "headers", problems, head, with_attributes)
    problems.announce()
    names = None
    if val is None and (areas := split_by_area(train, settings.val_fraction, held_out)):
        train, val = areas
        names = val.names.tolist()
    elif val is None and len(train) == 1:
        if held_out:
            raise InputError(
                f"The run held out {abridge(held_out)}, which {train.file} no longer has. Restore "
                "the data, or start a new run."
            )
        log.warning("%s has one image, so it is used for validation too.", train.file)
        val = train
    elif val is None:
        train, val = _hold_out(train, settings.val_fraction, seed, held_out or None)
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
        chosen = among(split, held_out)
        check_held_out(split, held_out, problems)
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
    layout = Layout(settings, with_keypoints)
    split = _read_evaluation_split(layout, depth, problems, held_out)
    if depth == "optional" and not split.has_class_ids:
        split = _with_training_ids(split, layout)
    if settings.split != "test":  # which may well have no labels
        _check_scorable(split, problems)
    return split


def _read_evaluation_split(
    layout: Layout, depth: Depth, problems: Problems, held_out: Sequence[str] | None
) -> Split:
    settings = layout.settings
    sources = layout.sources(settings.split)
    if sources and (settings.split != "val" or settings.val.annotations):
        return read_split(sources, depth, problems)
    if sources:  # training would have split them, if there are no other labels
        is_all = held_out and not any(root.other_labels("val") for root in layout.roots)
        return _read_held_out(sources, depth, problems, held_out if is_all else None)
    if settings.split != "val" or not (sources := layout.sources("train")):
        key = f"data.{settings.split}.annotations=FILE"
        where = f"data.root={show(settings.root)} has no" if settings.root else "There is no"
        raise InputError(f"{where} {settings.split} split. Set data.root=FOLDER, or {key}.")
    split = _read_held_out(sources, depth, problems, held_out)
    if not (held_out and among(split, held_out).all()):
        log.warning("There is no validation split, so all of %s is scored.", split.file)
    return split


def _read_held_out(
    sources: list[Source], depth: Depth, problems: Problems, held_out: Sequence[str] | None
) -> Split:
    """Read the images or the areas that `held_out` names, or all if the sources lack them."""
    split = read_split(sources, depth, problems, held_out=held_out)
    areas = split_by_area(split, sources[0].settings.val_fraction, held_out or ())
    return areas[1] if areas else split


def _with_training_ids(split: Split, layout: Layout) -> Split:
    """Number the classes as training does, so that a results file's category ids mean the same."""
    with contextlib.suppress(InputError):  # the training split need not be readable for this
        sources = layout.sources("train")
        if [own.annotations for own in sources] != list(split.files):
            tables = [read_labels(own, Problems()).split.classes for own in sources]
            return remap_classes(split, join_classes([*tables, split.classes]), Problems())
    return split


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
