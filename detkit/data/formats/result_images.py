"""Matches the images that a results file names to those of a split: by id, file name or stem."""

import collections
from collections.abc import Iterable
from typing import Any

from detkit.data.formats.image_index import path_parts
from detkit.data.formats.json_file import as_id
from detkit.data.split import Split

UNLISTED = -1  # an image or a class that the split does not have


def images_by_id(split: Split) -> dict[Any, int]:
    """Return the image of each id in the annotation file."""
    images = {as_id(split.id_of(image)): image for image in range(len(split))}
    return images | {id: images[own] for id, own in split.merged_ids.items() if own in images}


def images_by_stem(split: Split) -> dict[Any, int]:
    """Return the image of each file name or stem that only one has. YOLO uses these as ids."""
    images: dict[Any, int] = {}
    for image, name in enumerate(split.names.tolist()):
        base = name.replace("\\", "/").rpartition("/")[2]
        for key in {as_id(name), as_id(base), as_id(base.rpartition(".")[0])}:
            images[key] = UNLISTED if key in images else image
    return {key: image for key, image in images.items() if image != UNLISTED}


def images_by_name(split: Split, names: Iterable[str]) -> tuple[dict[str, int], list[str]]:
    """Match file names to the image whose listed or real path ends most like each.

    Returns:
        Each name's image or `UNLISTED`, and the names that cannot be told apart.
    """
    exact = {name: image for image, name in enumerate(split.names.tolist())}
    names = list(dict.fromkeys(names))
    endings: dict[tuple[str, ...], int] = {}
    if any(name not in exact for name in names):
        for image, pair in enumerate(zip(split.names.tolist(), split.paths.tolist(), strict=True)):
            for ending in {ending for path in pair if path for ending in _endings(path)}:
                endings[ending] = UNLISTED if ending in endings else image
    claims: dict[int, list[tuple[float, str]]] = collections.defaultdict(list)
    for name in names:
        if name in exact:
            claims[exact[name]].append((float("inf"), name))
        elif ending := next((ending for ending in _endings(name) if ending in endings), ()):
            claims[endings[ending]].append((len(ending), name))
    claims.pop(UNLISTED, None)
    listed = collections.Counter(split.names.tolist())
    images, ambiguous = dict.fromkeys(names, UNLISTED), [n for n in names if listed[n] > 1]
    for image, rivals in claims.items():
        longest = max(rivals)[0]
        best = [name for length, name in rivals if length == longest]
        images[best[0]] = image
        ambiguous += best if len(best) > 1 else []
    return images, ambiguous


def _endings(path: str) -> list[tuple[str, ...]]:
    parts = tuple(path_parts(path))
    return [parts[start:] for start in range(len(parts))]
