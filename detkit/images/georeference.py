"""A raster's georeference: from its pixels to coordinates on a map, and back.

Points are arrays [P, 2] of x and y: east before north, and longitude before latitude, as in
GeoJSON. As everywhere in detkit, the first pixel spans 0 to 1.
"""

import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from detkit.errors import InputError, first_line
from detkit.images.parts import ImagePart
from detkit.images.tiff import SIGNATURES
from detkit.utils.files import decode_text, read_bytes

LONGITUDE_LATITUDE = "EPSG:4326"  # GeoJSON's system, unless a file names another

_USER_DEFINED, _PIXEL_IS_POINT = 32767, 2
_MAX_SIDECAR_BYTES = 1 << 16


class Georeference(NamedTuple):
    """Where a raster lies."""

    transform: np.ndarray  # [2, 3]: a pixel's x, y, 1 to x, y in `crs`
    crs: str | None  # the coordinate reference system: "EPSG:32616", or WKT; None if unknown

    def to_map(self, pixels: np.ndarray, crs: str | None = None) -> np.ndarray:
        """Return `pixels` as coordinates in `crs`, by default the raster's own."""
        return reproject(pixels @ self.transform[:, :2].T + self.transform[:, 2], self.crs, crs)

    def to_pixels(self, points: np.ndarray, crs: str | None = None) -> np.ndarray:
        """Return `points` of `crs`, by default the raster's own, as pixels."""
        offsets = reproject(points, crs, self.crs) - self.transform[:, 2]
        return offsets @ np.linalg.inv(self.transform[:, :2]).T


def crs_name(text: str) -> str:
    """Return "EPSG:n" for any way to write an EPSG code, and other systems as they are."""
    text = text.strip()
    if re.fullmatch(r"[\w:/.]*CRS:?84", text, re.IGNORECASE):
        return LONGITUDE_LATITUDE
    code = re.fullmatch(r"(?:[\w:/.+=]*EPSG[:/](?:[\d.]*[:/])?)?(\d+)", text, re.IGNORECASE)
    return f"EPSG:{code[1]}" if code else text


def reproject(points: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Return `points` in the system `target`; NaN where it has none. None is the other system."""
    if source is None or target is None or source == target:
        return points
    moved = np.stack(_transformer(source, target).transform(*points.T.copy()), axis=-1)
    return np.where(np.isfinite(moved), moved, np.nan).reshape(-1, 2)


@functools.lru_cache(64)
def _transformer(source: str, target: str) -> Any:
    task = f"Converting coordinates from {source[:60]} to {target[:60]}"
    try:
        import pyproj
    except ImportError:
        raise InputError(f"{task} needs detkit's `geo` extra (pip install pyproj).") from None
    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(f"{task} failed: {first_line(error)}") from None


def read_georeference(path: Path) -> Georeference | None:
    """Return the georeference of an image or its window: from GeoTIFF tags, or a world file."""
    part = ImagePart.parse(path)
    found = _from_tags(part.path) or _from_world_file(part.path)
    if found is None:
        return None
    if not (np.isfinite(found.transform).all() and np.linalg.det(found.transform[:, :2])):
        raise InputError(f"{part.path} has a damaged georeference: its pixels have no size.")
    if found.crs is None and (text := _sidecar(part.path, ".prj")):
        found = found._replace(crs=crs_name(text[1]))
    return _moved(found, *part.window[:2]) if part.window else found


def _moved(georeference: Georeference, x: float, y: float) -> Georeference:
    """Return the georeference of a grid that starts at the pixel coordinates `x`, `y`."""
    shift = np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])
    return georeference._replace(transform=georeference.transform @ shift)


def _from_tags(path: Path) -> Georeference | None:
    try:
        with path.open("rb") as file:
            if file.read(4) not in SIGNATURES:
                return None
            file.seek(0)
            page = tifffile.TiffFile(file, name="image.tif", _multifile=False).pages.first
            keys, value = page.geotiff_tags or {}, page.tags.valueof
            matrix, ties = value("ModelTransformationTag"), value("ModelTiepointTag")
            if (scale := value("ModelPixelScaleTag")) is not None and ties is not None:
                x, y, _, east, north = ties[:5]
                transform = np.array([[scale[0], 0, east], [0, -scale[1], north]])
            elif matrix is not None:
                x, y, transform = 0, 0, np.reshape(matrix, (4, 4))[:2, [0, 1, 3]]
            else:
                return None
    except Exception as error:  # tifffile has errors of many kinds
        raise InputError(f"{path}: its georeference cannot be read: {first_line(error)}.") from None
    centre = 0.5 * (keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT)
    return _moved(Georeference(transform, _crs_of(keys)), -x - centre, -y - centre)


def _crs_of(keys: dict[str, Any]) -> str | None:
    """Return the system that GeoTIFF's keys name, by its code or by the text that ArcGIS adds."""
    is_projected = keys.get("GTModelTypeGeoKey") == 1 or "ProjectedCSTypeGeoKey" in keys
    code = keys.get("ProjectedCSTypeGeoKey" if is_projected else "GeographicTypeGeoKey")
    if isinstance(code, int) and 0 < code < _USER_DEFINED:
        return f"EPSG:{int(code)}"
    texts = (re.search(r"ESRI PE String = (.*\])", str(text)) for text in keys.values())
    return next((text[1] for text in texts if text), None)


def _from_world_file(path: Path) -> Georeference | None:
    kind = path.suffix.lower()
    if not (found := _sidecar(path, f"{kind[:2]}{kind[-1:]}w", f"{kind}w", ".wld")):
        return None
    try:
        transform = np.array(found[1].replace(",", ".").split(), float).reshape(3, 2).T
    except ValueError:
        raise InputError(f"{found[0]} is not a world file, which has six numbers.") from None
    return _moved(Georeference(transform, None), -0.5, -0.5)  # it places the first pixel's centre


def _sidecar(image: Path, *suffixes: str) -> tuple[Path, str] | None:
    """Return the first file with the name of `image` and one of `suffixes`, and its text."""
    for suffix in suffixes:
        for file in (image.with_suffix(suffix), image.with_suffix(suffix.upper())):
            if os.path.isfile(file):  # noqa: PTH113 (pathlib's raises if the name is too long)
                return file, decode_text(read_bytes(file, _MAX_SIDECAR_BYTES), file)
    return None
