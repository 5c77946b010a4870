"""Parses a GeoJSON file into polygons, and tells which property holds their classes."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.checks.problems import declare
from detkit.data.formats.json_file import as_id, read_json
from detkit.data.formats.label_files import fields_of, items_of, text_of
from detkit.errors import InputError, abridge, suggest
from detkit.images.georeference import crs_name

# The properties that are taken for the class unasked, in this order. The first is QuPath's.
_CLASS_PROPERTIES = (
    *("classification", "class_name", "classname", "class", "label", "category_name"),
    *("category", "class_id", "category_id"),
)
_FILE_NAME = "file_name"
_ONLY_CLASS, _NO_CLASS = "object", "unclassified"
_MAX_CLASSES = 50  # a property with more values is not suggested

_NO_AREA = declare("feature_unread", "warning", "features are not polygons; not read")
_DAMAGED = declare("feature_damaged", "warning", "features have damaged coordinates; dropped")
_OTHER_PLANE = declare(
    "feature_off_plane", "warning", "features are on a later plane of a stack; not read"
)
_REGION = declare(
    "feature_region", "warning", "annotations without a class are regions of detections; not read"
)
_CLASS_FOUND = declare(
    "class_from_property",
    "repair",
    "features take their class from a property; data.class_attribute names another",
)
_ONE_CLASS = declare(
    "class_not_named",
    "warning",
    f"features are read as one class, '{_ONLY_CLASS}'. If a property holds their classes, name it "
    "with data.class_attribute",
)
_UNCLASSIFIED = declare(
    "class_absent", "warning", f"features have no class while others do; read as '{_NO_CLASS}'"
)

Report = Callable[..., None]  # takes a problem kind, an example, and a count if it is not 1


class Feature(NamedTuple):
    """One object."""

    where: str
    properties: dict[str, Any]
    rings: list[list[slice]]  # in `Layer.points`: each polygon's outline, then its holes


class Layer(NamedTuple):
    """The features of one file that have an area."""

    file: Path
    crs: str | None  # if the file names one
    features: list[Feature]
    points: np.ndarray  # [P, 2]

    @property
    def is_from_qupath(self) -> bool:
        """Whether it has the properties of QuPath, which writes pixels."""
        names = fields_of(self.features[0].properties) if self.features else {}
        return bool(names.keys() & {"objecttype", "object_type", "islocked"})

    def boxes(self, points: np.ndarray) -> np.ndarray:
        """Return each feature's XYXY box [F, 4], given `points` in place of the layer's own."""
        starts = [feature.rings[0][0].start for feature in self.features]
        return np.hstack([bound.reduceat(points, starts) for bound in (np.minimum, np.maximum)])


def read_layer(file: Path, report: Report) -> Layer:
    """Parse a FeatureCollection, a Feature, a geometry, or a list of these as QuPath writes."""
    content = read_json(file)
    top = fields_of(content)
    if not (isinstance(content, list) or top.keys() & {"features", "geometry", "coordinates"}):
        raise InputError(f"{file} is not GeoJSON, which is an object with a list of 'features'.")
    entries = [fields_of(entry) for entry in items_of(top.get("features", content))]
    has_detections = any(_object_type(entry) in ("cell", "detection") for entry in entries)
    features, rings, count = [], [np.zeros((0, 2))], 0
    for number, entry in enumerate(entries, 1):
        where, geometry = f"{file.name}, feature {number}", fields_of(entry.get("geometry", entry))
        properties = own if isinstance(own := entry.get("properties"), dict) else {}
        try:
            polygons = list(_polygons(geometry))
        except (ValueError, TypeError, OverflowError, RecursionError):
            report(_DAMAGED, where)
            continue
        is_bare = _object_type(entry) == "annotation" and not properties.get("classification")
        if not polygons:
            report(_NO_AREA, f"{where}: {text_of(geometry.get('type')) or 'no geometry'}")
        elif any(fields_of(geometry.get("plane")).get(axis) for axis in "zt"):
            report(_OTHER_PLANE, where)
        elif is_bare and has_detections:
            report(_REGION, where)
        else:
            features.append(Feature(where, properties, [[] for _ in polygons]))
            for slices, polygon in zip(features[-1].rings, polygons, strict=True):
                slices += [slice(count, count := count + len(ring)) for ring in polygon]
                rings += polygon
    return Layer(file, _crs(top.get("crs")), features, np.concatenate(rings))


def _object_type(feature: dict[str, Any]) -> str:
    own = feature.get("properties")
    return text_of(own.get("objectType") or own.get("object_type")) if isinstance(own, dict) else ""


def _crs(member: Any) -> str | None:
    """Return the system that a `crs` member names, as GeoJSON had before RFC 7946."""
    named = fields_of(fields_of(member).get("properties"))
    text = text_of(named.get("name") or named.get("code") or member)
    return crs_name(text) if text else None


def _polygons(geometry: dict[str, Any]) -> Iterator[list[np.ndarray]]:
    """Yield the rings [P, 2] of each polygon. Raises ValueError or TypeError if one is damaged."""
    kind, coordinates = text_of(geometry.get("type")).lower(), geometry.get("coordinates") or []
    if kind == "geometrycollection":
        for part in items_of(geometry.get("geometries")):
            yield from _polygons(fields_of(part))
    elif kind in ("polygon", "multipolygon"):
        for polygon in filter(None, [coordinates] if kind == "polygon" else coordinates):
            yield [_ring(positions) for positions in polygon]


def _ring(positions: Any) -> np.ndarray:
    ring = np.array([position[:2] for position in positions], float)  # without a height
    if ring.ndim != 2 or ring.shape[1] != 2 or len(ring) < 3 or not np.isfinite(ring).all():
        raise ValueError
    return ring[:-1] if len(ring) > 3 and ring[0].tolist() == ring[-1].tolist() else ring


def read_classes(layers: Sequence[Layer], asked: str | None, report: Report) -> list[list[str]]:
    """Return the class of each feature of each layer. `asked` is `data.class_attribute`."""
    features = [feature for layer in layers for feature in layer.features]
    names = dict.fromkeys(name for feature in features for name in feature.properties)
    spellings = collections.defaultdict(list)
    for name in names:
        spellings[_plain(name)].append(name)
    if asked and _plain(asked) not in spellings and features:
        if asked == _FILE_NAME:
            return [[layer.file.stem] * len(layer.features) for layer in layers]
        raise InputError(
            f"data.class_attribute={asked}, but no feature in {abridge(o.file for o in layers)} "
            f"has that property. {suggest(asked, [*names, _FILE_NAME])}"
        )
    for candidate in _CLASS_PROPERTIES if asked is None else [asked]:
        keys = spellings.get(_plain(candidate), [])
        if any(values := [_value(feature, keys) for feature in features]):
            if asked is None:
                report(_CLASS_FOUND, keys[0], sum(map(bool, values)))
            break
    else:
        values = [_ONLY_CLASS] * len(features)
        if asked != "":
            report(_ONE_CLASS, _suggestion(layers, features, list(names)), len(features))
    for feature, value in zip(features, values, strict=True):
        report(_UNCLASSIFIED, feature.where, int(not value))
    classes = (value or _NO_CLASS for value in values)
    return [list(itertools.islice(classes, len(layer.features))) for layer in layers]


def _plain(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip().casefold())


def _value(feature: Feature, keys: list[str]) -> str:
    value = next((feature.properties[key] for key in keys if key in feature.properties), None)
    if isinstance(value, dict):  # QuPath's classification
        own = fields_of(value)
        return text_of(own.get("name")) or ": ".join(map(text_of, items_of(own.get("names"))))
    return text_of(as_id(value) if isinstance(value, float) and value.is_integer() else value)


def _suggestion(layers: Sequence[Layer], features: list[Feature], names: list[str]) -> str:
    """Return the properties that could be classes, those that most features have first."""
    sample, filled = features[:: max(1, len(features) // 1000)], {}
    for name in names[:1000]:
        values = [text for feature in sample if (text := _value(feature, [name]))]
        is_measured = any(isinstance(feature.properties.get(name), float) for feature in sample)
        if 2 <= len(set(values)) <= min(_MAX_CLASSES, len(values) / 2) and not is_measured:
            filled[name] = len(values)
    found = sorted(filled, key=lambda name: -filled[name]) + [_FILE_NAME] * (len(layers) > 1)
    return f"candidates: {abridge(found) or 'none'}"
