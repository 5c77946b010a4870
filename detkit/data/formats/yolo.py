"""Reads YOLO's text files, one for each image: boxes, polygons, oriented boxes and poses.

Coordinates stay fractions of the image here. `RawSplit` scales them, once the sizes are read.
"""

import collections
import functools
import os
from pathlib import Path
from typing import NamedTuple

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.roles import ROLES
from detkit.data.formats.yolo_description import (
    Description,
    absolute,
    description_around,
    find_descriptions,
    find_names,
    read_description,
)
from detkit.data.formats.yolo_lines import Lines
from detkit.data.formats.yolo_pairs import (
    Sample,
    find_images,
    find_texts,
    fold,
    holds_labels,
    pair_files,
    stem_of,
)
from detkit.data.formats.yolo_splits import Files, Notes, divide, find_lists, unlisted
from detkit.errors import InputError
from detkit.utils.files import user_path

_BACKGROUNDS = declare("label_file_missing", "repair", "images have no label file; backgrounds")
_MANY_BACKGROUNDS = declare(
    "label_files_missing", "warning", "images, over half, have no label file; read as backgrounds"
)
_ORPHANS = declare("label_file_unpaired", "warning", "label files have no image; not read")
_UNNAMED = declare(
    "class_names_missing", "warning", "classes are in no data.yaml or classes.txt; named by number"
)


class _Detail(NamedTuple):
    description: Description
    samples: list[Sample]
    notes: Notes
    top: Path  # what the images' names are relative to


def find(tree: Tree) -> list[Listing]:
    """Return the splits of each YOLO set in `tree`, which may be a set's description alone."""
    is_named, top = tree.root.is_file(), absolute(tree.folder)
    if not (is_named or _seems_yolo(tree)):
        return []
    descriptions = [read_description(file) for file in find_descriptions(tree)]
    if is_named and not (descriptions or find_lists(tree, top)):
        return []
    files = Files(tree)
    listings = [
        listing
        for description in descriptions or [description_around(top)]
        for listing in _listings(description, files, tree)
    ]
    if not listings and is_named:
        raise InputError(
            f"{tree.root} leads to no label files. Correct its paths, or move it into the folder "
            "that holds the images and their labels."
        )
    if not listings and len(descriptions) == 1:  # it lies apart, with another computer's paths
        listings = _listings(descriptions[0]._replace(folder=top), files, tree)
    if listings and not is_named:
        listings[0].detail.notes.update(unlisted(files, [own.detail.samples for own in listings]))
    return listings


def _seems_yolo(tree: Tree) -> bool:
    """Whether there are lines of fractions, or a folder of labels that are worth an error."""
    for folder, names in find_texts(tree).items():
        is_named = "labels" in map(fold, folder.parts[-2:])
        if holds_labels(folder, names, as_fractions=not is_named):
            return True
        if is_named and find_descriptions(tree):
            return True
    return False


def _listings(description: Description, files: Files, tree: Tree) -> list[Listing]:
    splits = description.splits or find_lists(tree, description.folder)
    found, notes = divide(files, description._replace(splits=splits), tree.root.is_file())
    if not any(sample.label for samples in found.values() for sample in samples):
        return []
    roles, top = sorted(found, key=lambda role: role != "train"), absolute(tree.folder)
    return [
        _listing(own, tree, _Detail(description, found[own], notes if own == roles[0] else {}, top))
        for own in roles
    ]


def _listing(role: str | None, tree: Tree, detail: _Detail) -> Listing:
    files = [own.label for own in detail.samples if own.label] or [detail.samples[0].image]
    folders = sorted(map(Path, {file.rpartition(os.sep)[0] for file in files}))
    path = Path(os.path.commonpath(folders))
    if path.is_relative_to(detail.top):  # as the user typed it
        path = tree.folder / path.relative_to(detail.top)
    return Listing(role, path if path.exists() else tree.root, folders, detail)


def read(request: Request) -> CocoFile:
    """Read one split's label files."""
    listing, problems = request.listing, request.problems
    description, samples, notes, top = listing.detail
    if absolute(request.tree.root) != top:  # the images are named apart from the labels
        samples, notes = _pair_anew(request), {}
        top = absolute(request.tree.folder)
    samples, orphans = _without_orphans(samples)
    bare = [os.path.basename(own.image) for own in samples if not own.label]  # noqa: PTH119
    kind = _MANY_BACKGROUNDS if 2 * len(bare) > len(samples) else _BACKGROUNDS
    for own, examples in (notes | {_ORPHANS: orphans, kind: bare}).items():
        problems.add(listing.path, own, examples, len(examples))

    near = [absolute(listing.path), *absolute(listing.path).parents]
    near = [folder for folder in near if folder.is_relative_to(description.folder)]
    names = description.names or find_names([listing.files[0], *near, description.folder])
    lines = Lines([own.label for own in samples], names, listing.path, problems)
    pose = description.pose or lines.guess_pose()
    if names is None:
        names = {index: str(index) for index in lines.classes()}
        problems.add(listing.path, _UNNAMED, names.values(), len(names))
    categories = [
        {"id": index + 1, "name": name, **(pose.fields_of(index) if pose else {})}
        for index, name in names.items()
    ]
    images = [
        {"id": id, "file_name": _name_of(sample, f"{top}{os.sep}"), "found_at": sample.image}
        for id, sample in enumerate(samples, 1)
    ]
    return CocoFile(images, categories, lines.annotations(pose), None)


def _pair_anew(request: Request) -> list[Sample]:
    """Pair a listing's label files with the images of the request's tree."""
    texts: dict[Path, list[str]] = collections.defaultdict(list)
    folder_of = functools.cache(Path)
    for sample in request.listing.detail.samples:
        if sample.label:
            folder, _, name = sample.label.rpartition(os.sep)
            texts[folder_of(folder)].append(name)
    samples = pair_files(texts, find_images(request.tree), absolute(request.tree.folder))
    used = {own.image.rpartition(os.sep)[0] for own in samples if own.label}
    bare = {
        own: fold(Path(own.image).stem)
        for own in samples
        if not own.label and own.image.rpartition(os.sep)[0] in used
    }
    # If splits share the images, those that none of them labels are the training split's.
    taken, train = _stems_of_named_splits(request), request.settings.train.annotations
    is_training = train and absolute(user_path(train)) == request.listing.detail.top
    if not (is_training or taken.isdisjoint(bare.values())):
        bare = {}
    return [own for own in samples if own.label or (own in bare and bare[own] not in taken)]


def _stems_of_named_splits(request: Request) -> set[str]:
    """Return the names in each `data.ROLE.annotations` whose images may be the request's."""
    stems: set[str] = set()
    for split in (getattr(request.settings, role) for role in ROLES):
        labels, images = (user_path(own or "") for own in (split.annotations, split.images))
        if split.annotations and (not split.images or images == request.tree.root):
            texts = find_texts(Tree(labels)).values()
            stems.update(fold(stem_of(name)) for names in texts for name in names)
    return stems


def _without_orphans(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """Set aside the label files that have no image, unless none has one."""
    if not any(own.image and own.label for own in samples):
        labels = [own for own in samples if own.label]
        return labels or samples, []
    orphans = [os.path.basename(own.label) for own in samples if not own.image]  # noqa: PTH119
    return [own for own in samples if own.image], orphans


def _name_of(sample: Sample, top: str) -> str:
    """Return an image's path below `top`, or else the last parts of its path."""
    path = sample.image or stem_of(sample.label)
    parts = path.removeprefix(top).split(os.sep)  # noqa: PTH206 (pathlib is slow)
    return "/".join(parts if path.startswith(top) else parts[-3:])


FORMAT = Format(find, read)
