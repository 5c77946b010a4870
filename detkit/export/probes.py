"""Made-up images for the check. None has the size that the graph was traced with."""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw

from detkit.preprocess import Size

# The blank one comes first, to show that a loaded model recovers from finding nothing.
_BLANK = (240, 320)
_SIZES = {"landscape": (357, 601), "upright": (703, 331), "tiny": (32, 32)}
_ATTEMPTS = 6


def make_probes(
    fixed_size: Size | None, finds_something: Callable[[Image.Image], bool]
) -> Iterator[tuple[str, Image.Image]]:
    """Two empty answers prove little, so each size tries scenes until the model sees something."""
    yield "blank", Image.new("RGB", (fixed_size or _BLANK)[::-1])
    rng = np.random.default_rng(0)
    for number, (name, size) in enumerate(_SIZES.items(), 1):
        for _ in range(_ATTEMPTS):
            scene = _draw_blobs(fixed_size or size, rng)
            if finds_something(scene):
                break
        yield f"scene {number}" if fixed_size else name, scene


def _draw_blobs(size: Size, rng: np.random.Generator) -> Image.Image:
    """Ellipses and polygons of many sizes on clouds, under a grain that breaks ties."""
    extent = np.array(size[::-1])
    clouds = rng.integers(0, 96, (4, 4, 3)) + rng.choice([0, 160])
    image = Image.fromarray(clouds.astype(np.uint8)).resize(size[::-1], Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for share in np.geomspace(0.3, 0.02, 14):
        centre, radii = rng.uniform(0, extent), share * min(size) * rng.uniform(0.6, 1.4, 2)
        colour = tuple((rng.integers(0, 160) + rng.integers(0, 96, 3)).tolist())
        if rng.random() < 0.6:
            draw.ellipse([*(centre - radii), *(centre + radii)], colour)
        else:
            draw.polygon((centre + radii * rng.uniform(-1.5, 1.5, (5, 2))).ravel().tolist(), colour)
    grain = rng.normal(0, 6, (*size, 3))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))
