"""Reads CVAT's own XML, "for images" and "for video", of a job, a task or a project."""

import collections
import contextlib
import dataclasses
import html
import os
import re
from pathlib import Path, PurePosixPath

from detkit.data.checks.problems import declare
from detkit.data.formats.base import Format, Listing, Request, Tree
from detkit.data.formats.cvat_shapes import frame_of, in_view, read_shapes
from detkit.data.formats.drawings import Drawings
from detkit.data.formats.image_finder import Found, ImageFinder
from detkit.data.formats.json_file import CocoFile, as_number
from detkit.data.formats.label_files import matching_files, parse_each, size_of
from detkit.data.formats.roles import role_of
from detkit.data.formats.shapes import Shape
from detkit.data.formats.xml_file import Element, read_xml
from detkit.errors import InputError
from detkit.utils.files import natural_order

_NO_FRAME = declare(
    "frame_absent", "warning", "labelled frames have no image; not read. Export with 'Save images'"
)
_BY_ORDER = declare(
    "frames_by_order",
    "warning",
    "images are not named by frame; matched in the order of their names",
)

_ROOT_TAG = re.compile(rb"<annotations[\s>]")
_OWN_TAG = re.compile(rb"<(meta>|version>|image\s|track\s)")
_FRAME_NAME = re.compile(r"frame_(\d{6,11})", re.IGNORECASE)
_SVG_EDGE = re.compile(r"<line\s[^<>]*>")
_SVG_NODE = re.compile(r"<circle\s[^<>]*>")
_SVG_FIELD = re.compile(r'data-([\w-]+)="([^"]*)"')


def _cvat_files(tree: Tree) -> list[Path]:
    return matching_files(tree.files(".xml"), _is_cvat)


def _is_cvat(ends: bytes) -> bool:
    return bool(_ROOT_TAG.search(ends) and _OWN_TAG.search(ends))


def find(tree: Tree) -> list[Listing]:
    """Return the CVAT files of each split. A project's file holds a split for each subset.

    Only parsing shows those, so a listing's `detail` holds its part of each file, for `read`.
    """
    splits: dict[str | None, dict[Path, Element | None]] = collections.defaultdict(dict)
    for file in _cvat_files(tree):
        role = role_of(file.relative_to(tree.folder))
        try:
            parts = _by_role(read_xml(file), role)
        except InputError:  # it is raised again if this split is read
            splits[role][file] = None
        else:
            for own, part in parts.items():
                splits[own][file] = part
    return [
        Listing(role, Path(os.path.commonpath(list(parts))), list(parts), parts)
        for role, parts in splits.items()
    ]


def _by_role(root: Element, by_path: str | None) -> dict[str | None, Element]:
    """Divide a file by its subsets. Its path decides instead if it has one subset."""
    content = root.all("image") + root.all("track")
    roles = {name: role_of(Path(name)) for name in {own.get("subset") for own in content}}
    if len(roles) < 2:
        listed = {role_of(Path(task.text_of("subset"))) for task in _tasks(root).values()}
        return {by_path or next(filter(None, [*roles.values(), *listed]), None): root}
    parts: dict[str | None, list[Element]] = collections.defaultdict(lambda: root.all("meta"))
    for element in content:
        parts[roles[element.get("subset")] or "train"].append(element)
    return {role: dataclasses.replace(root, children=own) for role, own in parts.items()}


def _tasks(root: Element) -> dict[str, Element]:
    paths = (("task",), ("job",), ("project", "tasks", "task"))
    return {task.text_of("id"): task for path in paths for task in root.all("meta", *path)}


def read(request: Request) -> CocoFile:
    """Read one split's CVAT files."""
    drawings, finder = Drawings(request), ImageFinder(request, _cvat_files(request.tree))
    parts = request.listing.detail
    for file, root in parse_each(parts, lambda file: parts[file] or read_xml(file)):
        if root.tag != "annotations":
            raise InputError(f"{file}, line {root.line}: CVAT's files begin with <annotations>.")
        _Export(file, root, drawings, finder).read()
    return drawings.finish()


class _Export:
    """Reads one file."""

    def __init__(self, file: Path, root: Element, drawings: Drawings, finder: ImageFinder) -> None:
        self._file, self._root, self._drawings, self._finder = file, root, drawings, finder
        self._tasks = _tasks(root)
        owners = [own for meta in root.all("meta") for own in meta.children]
        self._labels = [label for own in owners for label in own.all("labels", "label")]
        self._numeric = {
            own.text_of("name")
            for label in self._labels
            for own in label.all("attributes", "attribute")
            if own.text_of("input_type") == "number"
        }

    def read(self) -> None:
        """Add the file's classes and images."""
        self._declare_classes()
        images, tracks = self._by_subset("image"), self._by_subset("track")
        for subset in sorted({*images, *tracks} or {""}):
            if images:
                self._read_images(subset, images[subset], tracks[subset])
            else:
                self._read_video(subset, tracks[subset])

    def _by_subset(self, tag: str) -> dict[str, list[Element]]:
        groups = collections.defaultdict(list)
        for element in self._root.all(tag):
            groups[element.get("subset")].append(element)
        return groups

    def _declare_classes(self) -> None:
        points = collections.defaultdict(list)
        for label in self._labels:
            points[label.text_of("parent")].append(label.text_of("name"))
        for label in self._labels:
            is_object = label.text_of("type") not in ("tag", "points", "polyline", "cuboid")
            if (name := label.text_of("name")) and is_object and not label.text_of("parent"):
                self._drawings.add_class(name, points[name], _edges(label, points[name]))

    def _shapes(self, element: Element, owner: Element) -> list[Shape]:
        with self._drawings.reading(where := f"{self._file.name}, line {element.line}"):
            return read_shapes(element, owner, where, self._numeric)
        return []

    def _by_frame(self, tracks: list[Element], frames: list[int]) -> dict[int, list[Shape]]:
        shapes: dict[int, list[Shape]] = collections.defaultdict(list)
        for track in tracks:
            for frame, element in in_view(self._keyframes(track), frames):
                shapes[frame] += self._shapes(element, track)
        return shapes

    def _keyframes(self, track: Element) -> dict[int, Element]:
        keys = {}
        for element in track.children:
            if element.tag not in ("attribute", "track"):
                with self._drawings.reading(f"{self._file.name}, line {element.line}"):
                    keys[frame_of(element)] = element
        for inner in track.all("track"):  # older skeletons have a track for each point
            for point in inner.all("points"):
                with self._drawings.reading(f"{self._file.name}, line {point.line}"):
                    if skeleton := keys.get(frame_of(point)):
                        named = point.attributes | {"label": inner.get("label")}
                        skeleton.children.append(dataclasses.replace(point, attributes=named))
        return keys

    def _read_images(self, subset: str, images: list[Element], tracks: list[Element]) -> None:
        frames = {}
        for image in images:
            with contextlib.suppress(ValueError):  # only tracks need it
                frames[image] = frame_of(image)
        tracked = self._by_frame(tracks, sorted(frames.values()))
        for image in images:
            if not (name := image.get("name")):
                raise InputError(f"{self._file}, line {image.line}: the <image> has no name.")
            shapes = [shape for own in image.children for shape in self._shapes(own, own)]
            shapes += tracked.pop(frames.get(image, -1), [])
            size = size_of(image.get("height"), image.get("width"))
            found = self._finder.find(self._file, name, subset)
            self._drawings.add_image(self._file, found, size, shapes)
        for frame in tracked:
            self._drawings.report(_NO_FRAME, f"{self._file.name}, frame {frame}")

    def _read_video(self, subset: str, tracks: list[Element]) -> None:
        """Add each frame that has an image. Those without a shape are backgrounds."""
        images = self._frames(subset)
        shapes = self._by_frame(tracks, sorted(images))
        if not images:  # so that the labels can be checked alone
            names = {n: PurePosixPath(self._file.stem, f"frame_{n:06d}") for n in sorted(shapes)}
            images = {n: self._finder.absent(self._file, name) for n, name in names.items()}
            absent = list(images)
        else:
            absent = sorted(shapes.keys() - images.keys())
        for frame in absent:
            self._drawings.report(_NO_FRAME, f"{self._file.name}, frame {frame}")
        # A project's videos may differ in size, which the checks then take from the images.
        owners = (*self._tasks.values(), *self._root.all("meta"))
        listed = [own for owner in owners for own in owner.all("original_size")]
        sizes = {size_of(own.text_of("height"), own.text_of("width")) for own in listed}
        size = sizes.pop() if len(sizes) == 1 else None
        for frame, image in images.items():
            self._drawings.add_image(self._file, image, size, shapes.get(frame, []))

    def _frames(self, subset: str) -> dict[int, Found]:
        """Return the images of the frames that were shown for labelling, by number."""
        folders, shown = self._finder.folders_near(self._file, subset), self._frame_range()
        for images in folders:
            names = (_FRAME_NAME.fullmatch(Path(image.name).stem) for image in images)
            named = {int(match[1]): own for match, own in zip(names, images, strict=True) if match}
            # Frames that were extracted by hand count from 0 or, as ffmpeg's, from 1.
            is_counted = len(named) == len(shown) >= max(named, default=0)
            is_shifted = is_counted and sorted(named) != list(shown)
            if named and not is_shifted:
                return {n: own for n, own in named.items() if not shown or n in shown}
            if len(images) == len(shown):
                for image in images:
                    self._drawings.report(_BY_ORDER, image.name)
                return dict(
                    zip(shown, sorted(images, key=lambda own: natural_order(own.name)), strict=True)
                )
        return {}

    def _frame_range(self) -> range:
        """Return the frames of the file's one task or job. Empty if that is not known."""
        if len(self._tasks) != 1:
            return range(0)
        (task,) = self._tasks.values()
        step = re.search(r"step\s*=\s*([1-9]\d{0,8})", task.text_of("frame_filter"))
        start, stop = as_number(task.text_of("start_frame")), as_number(task.text_of("stop_frame"))
        if not 0 <= start <= stop < 1e11:
            return range(0)
        return range(int(start), int(stop) + 1, int(step[1]) if step else 1)


def _edges(label: Element, names: list[str]) -> list[list[str]]:
    """Return the pairs of a skeleton's points that its picture joins."""
    svg = label.text_of("svg")
    nodes = [dict(_SVG_FIELD.findall(node)) for node in _SVG_NODE.findall(svg)]
    name_of = {own.get("node-id"): html.unescape(own.get("label-name", "")) for own in nodes}
    edges = [dict(_SVG_FIELD.findall(edge)) for edge in _SVG_EDGE.findall(svg)]
    pairs = [[name_of.get(own.get(end), "") for end in ("node-from", "node-to")] for own in edges]
    return [pair for pair in pairs if set(pair) <= set(names)]


FORMAT = Format(find, read)
