"""Label images, in which each number or colour is an object, as Cellpose and StarDist save them."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from detkit.data.checks.habits import nearly_all
from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, LabelBuilder, Listing, Request, Tree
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
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.label_pixels import WHITE, Runs, read_numbers
from detkit.data.formats.roles import role_of
from detkit.errors import InputError, abridge
from detkit.images.decoding import SUFFIXES, DamagedImage, Header, read_header
from detkit.images.parts import ImagePart
from detkit.utils.console import track

_CLASS = "object"
_PICKLE = "_seg.npy"
_PICKLE_FIX = "In Cellpose, save the masks as PNG or TIFF"
_VOTERS = 100  # label images that decide whether a set is binary
_WHITES = (WHITE, 0xFFFF)

_NO_IMAGE = declare("mask_unpaired", "warning", "label images have no image; not read")
_PICKLED = declare(
    "mask_pickled",
    "warning",
    f"images have only a {_PICKLE}, a pickle that could run code; left out. {_PICKLE_FIX}",
)
_SPARE = declare("mask_spare", "warning", "label images are a second one of their image; not read")
_LOOSE = declare(
    "mask_paired_loosely", "repair", "label images share only part of their image's name"
)
_SEVERAL = declare("mask_per_object", "repair", "images have a mask file for each object; joined")
_MISFIT = declare(
    "mask_misfit", "warning", "label images do not fit their image; both are left out"
)
_DAMAGED = declare("mask_damaged", "error", "label images cannot be read. Restore or remove them")
_CUT = declare(
    "mask_cut",
    "warning",
    "masks are binary, so each connected piece is an object, and objects that touch are one. "
    "data.mask_values=objects keeps each mask whole",
)
_SCATTERED = declare(
    "mask_scattered",
    "warning",
    "label images have numbers that lie in many pieces, yet each is read as one object. If the "
    "numbers are classes, set data.mask_values=classes",
)
_FILLED = declare(
    "mask_filled",
    "warning",
    "label images have an object that fills most of them. Only 0, or black, is background",
)


def find(tree: Tree) -> list[Listing]:
    """Return the label images of each split, if `tree` has other images too."""
    names = {f.relative_to(tree.folder): own for f, own in tree.names(*SUFFIXES).items()}
    masks = {folder / name for folder, own in names.items() for name in masks_among(own, folder)}
    if not masks and (pickles := _pickles(tree)):
        return [Listing(None, tree.folder, pickles)]
    if len(masks) in (0, sum(map(len, names.values()))):
        return []
    files = relative(tree.files(*SUFFIXES), tree.folder)
    ordered = sorted(masks)
    matches = pair_files(ordered, [file for file in files if file not in masks])
    role = functools.cache(role_of)
    roles = {
        mask: role(mask.parent)
        or (role(matches[mask].images[0].parent) if mask in matches else None)
        for mask in ordered
    }
    if not any(roles.values()) and all(by_name := [role(Path(mask.name)) for mask in ordered]):
        roles = dict(zip(ordered, by_name, strict=True))
    groups = collections.defaultdict(list)
    for mask in ordered:
        # Reading any split reports a label image that has neither an image nor a split.
        is_stray = mask not in matches and not roles[mask] and "train" in roles.values()
        groups["train" if is_stray else roles[mask]].append(files[mask])
    everything = [files[mask] for mask in ordered]
    return [
        Listing(own, Path(os.path.commonpath({mask.parent for mask in group})), group, everything)
        for own, group in groups.items()
    ]


def _pickles(tree: Tree) -> list[Path]:
    return [file for file in tree.files(".npy") if file.name.lower().endswith(_PICKLE)]


def read(request: Request) -> CocoFile:
    """Read each image's objects from its label images."""
    if (first := request.listing.files[0]).name.lower().endswith(_PICKLE):
        raise InputError(
            f"{first} is a pickle, which could run code, so it is not opened. {_PICKLE_FIX}."
        )
    return _Reader(request).read()


class _Reader:
    def __init__(self, request: Request) -> None:
        self._listing, self._tree, self._problems, settings = request
        self._mode, self._builder = settings.mask_values, LabelBuilder()
        self._key = f"data.{self._listing.role or 'train'}"
        self._all_masks: Sequence[Path] = self._listing.detail or self._listing.files
        self._count = 0

    def _report(self, kind: str, *examples: object) -> None:
        self._problems.add(self._listing.path, kind, map(str, examples), len(examples))

    def read(self) -> CocoFile:
        pairs = self._pair()
        has_several = any(len(masks) > 1 for masks in pairs.values())
        for image in track(sorted(pairs), "Reading label images"):
            masks = pairs[image]
            are_objects = len(masks) > 1 or (has_several and Likeness.NAME not in masks.values())
            self._report(_SEVERAL, *[image] * are_objects)
            try:
                self._add_image(image, list(masks), are_objects)
            except DamagedImage as error:
                self._report(_DAMAGED, str(error).rstrip("."))
        if self._count == 0:
            self._problems.announce()
            raise InputError(f"None of the label images in {self._listing.path} fits its image.")
        if self._mode != "classes":
            self._builder.add_class(_CLASS)
        return self._builder.finish()

    def _pair(self) -> dict[Path, dict[Path, Likeness]]:
        """Return the label images of each image, which is named from the tree's folder."""
        folder, place = self._tree.folder, self._listing.path
        masks, files = label_names(self._listing, folder), relative(self._tree.images(), folder)
        known = {os.path.abspath(mask) for mask in self._all_masks}  # noqa: PTH100 (it keeps links)
        others = [name for name, file in files.items() if os.path.abspath(file) not in known]  # noqa: PTH100
        images = sorted(set(others) - find_masks(files)) or others
        matches = pair_files(list(masks), images)
        if not matches:
            raise InputError(
                f"No label image in {place}, such as {next(iter(masks)).name}, has an image of its "
                f"name in {folder}. Name them alike, as a.png and a_mask.png, or set "
                f"{self._key}.images=FOLDER and {self._key}.annotations=FOLDER."
            )
        self._report(_NO_IMAGE, *(file for name, file in masks.items() if name not in matches))
        by_image: dict[Path, dict[Path, Match]] = collections.defaultdict(dict)
        for mask, match in matches.items():
            if len(match.images) > 1:
                raise InputError(
                    f"{masks[mask]} could belong to any of {abridge(match.images)}. Name the "
                    f"folder of the right ones with {self._key}.images=FOLDER."
                )
            by_image[match.images[0]][mask] = match
        self._report_unlabelled([image for image in images if image not in by_image], by_image)
        return {
            image: {masks[mask]: own[mask].likeness for mask in self._choose(image, own)}
            for image, own in by_image.items()
        }

    def _report_unlabelled(
        self, images: list[Path], labelled: dict[Path, dict[Path, Match]]
    ) -> None:
        """Report the images without a label image, except those of other splits."""
        roles = {role_of(folder) for folder in {image.parent for image in labelled}}
        own = [image for image in images if role_of(image.parent) in roles]
        if (rest := sorted(set(self._all_masks) - set(self._listing.files))) and own:
            inside = [mask for mask in rest if mask.is_relative_to(self._tree.folder)]
            theirs = pair_files(list(relative(inside, self._tree.folder)), [*own, *labelled])
            own = sorted(set(own) - {match.images[0] for match in theirs.values()})
        pickled = {file.name[: -len(_PICKLE)] for file in _pickles(self._tree)}
        self._report(_PICKLED, *(image for image in own if image.stem in pickled))
        self._report(UNPAIRED_IMAGE, *(image for image in own if image.stem not in pickled))

    def _choose(self, image: Path, matches: dict[Path, Match]) -> list[Path]:
        """Return which of the label images that name `image` are read."""
        ranks = {mask: (match.distance, preference(mask)) for mask, match in matches.items()}
        best = min(ranks.values())
        chosen = [mask for mask in matches if ranks[mask] == best]
        whole = [
            mask for mask in chosen if matches[mask].likeness in (Likeness.NAME, Likeness.REST)
        ]
        if len(whole) > 1:
            raise InputError(
                f"{image} has several label images: {abridge(whole)}. Name the folder of the right "
                f"ones with {self._key}.annotations=FOLDER, or move the others away."
            )
        if whole:  # a_mask_1.png adds to a_mask.png, but a_1_mask.png has lost its image
            chosen = [mask for mask in chosen if mask.stem.startswith(whole[0].stem + "_")] + whole
        self._report(_SPARE, *(mask for mask in matches if mask not in chosen))
        if len(chosen) == 1 and matches[chosen[0]].likeness >= Likeness.PREFIX:
            self._report(_LOOSE, f"{chosen[0]} goes with {image}")
        return sorted(chosen)

    def _add_image(self, name: Path, masks: list[Path], are_objects: bool) -> None:
        """Add an image, or each frame of a stack, with the objects of its label images."""
        path, headers = self._tree.folder / name, [read_header(mask) for mask in masks]
        size, frames = headers[0].size, headers[0].frames
        with contextlib.suppress(DamagedImage):  # the checks of the images report it
            image = read_header(path)
            for mask, header in zip(masks, headers, strict=True):
                if header.size != size or header.frames != frames or not _fits(header, image):
                    self._report(_MISFIT, f"{mask} is {_shape(header)}, {name} is {_shape(image)}")
                    return
        for frame in range(frames) if frames > 1 else [None]:
            self._count += 1
            part = ImagePart(name, frame)
            id = self._builder.add_image(
                str(part).replace(os.sep, "/"), size, str(ImagePart(path, frame))
            )
            for mask in masks:
                self._add_objects(id, ImagePart(mask, frame), are_objects)

    def _add_objects(self, image: int, part: ImagePart, is_object: bool) -> None:
        runs = Runs.of(read_numbers(part, lambda kind: self._report(kind, part)))
        values, objects = np.unique(runs.numbers), runs.numbers
        is_binary = len(values) == 1 and (values[0] in _WHITES or self._is_binary_set)
        is_cut = self._mode == "auto" and is_binary and not is_object
        if is_cut or (self._mode == "classes" and not is_object):
            objects = runs.pieces()
            self._report(_CUT, *[part] * is_cut)
        elif self._mode == "auto" and not is_object and len(values):
            self._report(_SCATTERED, *[part] * (len(np.unique(runs.pieces())) > 3 * len(values)))
        height, width = runs.size
        for number, box, rle in runs.masks(objects):
            where = f"{part}, value {number} at {box[0]}, {box[1]}"
            name = str(number) if self._mode == "classes" else _CLASS
            self._builder.add_object(image, name, where, box, rle=rle)
            if box == [0, 0, width, height]:
                area = (runs.ends - runs.starts)[runs.numbers == number].sum()
                self._report(_FILLED, *[part] * bool(2 * area > height * width))

    @functools.cached_property
    def _is_binary_set(self) -> bool:
        """Whether the label images have one value each. Else one value means one object."""
        counts = [count for count in self._count_values() if count]
        return nearly_all(counts.count(1), len(counts))

    def _count_values(self) -> Iterator[int]:
        masks = self._all_masks[:: -(-len(self._all_masks) // _VOTERS)]
        for mask in masks:
            with contextlib.suppress(DamagedImage):  # reading its split reports it
                frames = read_header(mask).frames
                for frame in range(0, frames, -(-frames * len(masks) // _VOTERS)):
                    numbers = read_numbers(ImagePart(mask, frame), lambda kind: None)
                    yield len(np.unique(Runs.of(numbers).numbers))


def _fits(mask: Header, image: Header) -> bool:
    """Return whether a label image has its image's frames, and its shape at some scale."""
    sizes = [image.size, image.size[::-1]] if image.orientation >= 5 else [image.size]
    is_scaled = any(
        abs(mask.size[0] * width - mask.size[1] * height) < min(height, width) / 2
        for height, width in sizes
    )
    return is_scaled and mask.frames in (1, image.frames)


def _shape(header: Header) -> str:
    return "{1}x{0}".format(*header.size) + f" in {header.frames} frames" * (header.frames > 1)


FORMAT = Format(find, read)
