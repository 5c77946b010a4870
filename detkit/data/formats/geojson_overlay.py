"""Lays GeoJSON features over rasters: which lie on which, and their polygons in pixels."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.formats.geojson_file import Feature, Layer
from detkit.data.rasterizing import clip_ring, polygon_bounds
from detkit.images.georeference import Georeference, reproject
from detkit.structures import Size

_MIN_SIDE = 0.5  # pixels: less is what rounding leaves of a neighbouring tile's feature
_MAX_OVERSIZE = 100  # times a raster's side: features so large are in other units
_CORNERS = [0, 1, 2, 1, 2, 3, 0, 3]  # of an XYXY box


class Scene(NamedTuple):
    """An image that features may lie on."""

    name: Path
    size: Size
    georeference: Georeference | None

    @property
    def frame(self) -> np.ndarray:
        """Its XYXY box in pixels."""
        return np.array([0, 0, *self.size[::-1]])


class Outline(NamedTuple):
    """The part of a feature that is on a raster, in pixels."""

    box: list[float]  # XYXY
    polygon: list[list[float]]  # as in COCO
    is_whole: bool


class Placement(NamedTuple):
    """The features of a layer whose boxes meet a raster."""

    scene: Scene
    rows: list[int]  # among the layer's features
    points: np.ndarray  # all of the layer's, in the system of `georeference`
    georeference: Georeference

    def outline(self, feature: Feature) -> Outline | None:
        """Return the part of `feature` that is on the raster, if there is any."""
        first, frame = feature.rings[0][0].start, self.scene.frame
        pixels = self.georeference.to_pixels(self.points[first : feature.rings[-1][-1].stop])
        pixels = pixels.round(3)
        rings = [
            _join_holes([pixels[ring.start - first : ring.stop - first] for ring in polygon])
            for polygon in feature.rings
        ]
        box = np.concatenate([pixels.min(0), pixels.max(0)])
        if excess := np.abs(pixels - pixels.clip(0, frame[2:])).max():
            seen = polygon_bounds(rings, frame)
            if seen is None or (seen[2:] - seen[:2]).min() < _MIN_SIDE:
                return None
            box, rings = seen.round(3), [clip_ring(ring, frame) for ring in rings]
        polygon = [ring.ravel().tolist() for ring in rings if len(ring) > 2]
        return Outline(box.tolist(), polygon, bool(excess <= _MIN_SIDE))


def _join_holes(rings: list[np.ndarray]) -> np.ndarray:
    """Return a polygon as one ring, which walks to each hole and back along the same line.

    COCO's polygons have no holes, but the two ways cancel when the ring is filled.
    """
    outline, *holes = rings
    parts, start = [], 0
    nearest = [int(np.square(outline - hole[0]).sum(1).argmin()) for hole in holes]
    for at, hole in sorted(zip(nearest, holes, strict=True), key=lambda pair: pair[0]):
        parts += [outline[start : at + 1], hole, hole[:1]]
        start = at
    return np.concatenate([*parts, outline[start:]])


def place(
    scene: Scene, georeference: Georeference, points: np.ndarray, boxes: np.ndarray
) -> Placement:
    """Return the features, whose `boxes` [F, 4] are those of `points`, that are on `scene`."""
    boxes = _enclose(georeference.to_pixels(boxes[:, _CORNERS].reshape(-1, 2)))
    rows = np.flatnonzero(_meet(boxes, scene.frame + np.array([1, 1, -1, -1]) * _MIN_SIDE))
    sides = (boxes[rows, 2:] - boxes[rows, :2]).max(1)
    is_in_scale = ((sides >= _MIN_SIDE) & (sides < _MAX_OVERSIZE * max(scene.size))).any()
    return Placement(scene, rows.tolist() if is_in_scale else [], points, georeference)


class Atlas:
    """The georeferenced ones among some images, with their extents on the map."""

    def __init__(self, scenes: Iterable[Scene]) -> None:
        self._scenes = collections.defaultdict(list)
        corners = collections.defaultdict(list)
        for scene in scenes:
            if own := scene.georeference:
                self._scenes[own.crs].append((scene, own))
                corners[own.crs].append(own.to_map(scene.frame[_CORNERS].reshape(4, 2)))
        self._extents = {crs: _enclose(np.concatenate(own)) for crs, own in corners.items()}

    def overlay(self, layer: Layer, crs: str | None) -> Iterator[Placement]:
        """Yield the rasters within the extent of a layer in `crs`, or else in each one's own."""
        for system, scenes in self._scenes.items():
            points = reproject(layer.points, crs, system)
            boxes, extents = layer.boxes(points), self._extents[system]
            extent = np.concatenate([np.fmin.reduce(points), np.fmax.reduce(points)])
            for index in np.flatnonzero(_meet(extents, extent)).tolist():
                near = np.flatnonzero(_meet(boxes, extents[index]))
                found = place(*scenes[index], points, boxes[near])
                yield found._replace(rows=near[found.rows].tolist())


def _enclose(corners: np.ndarray) -> np.ndarray:
    """Return the box [F, 4] of each four points in `corners` [4 F, 2]."""
    return np.hstack([corners.reshape(-1, 4, 2).min(1), corners.reshape(-1, 4, 2).max(1)])


def _meet(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    return np.logical_and.reduce((boxes[:, 2:] > box[:2]) & (boxes[:, :2] < box[2:]), axis=1)
