"""The names of the files that `predict` writes."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from detkit.images.parts import ImagePart
from detkit.inference.sources import Frame, Source

COCO_FILE, CSV_FILE, COUNTS_FILE = "predictions.json", "predictions.csv", "counts.csv"
# Each takes a stem.
PICTURE, VIDEO = "pictures/{}.jpg", "videos/{}.mp4"
GEOJSON, LABEL_IMAGE = "geojson/{}.geojson", "label_images/{}.tif"
DESCRIPTION = "Model-labelled by "

_MAX_STEM_BYTES = 255 - len(".geojson")  # a name's limit in most file systems


def unique_stems(images: Iterable[Path], taken: set[str] | None = None) -> Iterator[Path]:
    """Yield a different path without a suffix for each relative path, and add it to `taken`."""
    taken = set() if taken is None else taken
    for image in images:
        part = ImagePart.parse(image)
        frame = "" if part.frame is None else f"_frame{part.frame}"
        stem = _free_stem(part.path.parent, part.path.stem + frame, part.path.suffix, taken)
        taken.add(str(stem).casefold())
        yield stem


def _free_stem(folder: Path, stem: str, suffix: str, taken: set[str]) -> Path:
    for ending in itertools.chain(["", f"_{suffix[1:]}"], map("_{}".format, itertools.count(2))):
        while len(os.fsencode(stem + ending)) > _MAX_STEM_BYTES:
            stem = stem[:-1]
        if str(path := folder / (stem + ending)).casefold() not in taken:
            return path
    raise AssertionError


class Names:
    """Names each image under `root`, and the files that are made of it."""

    def __init__(self, root: Path, sources: Sequence[Source]) -> None:
        self.root, self._taken = root, set[str]()
        paths = [image for source in sources for image in source.images]
        paths += [source.path for source in sources if source.kind != "image"]
        whole = Path(root.resolve().name or "frames")
        relative = (whole if path == root else path.relative_to(root) for path in paths)
        self._stems = dict(zip(paths, map(str, unique_stems(relative, self._taken)), strict=True))

    def name(self, path: Path) -> str:
        """Return what tables call an image, a frame or a source."""
        return path.relative_to(self.root).as_posix()

    def stem(self, path: Path) -> str:
        """Return the relative path, without a suffix, for the files of an image or a source."""
        return self._stems[path]

    def frame_stem(self, frame: Frame) -> str:
        """Do as `stem` does, for a frame of a video too."""
        if frame.source.kind != "video":
            return self._stems[frame.path]
        video = Path(self._stems[frame.source.path])
        name = f"{video.name}_frame{frame.position:06}"
        if len(os.fsencode(name)) > _MAX_STEM_BYTES:  # cutting it would lose the number
            video, name = video / "_", f"frame{frame.position:06}"
        return str(_free_stem(video.parent, name, frame.source.path.suffix, self._taken))
