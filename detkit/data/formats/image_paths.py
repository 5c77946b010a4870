"""Resolves each `file_name` to an image on disk, even if it was written on another computer."""

import collections
import os
from pathlib import Path

from detkit.data.checks.problems import Problems
from detkit.data.formats.image_index import ImageIndex, path_parts
from detkit.data.formats.json_file import read_coco_file
from detkit.data.formats.layouts import Source, find_other_splits
from detkit.data.formats.roles import words_of
from detkit.data.split import Split
from detkit.errors import InputError, abridge

_SAMPLE_SIZE = 50


def locate_images(split: Split, source: Source, problems: Problems) -> None:
    """Fill `split.paths` in place. An image that is not found gets an empty path."""
    if (known := split.paths != "").any():  # the format's reader has found these
        if not known.all():
            locate_images(rest := split.subset(~known), source, problems)
            split.paths[~known] = rest.paths
        return
    folder = source.images or _best_folder(split, source)
    names = split.names.tolist()
    paths = [os.path.join(folder, name) for name in names]  # noqa: PTH118 (pathlib is slow)
    paths = [path if os.path.isfile(path) else "" for path in paths]  # noqa: PTH113
    # If most names resolve, a file of the same name outside this folder is a different image.
    is_settled = source.images or 2 * paths.count("") <= len(paths)
    searched = _search(split, paths, folder if is_settled else source.root, source)
    paths = [searched.get(image, path) for image, path in enumerate(paths)]
    may_be_foreign = searched or not _is_within(folder, source.export)
    if source.format == "coco" and not source.images and may_be_foreign:
        paths = _without_other_splits(paths, source, problems)
    repaired = [f"{names[n]} is {paths[n]}" for n in sorted(searched) if paths[n]]
    problems.add(split.file, "path_repaired", repaired, len(repaired))
    shared = {path: n for path, n in collections.Counter(filter(None, paths)).items() if n > 1}
    problems.add(split.file, "image_shared", shared, sum(shared.values()))
    split.paths[:] = paths


def _best_folder(split: Split, source: Source) -> Path:
    """Return the folder in which most file names resolve as written; on a tie, the nearest."""
    beside, export, root = source.beside, source.export, source.root
    split_name = source.annotations.stem.rpartition("_")[2]  # instances_train2017 -> train2017
    named = (split_name, f"images/{split_name}")
    folders = [parent / name for parent in (beside, export, root) for name in named]
    folders += [beside, beside / "images", beside / "data", export / "images", export]
    folders += [root / "images", root, beside / split.image_folder]
    sample = split.names[:: max(1, len(split) // _SAMPLE_SIZE)].tolist()
    return max(folders, key=lambda f: sum(os.path.isfile(f / name) for name in sample))  # noqa: PTH113


def _is_within(folder: Path, parent: Path) -> bool:
    return Path(os.path.abspath(folder)).is_relative_to(os.path.abspath(parent))  # noqa: PTH100 (it keeps links)


def _nearness(folder: Path, source: Source) -> tuple[int, bool, int]:
    """Rank `folder` as the home of a file's images: in its export, beside it, named like it."""
    export = Path(os.path.abspath(source.export))  # noqa: PTH100
    words = set(words_of(Path(*source.annotations.parts[-2:]))) - {"json"}
    return (
        len(export.parts) * _is_within(folder, export),
        _is_within(folder, source.beside),
        len(words & set(words_of(folder))),
    )


def _search(split: Split, paths: list[str], root: Path, source: Source) -> dict[int, str]:
    """Search `root` for the images whose path is empty, and return the paths found, by image."""
    if all(paths):
        return {}
    key = f"data.{source.role}.images"
    index = ImageIndex(root, lambda folder: _nearness(folder, source), key)
    names = split.names.tolist()
    parts = [tuple(path_parts(name)) for name in names]
    matches = {
        image: node
        for image, name in enumerate(names)
        if not paths[image] and (node := index.find(name) or index.find(split.aliases[image]))
    }
    # How many of its last folders each listed folder shares with a real one.
    depths = {parts[image][:-1]: len(parts[image]) - 1 for image, p in enumerate(paths) if p}
    for image, node in matches.items():
        depths[parts[image][:-1]] = max(depths.get(parts[image][:-1], 0), node.depth)
    repeats = collections.Counter(name[-1] for name in set(parts))
    owners = {path: parts[image] for image, path in enumerate(paths) if path}
    found, exhausted = {}, set()
    for image, node in sorted(matches.items(), key=lambda match: -match[1].depth):
        name = parts[image]
        if node in exhausted or (repeats[name[-1]] > 1 and node.depth < depths[name[:-1]]):
            continue  # it is missing from its folder, and these are other folders' frames
        if len(node.best) == 1:
            if owners.setdefault(node.best[0], name) == name:
                found[image] = node.best[0]
        elif all(path in owners for path in node.best):
            exhausted.add(node)
        else:
            raise InputError(
                f"{source.annotations}: {names[image]} could be any of {abridge(node.best)}. "
                f"Name the right folder with {key}=FOLDER."
            )
    return found


def _without_other_splits(paths: list[str], source: Source, problems: Problems) -> list[str]:
    """Blank the paths in a folder that is another split's: nearer to its file, which lists them.

    Two exports of one tool both count their frames from 0.
    """
    by_folder = collections.defaultdict(list)
    for path in filter(None, paths):
        by_folder[os.path.dirname(path)].append(path)  # noqa: PTH120
    foreign: set[str] = set()
    for other in find_other_splits(source):
        is_named = getattr(source.settings, source.role).annotations is not None
        if is_named and not _are_sibling_exports(source, other):
            continue  # such as a fold, or corrected labels, of the other file's images
        nearer = [f for f in by_folder if _nearness(Path(f), other) > _nearness(Path(f), source)]
        listed = _listed_names(other.annotations) if nearer else set()
        for folder in nearer:
            members = by_folder[folder]
            if 2 * sum(path_parts(path)[-1] in listed for path in members) > len(members):
                foreign.update(members)
                example = f"{folder} goes with {other.annotations}"
                problems.add(source.annotations, "images_of_other_split", [example], len(members))
    return ["" if path in foreign else path for path in paths]


def _are_sibling_exports(first: Source, second: Source) -> bool:
    """Whether two label files lie as one tool lays out two exports, each in a folder of its own."""
    in_label_folders = all(own.export != own.annotations.parent for own in (first, second))
    is_alike = in_label_folders or first.annotations.name == second.annotations.name
    return is_alike and not _is_within(first.export, second.export)


def _listed_names(file: Path) -> set[str]:
    try:
        entries = read_coco_file(file).images
    except InputError:  # it is reported if that split is read
        return set()
    return {path_parts(str(e.get("file_name")))[-1] for e in entries if isinstance(e, dict)}
