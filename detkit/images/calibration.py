"""Spatial calibration: the physical size of an image's pixels, from the user or from its file."""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from detkit.config.schema import PredictSettings
from detkit.errors import InputError
from detkit.images.georeference import LONGITUDE_LATITUDE, Georeference, read_georeference
from detkit.images.parts import ImagePart
from detkit.utils.notices import Notices

PIXELS = "px"

_UTM = re.compile(r"EPSG:32[67]([0-5]\d|60)")
_MAX_DISTORTION = 0.01  # up to which a map's own metres are kept, as a GIS would report them
_MAX_MICROMETRES = 10  # a larger pixel is a printer's or a screen's, and says nothing of the scene
_MICROMETRES = ("micron", "microns", "\u00b5m", "\u03bcm", "\\u00b5m")


class Calibration(NamedTuple):
    """How an image's pixels turn into a unit of length."""

    unit: str = PIXELS
    size: tuple[float, float] = (1.0, 1.0)  # a pixel's width and height, unless `on_map`
    georeference: Georeference | None = None
    on_map: Callable[[np.ndarray], np.ndarray] | None = None  # stands in for `axes`

    def axes(self, points: np.ndarray) -> np.ndarray:
        """Return [P, 2, 2]: at `points`, how far right and up a step along x and along y goes."""
        if self.on_map:
            return self.on_map(points)
        return np.broadcast_to(np.diag([self.size[0], -self.size[1]]), (len(points), 2, 2))

    def positions(self, points: np.ndarray) -> np.ndarray:
        """Return `points` [P, 2] in the map's coordinates, or else in `unit` from the top left."""
        return self.georeference.to_map(points) if self.georeference else points * self.size


def read_calibration(path: Path | None, settings: PredictSettings, notices: Notices) -> Calibration:
    """Return the calibration of the image at `path`. `predict.pixel_size` overrides its own."""
    found = Calibration()
    try:
        if path and (georeference := read_georeference(path)):
            found = Calibration(georeference=georeference)
            found = found if settings.pixel_size else _of_map(georeference)
        elif path and not settings.pixel_size:
            found = _of_microscope(ImagePart.parse(path).path)
    except InputError as error:
        fix = "Set predict.pixel_size."
        notices.add("Images whose own scale could not be used", fix=fix, example=error)
    if size := settings.pixel_size:
        return found._replace(unit=settings.pixel_unit, size=(size, size))
    return found


def _of_map(georeference: Georeference) -> Calibration:
    """Return a raster's calibration: in metres, if its coordinate system is known."""
    grid = georeference.transform[:, :2]

    def on_grid(points: np.ndarray) -> np.ndarray:
        return np.broadcast_to(grid, (len(points), 2, 2))

    if georeference.crs is None or _UTM.fullmatch(georeference.crs):
        unit = "m" if georeference.crs else "map unit"
        return Calibration(unit, georeference=georeference, on_map=on_grid)
    if not np.isfinite(georeference.to_map(np.zeros((1, 2)), "OGC:CRS84")).all():  # needs pyproj
        raise InputError(f"its corner is not on Earth in {georeference.crs[:60]}")
    import pyproj

    crs, earth = pyproj.CRS(georeference.crs), pyproj.Geod(ellps="WGS84")

    def on_ground(points: np.ndarray) -> np.ndarray:
        start, steps = georeference.to_map(points, LONGITUDE_LATITUDE), []
        for step in np.eye(2):
            end = georeference.to_map(points + step, LONGITUDE_LATITUDE)
            azimuth, _, metres = np.array(earth.inv(*start.T.tolist(), *end.T.tolist()))
            steps.append(
                metres * np.array([np.sin(np.radians(azimuth)), np.cos(np.radians(azimuth))])
            )
        return np.transpose(steps, (2, 1, 0))

    # Degrees are no lengths, and Web Mercator doubles them at 60 degrees north.
    grid = grid * crs.axis_info[0].unit_conversion_factor
    ratios = np.linalg.norm(grid, axis=0) / np.linalg.norm(on_ground(np.zeros((1, 2)))[0], axis=0)
    is_true = crs.is_projected and np.abs(ratios - 1).max() < _MAX_DISTORTION
    return Calibration("m", georeference=georeference, on_map=on_grid if is_true else on_ground)


def _of_microscope(path: Path) -> Calibration:
    """Return the calibration of an OME-TIFF, of ImageJ's TIFF, or of a slide scanner's."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return Calibration()
    unit, size = "", (0.0, 0.0)
    with (
        contextlib.suppress(ValueError, KeyError, ZeroDivisionError, ElementTree.ParseError),
        tifffile.TiffFile(path, _multifile=False) as tiff,
    ):
        page, imagej = tiff.pages.first, tiff.imagej_metadata or {}
        if tiff.is_ome:
            pixels = ElementTree.fromstring(page.description).find(".//{*}Pixels")
            own = {} if pixels is None else pixels.attrib
            size = float(own["PhysicalSizeX"]), float(own["PhysicalSizeY"])
            unit = own.get("PhysicalSizeXUnit", "um")
        elif "unit" in imagej:
            size, unit = (1 / page.resolution[0], 1 / page.resolution[1]), str(imagej["unit"])
        elif page.resolutionunit == tifffile.RESUNIT.CENTIMETER:
            size = 1e4 / page.resolution[0], 1e4 / page.resolution[1]
            unit = "um" if max(size) <= _MAX_MICROMETRES else ""
    if unit.lower() in ("", "pixel", "pixels") or not all(0 < side < math.inf for side in size):
        return Calibration()
    return Calibration("um" if unit.lower() in _MICROMETRES else unit, size)
