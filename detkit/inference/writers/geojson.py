"""A prediction as GeoJSON: in a raster's own coordinates, or else in pixels, as QuPath reads it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from detkit.images.georeference import LONGITUDE_LATITUDE, Georeference
from detkit.inference.results import Prediction
from detkit.inference.shapes import polygon


def geojson_content(
    found: Prediction, records: Iterable[dict[str, Any]], georeference: Georeference | None
) -> dict[str, Any]:
    """Return a FeatureCollection whose `features` are an iterator, with `records` as properties."""
    content: dict[str, Any] = {"type": "FeatureCollection"}
    if georeference and georeference.crs not in (None, LONGITUDE_LATITUDE):
        name = str(georeference.crs)
        name = f"urn:ogc:def:crs:EPSG::{name[5:]}" if name.startswith("EPSG:") else name
        content["crs"] = {"type": "name", "properties": {"name": name}}
    features = (_feature(found, row, own, georeference) for row, own in enumerate(records))
    return content | {"features": features}


def _feature(
    found: Prediction, row: int, record: dict[str, Any], georeference: Georeference | None
) -> dict[str, Any]:
    parts = [[_ring(ring, georeference) for ring in rings] for rings in polygon(found, row)]
    geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": parts}
    if len(parts) == 1:
        geometry = {"type": "Polygon", "coordinates": parts[0]}
    if georeference is None:
        record = record | {"classification": {"name": found.names[row]}}
    return {"type": "Feature", "geometry": geometry if parts else None, "properties": record}


def _ring(pixels: np.ndarray, georeference: Georeference | None) -> list[list[float]]:
    """Return a closed ring. Outer ones run counter-clockwise with y up, as RFC 7946 asks."""
    ring = np.vstack([pixels, pixels[:1]])
    if georeference is None:
        return ring.round(4).tolist()
    determinant = np.linalg.det(georeference.transform[:, :2])
    decimals = 4 - int(np.floor(np.log10(abs(determinant)) / 2))  # a ten-thousandth of a pixel
    return georeference.to_map(ring[:: int(np.sign(determinant))]).round(decimals).tolist()
