"""Finds image files with the same bytes, whatever their names."""

import collections
import hashlib
import os
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from detkit.data.checks.problems import Problems
from detkit.data.split import Split

_SAMPLE_BYTES = 4096


def find_originals(paths: Sequence[str], start: int = 0) -> np.ndarray:
    """Return for each file the index of the first with the same content, as [N].

    Files of one size are compared by a sample, and only those that still agree are read in full.
    With `start`, only copies from `paths[start:]` of files in `paths[:start]` are looked for.
    """
    groups = [[index for index, path in enumerate(paths) if path]]
    for fingerprint in (os.path.getsize, _sample, _digest):
        groups = [
            part
            for group in groups
            for part in _split_by(fingerprint, group, paths)
            if len(part) > 1 and (not start or part[0] < start <= part[-1])
        ]
    originals = np.arange(len(paths))
    for group in groups:
        originals[group] = group[0]
    return originals


def _split_by(
    fingerprint: Callable[[str], Hashable], group: list[int], paths: Sequence[str]
) -> list[list[int]]:
    parts = collections.defaultdict(list)
    for index in group:
        try:
            parts[fingerprint(paths[index])].append(index)
        except OSError:  # decoding it reports that
            continue
    return list(parts.values())


def _sample(path: str) -> int:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow)
        file.seek(file.seek(0, os.SEEK_END) // 2)  # past the headers, which a camera repeats
        return hash(file.read(_SAMPLE_BYTES))


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").digest()


def check_copies(split: Split, problems: Problems) -> np.ndarray:
    """Report the images that are copies of another, and return `find_originals` of the split."""
    originals = find_originals(split.paths.tolist())
    copies = np.flatnonzero(originals != np.arange(len(split)))
    examples = (f"{split.names[copy]} is {split.names[originals[copy]]}" for copy in copies)
    problems.add(split.file, "image_copies", examples, len(copies))
    return originals


def check_overlap(train: Split, val: Split, problems: Problems) -> None:
    """Report images that are in both splits: by content, or by name if there are no files."""
    if (val.paths == "").all():
        names = set(train.names.tolist())
        shared = [name for name in val.names.tolist() if name in names]
    else:
        paths = train.paths.tolist() + val.paths.tolist()
        originals = find_originals(paths, len(train))[len(train) :].tolist()
        shared = [
            path if path == paths[original] else f"{path} is {paths[original]}"
            for path, original in zip(paths[len(train) :], originals, strict=True)
            if original < len(train)
        ]
    problems.add(val.file, "image_in_both", shared, len(shared))
