"""Decodes image files, in the same way for training, evaluation, prediction and export.

A path may name a frame or a window of a file, as `ImagePart` writes it. Sizes are (height, width),
except in calls to Pillow.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from detkit.config.schema import PreprocessSettings
from detkit.errors import InputError, first_line
from detkit.images.bands import NOTES, LoadedImage, add_note
from detkit.images.levels import to_rgb
from detkit.images.orientation import StoredSize, read_orientation, turn_upright
from detkit.images.parts import ImagePart, Window
from detkit.images.png_metadata import without_large_metadata
from detkit.images.rasters import Raster, WrongBands, convert, from_pillow
from detkit.images.size_guard import load_unguarded, open_unguarded
from detkit.images.tiff import SIGNATURES, Tiff
from detkit.images.tiff_photos import open_photo
from detkit.images.windowed import AnyImage, WindowedImage, blocks, load
from detkit.structures import Size

# A larger TIFF is read one window at a time. Pillow is faster on a whole photo.
MAX_LOADED_VALUES, MAX_LOADED_PHOTO_PIXELS = 1 << 24, 1 << 26
MAX_PIXELS = 1 << 30
SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .gif .avif .ppm .pgm .jp2".split()  # noqa: SIM905
)
# Pillow passes some other formats to external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000")
_NEEDS_CODEC = "With detkit's `tiff` extra (pip install imagecodecs), they are read in windows."
_NEEDS_TILES = "Saved upright, in tiles and without a palette, they are read in windows."
_NEEDS_LEVELS = "With preprocess.levels, they are read in windows."


class DamagedImage(InputError):
    """An image is missing or cannot be decoded."""


class Header(NamedTuple):
    """What an image's header says."""

    size: Size  # after EXIF rotation
    orientation: int  # EXIF's: 1 is upright, and from 5 up the sides are swapped
    frames: int = 1  # of the whole file
    is_colour: bool = True  # surely 8-bit colour or grey
    is_ambiguous: bool = False  # nothing says whether its pages are channels or frames
    is_windowed: bool = False  # it is large, and its windows can be read alone
    windows_fix: str = ""  # if it is very large and they cannot: what would allow that


class _Source:
    """An open image file, or a part of one."""

    def __init__(self, file: BinaryIO, part: ImagePart, pages: str | None) -> None:
        self._file, self._part = file, part
        is_tiff = file.read(4) in SIGNATURES
        is_whole = part.frame is part.window is None
        photo = open_photo(file, MAX_LOADED_VALUES) if is_tiff and is_whole else None
        file.seek(0)
        self.tiff = tiff = Tiff(file, part.frame, pages) if is_tiff and not photo else None
        if tiff:
            is_plain = tiff.dtype == np.uint8 and tiff.bands in (1, 3) and tiff.channels == 1
            is_ambiguous = tiff.is_ambiguous and part.frame is None
            header = Header(
                tiff.size, 1, tiff.frames, is_plain or not tiff.has_values, is_ambiguous
            )
        elif part.frame:
            raise ValueError("only TIFFs have frames")
        else:
            self._image = image = photo or self._open_with_pillow()
            # Pillow would decode a whole PNG to look for late EXIF data.
            has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
            orientation = read_orientation(image) if has_exif else 1
            is_deep = image.mode.startswith(("I", "F")) or _is_deep_colour_png(image)
            size = image.size if orientation >= 5 else image.size[::-1]
            header = Header(size, orientation, is_colour=not is_deep)
        self.window = x1, y1, x2, y2 = part.window or (0, 0, *header.size[::-1])
        if not (x1 < x2 <= header.size[1] and y1 < y2 <= header.size[0]):
            raise ValueError(
                "it is {1} x {0} pixels, so the window is not in it".format(*header.size)
            )
        pixels, is_windowed = (y2 - y1) * (x2 - x1), False
        if tiff and pixels * tiff.bands > MAX_LOADED_VALUES // (4 if part.window else 1):
            is_photo = tiff.is_photo and not (part.window or tiff.is_georeferenced)
            is_windowed = tiff.reads_windows and (not is_photo or pixels > MAX_LOADED_PHOTO_PIXELS)
        if tiff and not tiff.reads_windows and math.prod(tiff.size) > MAX_LOADED_PHOTO_PIXELS:
            fix = _NEEDS_CODEC if tiff.missing_codec else _NEEDS_TILES
            header = header._replace(windows_fix=fix)
        self.header = header._replace(size=(y2 - y1, x2 - x1), is_windowed=is_windowed)
        if part.window:  # which is of the upright image
            self.header = self.header._replace(orientation=1)
        self._orientation = header.orientation
        _check_size(self.header.size if tiff and tiff.reads_windows else header.size)

    def _open_with_pillow(self) -> ImageFile.ImageFile:
        self._file.seek(0)
        return open_unguarded(without_large_metadata(self._file), _FORMATS)

    def orient_for(self, frame: Size | None) -> None:
        """Ignore the EXIF orientation if the labels, which refer to the size `frame`, do."""
        size = self.header.size
        is_swapped = frame and (size[0] - size[1]) * (frame[0] - frame[1]) < 0
        if isinstance(frame, StoredSize) or (is_swapped and self.header.orientation >= 5):
            self._orientation = 1

    def _decode(self, image: Image.Image, min_size: Size | None = None) -> Image.Image:
        if min_size and not self._part.window:
            image.draft(None, min_size if self._orientation >= 5 else min_size[::-1])
        load_unguarded(image)
        image = turn_upright(image, self._orientation)
        if not self._part.window:
            return image
        return image.transform(self.header.size[::-1], Image.Transform.EXTENT, self.window)

    def _decode_page(self, number: int) -> Image.Image:
        image = self._open_with_pillow()
        image.seek(number)
        return self._decode(image)

    def image(self, settings: PreprocessSettings | None, min_size: Size | None) -> LoadedImage:
        """Decode the image for the model of `settings`."""
        tiff, white_level = self.tiff, settings.white_level if settings else None
        if not (settings and (settings.bands or settings.levels)):
            if not tiff and self.header.is_colour:
                return to_rgb(self._decode(self._image, min_size), white_level)
            if tiff and (not tiff.has_values or (tiff.is_photo and not self._part.window)):
                return to_rgb(self._decode_page(tiff.page_numbers[0]), white_level)
        return convert(self.raster(), settings)

    @property
    def plain_bands(self) -> int:
        """1 for opaque 8-bit grey and 3 for such colour, unless it is a TIFF; else 0."""
        if self.tiff or not self.header.is_colour or self._image.has_transparency_data:
            return 0
        return {"L": 1, "RGB": 3}.get(self._image.mode, 0)

    def raster(self) -> Raster:
        """Decode the image's raw values."""
        if not (tiff := self.tiff):
            is_deep = _is_deep_colour_png(self._image)
            raster = from_pillow(self._decode(self._image))
            if not is_deep:
                return raster
            # Pillow keeps the high byte of each value. In the other byte order, that is the low.
            low = self._open_with_pillow()
            low.tile = [tile._replace(args=f"{low.mode};16L") for tile in low.tile]
            values = raster.values.astype(np.uint16) << 8 | np.asarray(self._decode(low))
            return raster._replace(values=values)
        if not tiff.has_values:
            return from_pillow(self._decode_page(tiff.page_numbers[0]))
        values = self._without_codec(tiff) if tiff.missing_codec else None
        return Raster(
            tiff.read(self.window) if values is None else values,
            tiff.has_alpha,
            tiff.no_data,
            is_stack=tiff.channels == tiff.bands > 1,
            is_premultiplied=tiff.is_premultiplied and values is None,
            is_georeferenced=tiff.is_georeferenced,
            masked=tiff.read_mask(self.window),
        )

    def _without_codec(self, tiff: Tiff) -> np.ndarray:
        """Decode a TIFF with Pillow, which has more codecs than tifffile alone, but few layouts."""
        with contextlib.suppress(ValueError, OSError):
            values = np.dstack([np.asarray(self._decode_page(n)) for n in tiff.page_numbers])
            if values.shape[2] == tiff.bands and values.itemsize >= np.dtype(tiff.dtype).itemsize:
                return values
        raise ValueError(
            f"it is damaged, or its {tiff.missing_codec} needs detkit's `tiff` extra "
            "(pip install imagecodecs)"
        )


def _is_deep_colour_png(image: ImageFile.ImageFile) -> bool:
    return image.format == "PNG" and any(t.args in ("RGB;16B", "RGBA;16B") for t in image.tile)


def _check_size(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def _part_of(path: Path) -> ImagePart:
    return ImagePart.parse(path) if isinstance(path, Path) and "#" in path.name else ImagePart(path)


@contextlib.contextmanager
def _opened(path: Path, pages: str | None) -> Iterator[_Source]:
    part = _part_of(path)
    try:
        with part.path.open("rb") as file:
            yield _Source(file, part, pages)
    except FileNotFoundError:
        raise DamagedImage(f"{path}: there is no such image.") from None
    except WrongBands as error:
        raise DamagedImage(f"{path} {error}") from None
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own
        raise DamagedImage(f"{path} cannot be read as an image: {first_line(error)}.") from error


def read_header(path: Path, pages: str | None = None) -> Header:
    """Return an image's header, without decoding its pixels. `pages` is `preprocess.pages`."""
    with _opened(path, pages) as source:
        return source.header


def require_page_meaning(path: Path, header: Header) -> None:
    """Raise an `InputError` that asks what a TIFF's pages are, if that is not known."""
    if header.is_ambiguous:
        raise InputError(
            f"{path} has {header.frames:,} pages, and its metadata does not say what they are. Set "
            "preprocess.pages=channels if they are bands of one image, or preprocess.pages=frames."
        )


def read_raster(path: Path, pages: str | None = None) -> Raster:
    """Return an image's raw values, upright. `pages` is `preprocess.pages`."""
    with _opened(path, pages) as source:
        return source.raster()


def open_values(
    path: Path, settings: PreprocessSettings, decoded: AnyImage | None = None
) -> Callable[[Window], Raster]:
    """Return a function that gives an image's raw values in a window.

    `decoded` is what `open_image` returned, which spares a photo a second decoding.
    """
    with _opened(path, settings.pages) as source:
        if source.header.is_windowed and isinstance(path, Path):
            return lambda box: read_raster(window_of(path, box), settings.pages)
        if (
            isinstance(decoded, Image.Image)
            and (bands := source.plain_bands)
            and not settings.bands
        ):
            return lambda box: Raster(np.asarray(decoded.crop(box))[:, :, :bands])
        return source.raster().crop


def verify(path: Path) -> None:
    """Decode all of an image, in little time and memory, to raise `DamagedImage` if that fails."""
    with _opened(path, None) as source:
        if not (source.tiff and source.header.is_windowed):
            source.image(None, (32, 32))
            return
        x, y = source.window[:2]
        for x1, y1, x2, y2 in blocks(source.header.size[::-1], source.tiff.block):
            source.tiff.read((x + x1, y + y1, x + x2, y + y2))


def window_of(path: Path, box: Window) -> Path:
    """Return the path that names the window `box` of the image, or the part of one, at `path`."""
    part = _part_of(path)
    x, y = part.window[:2] if part.window else (0, 0)
    return Path(str(part._replace(window=(box[0] + x, box[1] + y, box[2] + x, box[3] + y))))


def _read_window(path: Path, settings: PreprocessSettings | None, box: Window) -> LoadedImage:
    with _opened(window_of(path, box), settings.pages if settings else None) as source:
        return source.image(settings, None)


def open_image(
    path: Path,
    settings: PreprocessSettings | None,
    frame: Size | None = None,
    min_size: Size | None = None,
) -> AnyImage:
    """Do as `read_image` does, but leave a large TIFF on disk until its windows are asked for."""
    with _opened(path, settings.pages if settings else None) as source:
        header, tiff = source.header, source.tiff
        if settings:
            require_page_meaning(path, header)
        # Without levels, each window would choose a white of its own.
        has_scale = not settings or settings.levels or settings.white_level
        is_windowed = header.is_windowed and isinstance(path, Path)
        image: AnyImage
        if tiff and is_windowed and (has_scale or tiff.dtype == np.uint8):
            read = functools.partial(_read_window, path, settings)
            image = WindowedImage(header.size[::-1], read, tiff.block)
            x, y = source.window[:2]
            source.window = (x, y, x + 1, y + 1)  # one pixel shows whether the bands fit
            image.info[NOTES] = convert(source.raster(), settings).info.get(NOTES, {})
        else:
            source.orient_for(frame)
            image = source.image(settings, min_size)
            if fix := _NEEDS_LEVELS if is_windowed else header.windows_fix:
                add_note(image, "Large TIFFs that were read whole", fix)
        if header.frames > 1 and _part_of(path).frame is None:
            fix = "Name another as in stack.tif#frame=1; the predict command runs them all."
            add_note(image, "Stacks of which only the first frame was read", fix)
        return image


def read_image(
    path: Path,
    settings: PreprocessSettings | None,
    frame: Size | None = None,
    min_size: Size | None = None,
) -> LoadedImage:
    """Decode an image, with its EXIF orientation applied.

    Args:
        settings: With `levels` the result is a `BandImage`, and otherwise an RGB PIL image.
            `None` takes any bands, and shows the first.
        frame: The size that its labels refer to. If that is the shape of the stored pixels, or a
            `StoredSize`, the labelling tool ignored EXIF, so it is ignored here too.
        min_size: The image may be decoded at a reduced size, but not below this one.

    Raises:
        DamagedImage: The file is missing or too large, cannot be decoded, or has other bands.
    """
    image = open_image(path, settings, frame, min_size)
    if min_size and isinstance(image, WindowedImage):
        factor = max(1, min(image.height // min_size[0], image.width // min_size[1]))
        return image.resize((image.width // factor, image.height // factor), reducing_gap=2)
    return load(image)
