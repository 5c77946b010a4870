"""GeoJSON: polygons on a map over georeferenced rasters, or in the pixels of a plain image."""

import collections
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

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
    pair_files,
    relative,
)
from detkit.data.formats.geojson_file import Feature, Layer, read_classes, read_layer
from detkit.data.formats.geojson_overlay import Atlas, Outline, Placement, Scene, place
from detkit.data.formats.json_file import CocoFile
from detkit.data.formats.label_files import matching_files, parse_each, text_of
from detkit.data.formats.roles import role_of
from detkit.errors import InputError, abridge
from detkit.images.decoding import DamagedImage, read_header
from detkit.images.georeference import (
    LONGITUDE_LATITUDE,
    Georeference,
    read_georeference,
)

_FEATURE = re.compile(rb'"type"\s*:\s*"feature(collection)?"')
_PIXELS = Georeference(np.eye(2, 3), None)
_Y_UPWARDS = Georeference(np.eye(2, 3) * [[1], [-1]], None)  # as QGIS lays out a plain image
# So many features within so small a share of a raster suggest that the rest is not labelled.
_MIN_TO_JUDGE, _MIN_SHARE = 20, 0.25

_REPROJECTED = declare(
    "features_reprojected", "repair", "features are in another system; converted"
)
_ASSUMED = declare(
    "features_assumed",
    "warning",
    "features name no system that fits their raster; read as they fit",
)
_OUTSIDE = declare("feature_outside", "warning", "features lie on no raster; dropped")
_CLIPPED = declare("feature_clipped", "repair", "features reach past a raster's edge; clipped")
_IN_SEVERAL = declare(
    "feature_in_several",
    "warning",
    "features lie on several rasters, so a held-out one may show what training saw",
)
_PARTLY_LABELLED = declare(
    "raster_partly_labelled",
    "warning",
    "rasters have features in one part only. The rest is learnt as background, so crop it away if "
    "it is not labelled",
)
_DAMAGED = declare("raster_damaged", "error", "rasters cannot be read. Restore or remove them")


def find(tree: Tree) -> list[Listing]:
    """Return the GeoJSON files of each split."""
    files = tree.files(".geojson") + matching_files(tree.files(".json"), _FEATURE.search)
    by_role = collections.defaultdict(list)
    for name, file in relative(sorted(files), tree.folder).items():
        by_role[role_of(name)].append(file)
    return [
        Listing(role, Path(os.path.commonpath(own)), own, len(by_role) > 1)
        for role, own in by_role.items()
    ]


def read(request: Request) -> CocoFile:
    """Read the features, and give each to the rasters that it lies on."""
    return _Reader(request).read()


class _Object(NamedTuple):
    feature: Feature
    class_name: str
    outline: Outline


class _Reader:
    def __init__(self, request: Request) -> None:
        self._listing, self._tree, self._problems, self._settings = request
        self._fix = f"data.{self._listing.role or 'train'}.images=FOLDER"
        files = relative(self._tree.images(), self._tree.folder)
        self._images = sorted(files.keys() - find_masks(files)) or list(files)
        if self._listing.detail:  # there are other splits
            roles = (None, self._listing.role)
            self._images = [image for image in self._images if role_of(image) in roles]
        self._scene = functools.cache(self._open)
        self._objects: dict[Path, list[_Object]] = {}

    def _report(self, kind: str, example: object, count: int = 1) -> None:
        self._problems.add(self._listing.path, kind, [str(example)], count)

    def _open(self, name: Path) -> Scene | None:
        path = self._tree.folder / name
        try:
            return Scene(name, read_header(path).size, read_georeference(path))
        except DamagedImage as error:
            self._report(_DAMAGED, str(error).rstrip("."))
            return None

    def _scenes(self, names: list[Path]) -> list[Scene]:
        return [scene for name in names if (scene := self._scene(name))]

    @functools.cached_property
    def _atlas(self) -> Atlas:
        return Atlas(self._scenes(self._images))

    def read(self) -> CocoFile:
        files = label_names(self._listing, self._tree.folder)
        if not self._images:
            raise InputError(
                f"There is no image for {self._listing.path} in {self._tree.folder}. Name their "
                f"folder with {self._fix}."
            )
        matches = pair_files(list(files), self._images)
        parse = functools.partial(read_layer, report=self._report)
        layers = [layer for _, layer in parse_each(files.values(), parse)]
        classes = read_classes(layers, self._settings.class_attribute, self._report)
        for name, layer, own in zip(files, layers, classes, strict=True):
            self._add(layer, own, self._place(layer, matches.get(name), len(layers) == 1))
        largest = max(layers, key=lambda layer: len(layer.features))
        if not (any(self._objects.values()) if largest.features else self._objects):
            self._problems.announce()
            raise InputError(_explain_miss(largest, self._scenes(self._images)))
        for image in self._images:
            is_ours = not self._listing.detail or role_of(image) == self._listing.role
            self._report(UNPAIRED_IMAGE, image, int(is_ours and image not in self._objects))

        builder = LabelBuilder()
        for name, size, _ in self._scenes(sorted(self._objects)):
            id = builder.add_image(name.as_posix(), size, self._tree.folder / name)
            for feature, class_name, (box, polygon, _) in (objects := self._objects[name]):
                plain = {key: own for key, own in feature.properties.items() if text_of(own)}
                builder.add_object(id, class_name, feature.where, box, polygon, attributes=plain)
            if len(objects) >= _MIN_TO_JUDGE:
                corners = np.reshape([own.outline.box for own in objects], (-1, 2))
                share = np.ptp(corners, axis=0).prod() / np.prod(size)
                self._report(_PARTLY_LABELLED, f"{share:.0%} of {name}", int(share < _MIN_SHARE))
        return builder.finish()

    def _place(self, layer: Layer, match: Match | None, is_alone: bool) -> list[Placement]:
        """Return where a layer's features lie: on the image of its name, or where the map says."""
        namesakes = self._scenes(match.images if match else [])
        mapped = [scene for scene in namesakes if scene.georeference]
        in_pixels = layer.crs is None and (layer.is_from_qupath or bool(namesakes and not mapped))
        own = namesakes if in_pixels else mapped or namesakes
        if len(own) > 1 and (in_pixels or not is_alone):
            raise InputError(
                f"{layer.file} could belong to any of {abridge(scene.name for scene in own)}. Name "
                f"the folder of the right ones with {self._fix}."
            )
        if not layer.features:
            return [Placement(scene, [], layer.points, _PIXELS) for scene in own]
        if not in_pixels:
            # The only file may label many rasters, whatever it is called.
            found, note = _on_map(layer, Atlas([] if is_alone else own))
            count = sum(len(placement.rows) for placement in found)
            is_guess = match and match.likeness != Likeness.NAME
            if not found or (is_guess and not nearly_all(count, len(layer.features))):
                found, note = _on_map(layer, self._atlas)
            if note:
                self._report(*note, len(layer.features))
            if found:
                return found
        return self._in_pixels(layer, own[0], in_pixels) if len(own) == 1 else []

    def _in_pixels(self, layer: Layer, scene: Scene, is_expected: bool) -> list[Placement]:
        """Place a layer as pixels. Unless that `is_expected`, most of its features must fit."""
        for georeference in (_PIXELS, _Y_UPWARDS):
            found = place(scene, georeference, layer.points, layer.boxes(layer.points))
            is_usual = is_expected and georeference is _PIXELS
            if len(found.rows) > (0 if is_usual else len(layer.features) / 2):
                how = f"{layer.file.name} as pixels{', y upwards' * (georeference is _Y_UPWARDS)}"
                self._report(_ASSUMED, how, 0 if is_usual else len(layer.features))
                return [found]
        return []

    def _add(self, layer: Layer, classes: list[str], placements: list[Placement]) -> None:
        """Give each raster its part of a layer's features, and report those on none or two."""
        seen, whole = np.zeros((2, len(layer.features)), int)
        for placement in placements:
            objects = self._objects.setdefault(placement.scene.name, [])
            for row in placement.rows:
                if outline := placement.outline(feature := layer.features[row]):
                    objects.append(_Object(feature, classes[row], outline))
                    seen[row] += 1
                    whole[row] += outline.is_whole
        kinds = {_OUTSIDE: seen == 0, _CLIPPED: seen > whole, _IN_SEVERAL: whole > 1}
        for kind, affected in kinds.items():
            places = (layer.features[row].where for row in np.flatnonzero(affected))
            self._problems.add(self._listing.path, kind, places, affected.sum())


def _on_map(layer: Layer, atlas: Atlas) -> tuple[list[Placement], tuple[str, str] | None]:
    """Place a layer by its system, or else by each raster's own. Also return what to report."""
    crs = layer.crs or LONGITUDE_LATITUDE
    if crs != LONGITUDE_LATITUDE or (np.abs(layer.points) <= (360, 90)).all():
        found = list(atlas.overlay(layer, crs))
        if any(placement.rows for placement in found):
            systems = sorted({(own.georeference.crs or crs)[:40] for own in found} - {crs[:40]})
            return found, (_REPROJECTED, f"{crs[:40]} to {abridge(systems)}") if systems else None
    found = list(atlas.overlay(layer, None)) if crs == LONGITUDE_LATITUDE else []
    if any(placement.rows for placement in found):
        return found, (_ASSUMED, f"{layer.file.name} in the raster's system")
    return [], None


def _explain_miss(layer: Layer, scenes: list[Scene]) -> str:
    """Say why nothing in `layer` lies on any of `scenes`."""
    if not layer.features:
        return f"{layer.file} holds no polygon, or has no image. Points and lines are not objects."
    features = f"Its features span {_extent(layer.points)} in {layer.crs or 'no named system'}"
    scene = next((own for own in scenes if own.georeference), scenes[0])
    if scene.georeference is None:
        return (
            f"{layer.file} fits no image. {features}, but {scene.name} has no georeference and is "
            f"{scene.size[1]} x {scene.size[0]} pixels. For coordinates on a map, save it as a "
            "GeoTIFF or with a world file. For pixels, give each GeoJSON file its image's name."
        )
    corners = scene.georeference.to_map(scene.frame.reshape(2, 2))
    return (
        f"{layer.file} lies on no raster. {features}, but {scene.name} spans {_extent(corners)} "
        f"in {(scene.georeference.crs or 'an unknown system')[:60]}. Save the features in the "
        "raster's system, with x (or longitude) first."
    )


def _extent(points: np.ndarray) -> str:
    (left, bottom), (right, top) = points.min(0), points.max(0)
    return f"x {left:.8g} to {right:.8g} and y {bottom:.8g} to {top:.8g}"


FORMAT = Format(find, read)
