"""Test images for the export check. No synthetic one has the size that the graph was traced at."""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw

from detkit.config.schema import PreprocessSettings, Settings
from detkit.images.bands import BandImage, LoadedImage
from detkit.images.decoding import open_image
from detkit.images.finding import find_images, with_frames
from detkit.images.windowed import crop, load
from detkit.structures import Size

log = logging.getLogger(__name__)

# The blank one comes first, to show that a loaded model still works after an empty result.
_BLANK_SIZE = (240, 320)
_SIZES = {"landscape": (357, 601), "upright": (703, 331), "tiny": (32, 32)}
_ATTEMPTS = 6
MAX_CHECKED_IMAGES = 16


def make_probes(
    fixed_size: Size | None,
    finds_something: Callable[[LoadedImage], bool],
    settings: PreprocessSettings | None = None,
) -> Iterator[tuple[str, LoadedImage]]:
    """Yield named synthetic images: a blank one, then a scene of each size.

    Two empty results agree trivially, so each size tries several scenes until the model detects
    something.
    """

    def as_input(picture: Image.Image) -> LoadedImage:
        if not (settings and settings.levels):
            return picture
        colours = [band % 3 for band in settings.band_indices]
        return BandImage(np.asarray(picture, np.float32)[:, :, colours] / 255)

    yield "blank", as_input(Image.new("RGB", (fixed_size or _BLANK_SIZE)[::-1]))
    rng = np.random.default_rng(0)
    for number, (name, size) in enumerate(_SIZES.items(), 1):
        for _ in range(_ATTEMPTS):
            scene = as_input(_draw_blobs(fixed_size or size, rng))
            if finds_something(scene):
                break
        yield f"scene {number}" if fixed_size else name, scene


def _draw_blobs(size: Size, rng: np.random.Generator) -> Image.Image:
    """Draw ellipses and polygons of many sizes on a smooth background, with noise to break ties."""
    extent = np.array(size[::-1])
    background = rng.integers(0, 96, (4, 4, 3)) + rng.choice([0, 160])
    image = Image.fromarray(background.astype(np.uint8)).resize(
        size[::-1], Image.Resampling.BICUBIC
    )
    draw = ImageDraw.Draw(image)
    for fraction in np.geomspace(0.3, 0.02, 14):
        centre, radii = rng.uniform(0, extent), fraction * min(size) * rng.uniform(0.6, 1.4, 2)
        colour = tuple((rng.integers(0, 160) + rng.integers(0, 96, 3)).tolist())
        if rng.random() < 0.6:
            draw.ellipse([*(centre - radii), *(centre + radii)], colour)
        else:
            draw.polygon((centre + radii * rng.uniform(-1.5, 1.5, (5, 2))).ravel().tolist(), colour)
    noise = rng.normal(0, 6, (*size, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def read_input_images(
    settings: Settings, fixed_size: Size | None, limit: int = MAX_CHECKED_IMAGES
) -> Iterator[tuple[str, LoadedImage]]:
    """Yield the names and pixels of an even sample of the `input` images, sized for the export."""
    if not settings.input:
        return
    root, files = find_images(settings.input)
    files = list(with_frames(files, settings.preprocess.pages))
    if len(files) > limit:
        log.info("The export uses %d of your %d images.", limit, len(files))
        files = [files[index * len(files) // limit] for index in range(limit)]
    for file in files:
        image = open_image(file, settings.preprocess)
        if side := settings.predict.tile_size:  # the export never gets more than one tile
            image = crop(image, (0, 0, min(side, image.width), min(side, image.height)))
        name = file.relative_to(root).as_posix()
        yield name, image.resize(fixed_size[::-1]) if fixed_size else load(image)
