"""What `input` names, as sources: single images, and sequences of frames that stay together."""

import collections
import contextlib
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from detkit.config.schema import Settings
from detkit.errors import InputError
from detkit.images.finding import find_images, with_frames
from detkit.images.parts import ImagePart
from detkit.images.video import VIDEO_SUFFIXES, is_video, read_frames, read_video_header
from detkit.utils.files import natural_order, stamp
from detkit.utils.threads import read_ahead

log = logging.getLogger(__name__)

_SLIDE_RATE = 5.0  # frames a second, for images that have no rate of their own


class Source(NamedTuple):
    """An image, a stack, a video, or under `predict.track` the images of a folder."""

    kind: Literal["image", "stack", "video", "folder"]
    path: Path
    images: tuple[Path, ...]  # in order; a video has none
    length: int  # in frames; for a video, only what its header says
    rate: float = _SLIDE_RATE

    @property
    def stamp(self) -> str:
        """A text that changes when its files do."""
        if self.kind != "folder":
            return stamp(self.path)
        stamps = [(image.name, stamp(image)) for image in self.images]
        return hashlib.sha256(ascii(stamps).encode()).hexdigest()


class Frame(NamedTuple):
    """An image, or one frame of a sequence."""

    source: Source
    position: int  # in the source, from 0
    path: Path  # as `ImagePart` writes it
    content: Any  # anything that `as_image` takes, or the error that reading it gave
    is_last: bool = False
    seconds: float | None = None

    @property
    def number(self) -> int | None:
        """Its position, if it is one of a sequence."""
        return None if self.source.kind == "image" else self.position


def find_files(text: str, skip: Collection[Path] = ()) -> tuple[Path, list[Path]]:
    """Do as `find_images` does, for videos too."""
    return find_images(text, skip, VIDEO_SUFFIXES)


def make_sources(files: list[Path], settings: Settings) -> list[Source]:
    """Return the sources that `files` make up, in their order."""
    sources, folders = [], collections.defaultdict[Path, list[Path]](list)
    for file in files:
        images = () if is_video(file) else tuple(with_frames([file], settings.preprocess.pages))
        if not images:
            sources.append(Source("video", file, (), 1))
            with contextlib.suppress(InputError):  # reported when it is read
                sources[-1] = Source("video", file, (), *read_video_header(file))
        elif len(images) > 1:
            sources.append(Source("stack", file, images, len(images)))
        elif settings.predict.track:
            folders[file.parent].append(file)
        else:
            sources.append(Source("image", file, images, 1))
    for folder, members in folders.items():
        ordered = tuple(sorted(members, key=lambda file: natural_order(file.name)))
        sources.append(Source("folder", folder, ordered, len(ordered)))
    return sources


def frames_of(source: Source) -> Iterator[Frame]:
    """Yield a source's frames. Only those of a video are decoded here, one ahead."""
    if source.kind != "video":
        for position, path in enumerate(source.images):
            yield Frame(source, position, path, path, position == source.length - 1)
        return
    decoded = read_ahead(read_frames(source.path, lambda text: log.warning("%s", text)))
    try:
        for own, following in itertools.pairwise(itertools.chain(decoded, [None])):
            assert own is not None
            path = Path(str(ImagePart(source.path, own.number)))
            yield Frame(source, own.number, path, own.pixels, following is None, own.seconds)
    except InputError as error:
        yield Frame(source, 0, source.path, error, True)
