"""Reads TIFFs with tifffile: which pages are channels or frames, and any window of their values."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from detkit.images import tiff_codecs
from detkit.images.orientation import turn_array_upright
from detkit.images.parts import Window
from detkit.structures import Size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ORIENTATION, GDAL_NO_DATA = 274, 42113
_OVERVIEW, _MASK = 1, 4  # bits of a page's subfile type
_UNNAMED_AXES = frozenset("IQ")
_MAX_SEGMENT_PIXELS = 1 << 23  # a larger strip is too slow to decode again for each window
_BLOCK_VALUES = 1 << 23  # of a large raster, read at once
_MAX_STRAY_BANDS = 16
_PILLOW_COMPRESSIONS = (
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.JPEG, COMPRESSION.PACKBITS),
    *(COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
)


class Tiff:
    """One frame of a TIFF. Its bands are the samples of each of its channels' pages.

    `pages` says whether pages are `channels` or `frames`, where the metadata does not.
    """

    def __init__(self, file: BinaryIO, frame: int | None, pages: str | None) -> None:
        self._file = tifffile.TiffFile(file, name="image.tif", _multifile=False)
        first = self._file.series[0]
        # A much smaller series is a thumbnail.
        all_series = [
            series
            for series in self._file.series
            if 2 * series.keyframe.imagewidth > first.keyframe.imagewidth
            and (series is first or not series.keyframe.subfiletype & (_OVERVIEW | _MASK))
        ]
        # tifffile itself saves an array [H, W, C] of an unusual C as H pages of W x C.
        self._is_sideways = first.axes == "QYX" and first.shape[2] <= _MAX_STRAY_BANDS < min(
            first.shape[:2]
        )
        tables = [_page_table(series, pages == "channels") for series in all_series]
        frames = [
            [(series, index) for index in row]
            for series, table in zip(all_series, tables, strict=True)
            for row in table[: 1 if self._is_sideways else None].tolist()
        ]
        are_series_unnamed = len(all_series) > 1 and not self._file.is_ome
        if are_series_unnamed and pages == "channels":
            frames = [[plane for planes in frames for plane in planes]]
        is_unnamed = are_series_unnamed or bool(_UNNAMED_AXES & set(first.axes))
        self.frames = len(frames)
        self.is_ambiguous = is_unnamed and self.frames > 1 and pages is None
        if (frame or 0) >= self.frames:
            raise ValueError(f"it has only {self.frames} frames")
        self._planes = frames[frame or 0]
        self._series = self._planes[0][0]
        page = self._page = self._series.keyframe
        if len({(series.keyframe.shape, series.dtype) for series, _ in self._planes}) > 1:
            raise ValueError("its pages differ in size or type, so they cannot be channels")

        self.channels, self.dtype = len(self._planes), page.dtype
        self.bands: int = self.channels * page.samplesperpixel
        self._stored: Size = (page.imagelength, page.imagewidth)
        if self._is_sideways:
            self._stored, self.bands = (first.shape[0], first.shape[1]), first.shape[2]
        orientation = page.tags.valueof(_ORIENTATION, 1)
        self._orientation = int(orientation) if orientation in range(2, 9) else 1
        self.size = self._stored[::-1] if self._orientation >= 5 else self._stored
        alpha = page.extrasamples[-1] if page.extrasamples and self.channels == 1 else None
        self.has_alpha = alpha in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        is_rgba = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == self.bands == 4
        self.has_alpha |= is_rgba and alpha is None  # OpenCV leaves out the tag
        self.is_premultiplied = alpha == EXTRASAMPLE.ASSOCALPHA
        self.is_georeferenced: bool = page.is_geotiff
        self.no_data: float | None = None
        with contextlib.suppress(TypeError, ValueError):
            self.no_data = float(page.tags.valueof(GDAL_NO_DATA))

    @functools.cached_property
    def _mask(self) -> Any:
        """The page of GDAL's no-data mask, which it adds where compression is lossy."""
        is_masked = self.is_georeferenced and self.frames == self._orientation == 1
        pages = (page.aspage() for page in self._file.pages[1:3]) if is_masked else ()
        return next((p for p in pages if p.subfiletype == _MASK and p.shape == self.size), None)

    @property
    def page_numbers(self) -> list[int]:
        """The position in the file of each channel's page."""
        return [series[index].index for series, index in self._planes]

    @property
    def has_values(self) -> bool:
        """Whether the samples are intensities, and not a palette's indices, inks or bits."""
        page = self._page
        if page.photometric == PHOTOMETRIC.YCBCR:
            return bool(page.compression == COMPRESSION.JPEG)
        is_intensity = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        is_deep = isinstance(page.bitspersample, int) and page.bitspersample > 8
        is_grey = is_deep and page.samplesperpixel == 1
        return (
            (is_intensity and (is_deep or page.bitspersample == 8)) or is_grey or self.channels > 1
        )

    @property
    def is_photo(self) -> bool:
        """Whether it is plain 8-bit grey or colour, which Pillow decodes fastest."""
        page = self._page
        return (
            self.frames == self.channels == page.planarconfig == 1
            and self.no_data is self._mask is None
            and not (self._is_sideways or self._file.is_bigtiff)
            and self.dtype == np.uint8
            and self.bands == (1 if page.photometric == PHOTOMETRIC.MINISBLACK else 3)
            and page.compression in _PILLOW_COMPRESSIONS
        )

    @property
    def missing_codec(self) -> str | None:
        """The name of its compression or predictor, if that needs imagecodecs and there is none."""
        page = self._page
        if tiff_codecs.has_imagecodecs():
            return None
        if page.compression not in (*tiff_codecs.IN_TIFFFILE, *tiff_codecs.IN_PILLOW):
            return f"{getattr(page.compression, 'name', page.compression)} compression"
        if page.predictor not in (1, 2) or page.bitspersample not in (8, 16, 32, 64):
            return "predictor or bit depth"
        return None

    @property
    def reads_windows(self) -> bool:
        """Whether a small window costs much less than the whole image."""
        page = self._page
        is_divided = page.is_final or math.prod(_segment_size(page)) <= _MAX_SEGMENT_PIXELS
        is_direct = self._orientation == 1 and not self._is_sideways
        return is_divided and is_direct and self.has_values and not self.missing_codec

    @property
    def block(self) -> tuple[int, int]:
        """The width and height in which to read all of a large raster, with little read twice."""
        pixels, page = _BLOCK_VALUES // self.bands, self._page
        width = math.isqrt(pixels) if page.is_tiled or page.is_final else page.imagewidth
        return width, max(1, pixels // width)

    def read(self, window: Window) -> np.ndarray:
        """Return the values [H, W, bands] in `window`, from only the segments that it touches."""
        x1, y1, x2, y2 = window
        if self._is_sideways:
            return self._series.asarray()[y1:y2, x1:x2]
        if self._orientation == 1:
            return self._read_stored(window)
        whole = self._read_stored((0, 0, *self._stored[::-1]))
        return turn_array_upright(whole, self._orientation)[y1:y2, x1:x2]

    def read_mask(self, window: Window) -> np.ndarray | None:
        """Return bool [H, W]: where in `window` the file's mask, if any, says there is no data."""
        if self._mask is None:
            return None
        is_valid = np.empty((window[3] - window[1], window[2] - window[0], 1, 1), bool)
        self._read_segments(self._mask, window, is_valid)
        return ~is_valid[:, :, 0, 0]

    def _read_stored(self, window: Window) -> np.ndarray:
        x1, y1, x2, y2 = window
        separate, _, _, _, together = self._page.shaped
        values = np.empty((y2 - y1, x2 - x1, self.channels, separate, together), self.dtype)
        for channel, (series, index) in enumerate(self._planes):
            if series.is_truncated:  # ImageJ lists only the first page of a large stack
                start = series.dataoffset + index * self._page.nbytes
                self._read_rows(start, window, values[:, :, channel])
            elif (page := series[index]) is None:
                raise ValueError("some of its pages are missing, or lie in another file")
            elif page.keyframe.is_final and all(page.databytecounts):
                self._read_rows(page.dataoffsets[0], window, values[:, :, channel])
            else:
                self._read_segments(page, window, values[:, :, channel])
        return values.reshape(y2 - y1, x2 - x1, -1)

    def _read(self, offset: int, count: int) -> bytes:
        self._file.filehandle.seek(offset)
        if len(data := self._file.filehandle.read(count)) < count:
            raise ValueError("the file is truncated")
        return data

    def _read_rows(self, start: int, window: Window, out: np.ndarray) -> None:
        """Fill `out` [h, w, separate, together] from uncompressed values in one run."""
        (x1, y1, x2, y2), (height, width) = window, self._stored
        dtype = out.dtype.newbyteorder(self._file.byteorder)
        pixel, rows = dtype.itemsize * out.shape[3], y2 - y1 if x2 - x1 == width else 1
        for plane in range(out.shape[2]):
            for y in range(y1, y2, rows):
                offset = start + ((plane * height + y) * width + x1) * pixel
                run = np.frombuffer(self._read(offset, rows * (x2 - x1) * pixel), dtype)
                out[y - y1 : y - y1 + rows, :, plane] = run.reshape(rows, x2 - x1, -1)

    def _read_segments(self, page: Any, window: Window, out: np.ndarray) -> None:
        """Fill `out` [h, w, separate, together] from tiles or strips."""
        (x1, y1, x2, y2), decode = window, _decoder(page)
        for index in _segments_in(page.keyframe, window):
            count = page.databytecounts[index]
            data = self._read(page.dataoffsets[index], count) if count else None
            values, (plane, _, top, left, _), shape = decode(data, index)
            height, width = (shape if values is None else values.shape)[1:3]
            y, x = max(top, y1), max(left, x1)
            bottom, right = min(top + height, y2), min(left + width, x2)
            out[y - y1 : bottom - y1, x - x1 : right - x1, plane] = (
                page.keyframe.nodata  # a sparse file leaves out its empty segments
                if values is None
                else values[0, y - top : bottom - top, x - left : right - left]
            )


def _decoder(page: Any) -> Callable[[bytes | None, int], Any]:
    """Return tifffile's function from a segment and its index to its values, place and shape."""
    key = page.keyframe
    if tiff_codecs.has_imagecodecs() or key.compression not in tiff_codecs.IN_PILLOW:
        return functools.partial(key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader)
    plain = copy.copy(key)
    plain.compression = COMPRESSION.NONE

    def decode(data: bytes | None, index: int) -> Any:
        _, _, (_, rows, width, samples) = plain.decode(None, index)
        row_bytes = math.ceil(width * samples * key.bitspersample / 8)
        return plain.decode(
            data and tiff_codecs.decompress(data, key.compression, rows, row_bytes), index
        )

    return decode


def _segment_size(page: Any) -> Size:
    """Return the size of a page's tiles or strips."""
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip or page.imagelength, page.imagelength), page.imagewidth


def _segments_in(page: Any, window: Window) -> Iterator[int]:
    """Yield the indices of a page's tiles or strips that `window` touches."""
    (x1, y1, x2, y2), (height, width) = window, _segment_size(page)
    down, across = math.ceil(page.imagelength / height), math.ceil(page.imagewidth / width)
    for plane in range(page.shaped[0]):
        for row in range(y1 // height, math.ceil(y2 / height)):
            first = (plane * down + row) * across
            yield from range(first + x1 // width, first + math.ceil(x2 / width))


def _page_table(series: Any, unnamed_are_channels: bool) -> np.ndarray:
    """Return the indices [frames, channels] of a series' pages."""
    count, axes = (
        series.size // series.keyframe.size,
        list(zip(series.axes, series.shape, strict=True)),
    )
    while math.prod(length for _, length in axes) > count:  # the others lie inside a page
        axes.pop()
    channel_axes = {"C", "S", "E"} | (_UNNAMED_AXES if unnamed_are_channels else set())
    last = [axis for axis, (name, _) in enumerate(axes) if name in channel_axes]
    table = np.arange(count).reshape([length for _, length in axes])
    table = np.moveaxis(table, last, range(-len(last), 0))
    return table.reshape(-1, math.prod(axes[axis][1] for axis in last))
