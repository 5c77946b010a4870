"""Reads and writes videos, with OpenCV."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from detkit.errors import InputError
from detkit.images.decoding import DamagedImage
from detkit.utils.extras import import_extra

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .avi .mkv .webm .wmv .mpg .mpeg .mts .m2ts".split()  # noqa: SIM905
)
_MAX_BAD_FRAMES = 250  # in a row: as many as usually lie between two key frames
_USUAL_RATE = 25.0


class VideoHeader(NamedTuple):
    """What a video's container says."""

    frames: int  # an estimate in some containers, and 0 if unknown
    rate: float  # frames a second


class VideoFrame(NamedTuple):
    """A decoded frame."""

    number: int  # from 0
    seconds: float
    pixels: np.ndarray  # uint8 RGB [H, W, 3], upright


def is_video(path: Path) -> bool:
    """Return whether a file's name is that of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES


@functools.cache
def opencv() -> Any:
    """Import OpenCV. Raises an `InputError` that names the extra if it is not installed."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its messages name no file
    return import_extra("cv2", "video", "Video", "opencv-python-headless")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    cv2 = opencv()
    try:
        file = path.open("rb")
    except OSError as error:
        raise DamagedImage(f"{path} cannot be read: {error.strerror}.") from None
    with file:
        # Given a name, FFmpeg would read a URL or a pattern into it.
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])
        try:
            if not capture.isOpened():
                raise DamagedImage(f"{path} cannot be read as a video: it is damaged, or is none.")
            yield capture
        finally:
            capture.release()


def _header(capture: Any) -> VideoHeader:
    frames, rate = capture.get(opencv().CAP_PROP_FRAME_COUNT), capture.get(opencv().CAP_PROP_FPS)
    return VideoHeader(
        int(frames) if 0 < frames < 2**31 else 0, rate if 0 < rate < math.inf else _USUAL_RATE
    )


def read_video_header(path: Path) -> VideoHeader:
    """Return a video's length and rate. Raises `DamagedImage` if it cannot be opened."""
    with _opened(path) as capture:
        return _header(capture)


def read_frames(path: Path, warn: Callable[[str], None]) -> Iterator[VideoFrame]:
    """Yield the frames that can be decoded. `warn` hears of those that cannot.

    Raises:
        DamagedImage: There is no frame.
    """
    with _opened(path) as capture:
        cv2, header, failures, count, seconds = opencv(), _header(capture), 0, 0, 0.0
        for number in itertools.count():
            is_read, pixels = capture.read()
            if is_read:
                if failures:
                    warn(f"{path} is damaged: the {failures} frames before {number} are left out.")
                failures, count = 0, count + 1
                seconds = round(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 6)
                yield VideoFrame(number, seconds, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            elif (failures := failures + 1) > _MAX_BAD_FRAMES:  # the end fails in the same way
                break
    if count == 0:
        raise DamagedImage(f"{path} has no frame that can be decoded.")
    # Under a variable rate, the header's count is only the duration times the usual rate.
    if max(count, seconds * header.rate + 1) < header.frames - max(2, header.rate / 4):
        warn(f"{path} may be cut short: it gave {count:,} of about {header.frames:,} frames.")


class VideoWriter(contextlib.AbstractContextManager["VideoWriter"]):
    """Writes pictures into an MP4 file, at the size of the first."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate = path, rate
        self._writer: Any = None

    def add(self, picture: Image.Image) -> None:
        """Append a frame."""
        cv2 = opencv()
        if self._writer is None:
            self._size = [side + side % 2 for side in picture.size]  # as the codec needs
            # MPEG-4 part 2, since OpenCV's wheels have no H.264 encoder.
            codec, name = cv2.VideoWriter.fourcc(*"mp4v"), str(self._path.absolute())
            self._writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, self._rate, self._size)
        if not self._writer.isOpened():
            raise InputError(f"OpenCV cannot write {self._path.name}.")
        pixels = np.asarray(picture.resize(self._size))
        self._writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.release()
