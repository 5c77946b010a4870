"""Reads one split: parses each of its sources, checks their images, repairs, and joins them."""

import collections
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from detkit.data.checks.images import inspect_images, skip_budget
from detkit.data.checks.problems import Problems
from detkit.data.checks.repairs import RawSplit
from detkit.data.formats.base import Request
from detkit.data.formats.cache import is_cached
from detkit.data.formats.coco import read_annotations, to_raw_split
from detkit.data.formats.image_paths import locate_images
from detkit.data.formats.json_file import gc_paused
from detkit.data.formats.layouts import Source
from detkit.data.formats.registry import FORMATS
from detkit.data.joining import join_splits
from detkit.data.split import Split
from detkit.errors import InputError

log = logging.getLogger(__name__)

# How far the images are checked: the headers of those that are present, the headers of all, or
# fully decoded if there are any at all.
Depth = Literal["optional", "headers", "decode"]


def read_split(
    sources: Sequence[Source],
    depth: Depth,
    problems: Problems,
    for_training: bool = False,
    held_out: Sequence[str] | None = None,
    with_attributes: bool = False,
) -> Split:
    """Read one split, locate and check its images, and record what is wrong in `problems`.

    With `for_training`, a few missing or damaged images are skipped instead of being an error,
    and keypoints that will not be learnt get a warning. If the split has most of the images in
    `held_out`, only those are kept.
    """
    parts: list[Split] = []
    unusable: dict[int, str] = {}
    for source in sources:
        raw, first = read_labels(source, problems, with_attributes), sum(map(len, parts))
        if for_training:
            classes = raw.unread_keypoints
            problems.add(raw.split.file, "keypoints_unlearnt", classes, len(classes))
        errors = _check_images(raw, source, depth, problems)
        unusable |= {first + image: text for image, text in errors.items()}
        parts.append(raw.finish())
    split = join_splits(parts, _places(sources), problems)
    if held_out and 2 * (chosen := among(split, held_out)).sum() > len(set(held_out)):
        log.info("Scoring the %d images that training held out of %s.", chosen.sum(), split.file)
        check_held_out(split, held_out, problems)
        lost = [text for image, text in unusable.items() if chosen[image]]
        problems.add(split.file, "image_unusable", lost, len(lost))
        return split.subset(chosen)
    can_skip = for_training and len(unusable) <= skip_budget(len(split))
    kind = "image_skipped" if can_skip else "image_unusable"
    problems.add(split.file, kind, unusable.values(), len(unusable))
    return split.subset(~np.isin(np.arange(len(split)), list(unusable))) if unusable else split


def read_labels(source: Source, problems: Problems, with_attributes: bool = False) -> RawSplit:
    """Parse a source's labels, with the reader of its format."""
    options = (source.annotations, problems, source.with_keypoints, with_attributes)
    if source.listing is None or source.tree is None:
        return read_annotations(*options)
    with gc_paused():
        request = Request(source.listing, source.tree, problems, source.settings)
        return to_raw_split(FORMATS[source.format].read(request), *options, source.format)


def _check_images(
    raw: RawSplit, source: Source, depth: Depth, problems: Problems
) -> dict[int, str]:
    """Find the images and settle their sizes. Return the error of each unusable one, by index."""
    split, rotation = raw.split, source.settings.exif_rotation
    if depth == "optional" and not raw.in_fractions:
        with contextlib.suppress(InputError):
            _locate(split, source, Problems())
        if (split.paths != "").any():  # so that the labels are those that training sees
            inspect_images(raw, False, rotation, problems)
        return {}
    _locate(split, source, problems)
    if (split.paths != "").any():
        return inspect_images(raw, depth == "decode", rotation, problems)
    if depth == "decode" and source.images is None:
        problems.add(source.annotations, "images_absent", [], len(split))
        return {}
    raise InputError(
        f"None of the images of {source.annotations}, such as {split.names[0]}, is "
        f"in {source.images or source.root}. "
        f"Set their folder with data.{source.role}.images=FOLDER."
    )


def _locate(split: Split, source: Source, problems: Problems) -> None:
    locate_images(split, source, problems)
    if is_cached(source.root) and source.images is None:  # a zip's labels name its own images only
        split.paths[[not is_cached(path) for path in split.paths.tolist()]] = ""


def _places(sources: Sequence[Source]) -> list[Path]:
    """Return what tells each source from the others: its root, or else its label file."""
    counts = collections.Counter(source.root for source in sources)
    places = [own.root if counts[own.root] == 1 else own.annotations for own in sources]
    return [place.resolve() for place in places]


def among(split: Split, names: Sequence[str]) -> np.ndarray:
    """Return a boolean mask [N] of the images whose name is in `names`."""
    name_set = set(names)
    return np.array([name in name_set for name in split.names.tolist()])


def check_held_out(split: Split, held_out: Sequence[str], problems: Problems) -> None:
    """Report the images of `held_out` that `split` no longer has."""
    gone = sorted(set(held_out) - set(split.names.tolist()))
    problems.add(split.file, "held_out_missing", gone, len(gone))
