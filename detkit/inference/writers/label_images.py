"""Label images as TIFFs that ImageJ, napari and a GIS open: compressed, in strips, calibrated."""

import contextlib
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import tifffile

from detkit.images.calibration import Calibration
from detkit.images.parts import ImagePart
from detkit.inference.results import Prediction
from detkit.inference.shapes import label_dtype, label_strips

_STRIP_PIXELS = 1 << 22
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_IN_CENTIMETRES = {"nm": 1e-7, "um": 1e-4, "µm": 1e-4, "mm": 0.1, "cm": 1}


class LabelPage(NamedTuple):
    """An encoded label image, and the arguments with which tifffile writes it."""

    strips: list[bytes]
    options: dict[str, Any]

    def write(self, tiff: tifffile.TiffWriter) -> None:
        """Append the page to `tiff`."""
        strips = iter(self.strips)
        tiff.write(
            strips, photometric="minisblack", compression="zlib", metadata=None, **self.options
        )

    def blank(self) -> "LabelPage":
        """Return such a page without objects."""
        sizes = (len(zlib.decompress(strip)) for strip in self.strips)
        return self._replace(strips=[zlib.compress(bytes(size)) for size in sizes])


def encode_labels(found: Prediction, image: Path, calibration: Calibration) -> LabelPage:
    """Return the label image of `found`, with the scale or the georeference of its `image`."""
    rows = min(max(1, _STRIP_PIXELS // found.size[1]), found.size[0])
    options: dict[str, Any] = {"shape": found.size, "dtype": label_dtype(found)}
    options["rowsperstrip"] = rows
    if calibration.georeference:
        options["extratags"] = _geotiff_tags(image, calibration)
    elif (scale := _IN_CENTIMETRES.get(calibration.unit)) and min(calibration.size) * scale > 1e-9:
        options["resolution"] = tuple(1 / (side * scale) for side in calibration.size)
        options["resolutionunit"] = "centimeter"
    return LabelPage([zlib.compress(own.data, 3) for own in label_strips(found, rows)], options)


def _geotiff_tags(image: Path, calibration: Calibration) -> list[tuple[Any, ...]]:
    """Return the image's own GeoTIFF tags, or else its world file as one."""
    with (
        contextlib.suppress(tifffile.TiffFileError),
        tifffile.TiffFile(ImagePart.parse(image).path, _multifile=False) as tiff,
    ):
        tags = [tag for tag in tiff.pages.first.tags.values() if tag.code in _GEOTIFF_TAGS]
        if tags:
            return [(tag.code, tag.dtype, tag.count, _plain(tag.value), False) for tag in tags]
    assert calibration.georeference
    (a, b, east), (c, d, north) = calibration.georeference.transform.tolist()
    matrix = (a, b, 0, east, c, d, 0, north, 0, 0, 0, 0, 0, 0, 0, 1)
    return [(34264, "d", 16, matrix, False)]


def _plain(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value  # tifffile takes only ASCII text
