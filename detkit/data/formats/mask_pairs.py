"""Finds a set's label images, and decides which of them each image is read from."""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Listing, Tree
from detkit.data.formats.file_pairs import (
    UNPAIRED_IMAGE,
    Likeness,
    Match,
    find_masks,
    label_names,
    masks_among,
    pair_files,
    preference,
    relative,
)
from detkit.data.formats.roles import role_of
from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES

_PICKLE = "_seg.npy"
_PICKLE_FIX = "In Cellpose, save the masks as PNG or TIFF"

_NO_IMAGE = declare("mask_unpaired", "warning", "label images have no image; not read")
_PICKLED = declare(
    "mask_pickled",
    "warning",
    f"images have only a {_PICKLE}, a pickle that could run code; left out. {_PICKLE_FIX}",
)
_SPARE = declare("mask_spare", "warning", "label images are a second one of their image; not read")
_LOOSE = declare(
    "mask_paired_loosely", "repair", "label images share only part of their image's name; paired"
)
_SEVERAL = declare("mask_per_object", "repair", "images have a mask file for each object; joined")

Report = Callable[[str, Sequence[object]], None]  # takes a problem kind, and its cases


class Pair(NamedTuple):
    """An image with its label images."""

    image: Path  # from the tree's folder
    masks: list[Path]
    are_objects: bool  # each file is the mask of one object


def find(tree: Tree) -> list[Listing]:
    """Return the label images of each split, with those of all splits as their `detail`."""
    names = {f.relative_to(tree.folder): own for f, own in tree.names(*SUFFIXES).items()}
    masks = sorted(f / name for f, own in names.items() for name in masks_among(own, f))
    if not masks and (pickles := _pickles(tree)):
        return [Listing(None, tree.folder, pickles)]
    if len(masks) in (0, sum(map(len, names.values()))):
        return []
    files, groups = relative(tree.files(*SUFFIXES), tree.folder), collections.defaultdict(list)
    for mask, role in zip(masks, _roles(masks, sorted(files.keys() - set(masks))), strict=True):
        groups[role].append(files[mask])
    everything = [files[mask] for mask in masks]
    return [
        Listing(role, Path(os.path.commonpath([mask.parent for mask in own])), own, everything)
        for role, own in groups.items()
    ]


def _roles(masks: list[Path], images: list[Path]) -> list[str | None]:
    """Return each label image's split: by its folder, by its image's, or by the files' names."""
    matches, role = pair_files(masks, images), functools.cache(role_of)
    found = [
        role(mask.parent) or (role(matches[mask].images[0].parent) if mask in matches else None)
        for mask in masks
    ]
    if not any(found) and all(by_name := [role(Path(mask.name)) for mask in masks]):
        return by_name
    stray = "train" if "train" in found else None  # where one without an image is reported
    return [
        own or (None if mask in matches else stray) for mask, own in zip(masks, found, strict=True)
    ]


def _pickles(tree: Tree) -> list[Path]:
    return [file for file in tree.files(".npy") if file.name.lower().endswith(_PICKLE)]


def pair_masks(listing: Listing, tree: Tree, report: Report) -> list[Pair]:
    """Pair a split's label images with the images in `tree`, and report what is left over."""
    if (first := listing.files[0]).name.lower().endswith(_PICKLE):
        raise InputError(
            f"{first} is a pickle, which could run code, so it is not opened. {_PICKLE_FIX}."
        )
    key, masks = f"data.{listing.role or 'train'}", label_names(listing, tree.folder)
    images = _images(tree, listing.detail or listing.files)
    if not (matches := pair_files(list(masks), images)):
        raise InputError(
            f"No label image in {listing.path}, such as {first.name}, has an image of its name in "
            f"{tree.folder}. Name them alike, as a.png and a_mask.png, or set {key}.images=FOLDER "
            f"and {key}.annotations=FOLDER."
        )
    report(_NO_IMAGE, [file for name, file in masks.items() if name not in matches])
    by_image: dict[Path, dict[Path, Match]] = collections.defaultdict(dict)
    for mask, match in matches.items():
        if len(match.images) > 1:
            raise InputError(
                f"{masks[mask]} could belong to any of {abridge(match.images)}. Name the folder "
                f"of the right ones with {key}.images=FOLDER."
            )
        by_image[match.images[0]][mask] = match
    _report_unlabelled(listing, tree, images, list(by_image), report)

    chosen = {image: _choose(image, own, key, report) for image, own in sorted(by_image.items())}
    has_several, pairs = any(len(own) > 1 for own in chosen.values()), []
    for image, own in chosen.items():
        likeness = matches[own[0]].likeness
        are_objects = len(own) > 1 or (has_several and likeness != Likeness.NAME)
        if are_objects:
            report(_SEVERAL, [image])
        elif likeness >= Likeness.PREFIX:
            report(_LOOSE, [f"{own[0]} goes with {image}"])
        pairs.append(Pair(image, [masks[mask] for mask in own], are_objects))
    return pairs


def _images(tree: Tree, masks: Sequence[Path]) -> list[Path]:
    """Return the images of `tree` that are no label images, by their path from its folder."""
    files, known = relative(tree.images(), tree.folder), {mask.absolute() for mask in masks}
    others = [name for name, file in files.items() if file.absolute() not in known]
    return sorted(set(others) - find_masks(files)) or others


def _report_unlabelled(
    listing: Listing, tree: Tree, images: list[Path], labelled: list[Path], report: Report
) -> None:
    """Report the images without a label image, except those of other splits."""
    role = functools.cache(role_of)
    roles = {role(image.parent) for image in labelled}
    own = {image for image in images if role(image.parent) in roles} - set(labelled)
    if own and listing.detail:  # splits may share a folder
        others = set(listing.detail) - set(listing.files)
        inside = relative((m for m in others if m.is_relative_to(tree.folder)), tree.folder)
        own -= {match.images[0] for match in pair_files(list(inside), images).values()}
    pickled = {file.name[: -len(_PICKLE)] for file in _pickles(tree)}
    report(_PICKLED, sorted(image for image in own if image.stem in pickled))
    report(UNPAIRED_IMAGE, sorted(image for image in own if image.stem not in pickled))


def _choose(image: Path, matches: dict[Path, Match], key: str, report: Report) -> list[Path]:
    """Return which of the label images that name `image` are read."""
    ranks = {mask: (match.distance, preference(mask)) for mask, match in matches.items()}
    best = min(ranks.values())
    chosen = {mask for mask in matches if ranks[mask] == best}
    whole = sorted(m for m in chosen if matches[m].likeness in (Likeness.NAME, Likeness.REST))
    if len(whole) > 1:
        raise InputError(
            f"{image} has several label images: {abridge(whole)}. Name the folder of the right "
            f"ones with {key}.annotations=FOLDER, or move the others away."
        )
    if whole:  # a_mask_1.png adds to a_mask.png, but a_1_mask.png has lost its image
        chosen = {*whole, *(mask for mask in chosen if mask.stem.startswith(f"{whole[0].stem}_"))}
    report(_SPARE, [mask for mask in matches if mask not in chosen])
    return sorted(chosen)
