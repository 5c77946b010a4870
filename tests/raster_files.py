"""Writes small GeoTIFFs, GeoJSON files and label images."""

import json

import numpy as np
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask

from detkit.data.rasterizing import encode
from tests.noise import noise

EAST, NORTH, PIXEL = 500_000.0, 4_000_000.0, 0.5  # the default raster's corner and pixel, in metres


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".tif":
        tifffile.imwrite(path, pixels, **options)
    else:
        Image.fromarray(pixels).save(path, **options)
    return path


def geotiff(path, size=(100, 200), corner=(EAST, NORTH), epsg=32616, pixel=PIXEL, **changes):
    """A north-up GeoTIFF. `pixels`, `is_point` and a 4 x 4 `matrix` replace the defaults."""
    is_degrees = epsg == 4326
    keys = [1, 1, 0, 3, 1024, 0, 1, 1 + is_degrees, 1025, 0, 1, 1 + changes.get("is_point", False)]
    keys += [2048 if is_degrees else 3072, 0, 1, epsg]
    tags = [(33550, "d", 3, (pixel, pixel, 0)), (33922, "d", 6, (0, 0, 0, *corner, 0))]
    if "matrix" in changes:
        tags = [(34264, "d", 16, np.ravel(changes["matrix"]).tolist())]
    pixels = changes["pixels"] if "pixels" in changes else noise(path, size)
    return save(path, pixels, extratags=[*tags, (34735, "H", len(keys), keys)])


def ring(x1, y1, x2, y2, move=lambda x, y: [x, y]):
    return [move(x, y) for x, y in [(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)]]


def metres(x, y):
    """The default raster's pixel coordinates on its map."""
    return [EAST + x * PIXEL, NORTH - y * PIXEL]


def feature(*rings, kind="Polygon", **properties):
    geometry = {"type": kind, "coordinates": list(rings)}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def building(*box, **properties):
    return feature(ring(*box, metres), **properties)


def geojson(path, features, crs="urn:ogc:def:crs:EPSG::32616"):
    path.parent.mkdir(parents=True, exist_ok=True)
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", **named, "features": features}))
    return path


def boxes_of(split):
    """The XYXY boxes of each image, by its name."""
    return {
        name: sorted(split.corners(split.objects_of(image)).round(2).tolist())
        for image, name in enumerate(split.names.tolist())
    }


def masks_of(split, image=0):
    """The masks [M, H, W] of an image's objects, as they are scored."""
    size = split.size_of(image)
    shapes = (split.shapes.segmentation(row, *size) for row in split.objects_of(image)["row"])
    return np.array([coco_mask.decode(encode(shape, *size)) for shape in shapes], bool)
