"""`Crop`: a small picture of one object with its surroundings, for pages that show hundreds."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from detkit.config.schema import PreprocessSettings
from detkit.data.editing import Rle
from detkit.data.split import Split
from detkit.evaluation.evaluator import read_labelled_image
from detkit.images.windowed import AnyImage
from detkit.inference.drawing import Color
from detkit.ops.masks import MaskPatch
from detkit.reports.page import embed
from detkit.reports.pictures import Viewport

SIDE = 240
_CONTEXT, _FEWEST_PIXELS = 1.8, 48  # a crop's side: times the object's, and at least
_LABEL, _PROPOSAL, _NEIGHBOUR = (255, 214, 10), (0, 229, 255), (255, 255, 255, 130)


def image_reader(preprocess: PreprocessSettings) -> Callable[[Split, int], AnyImage]:
    """Return a function that reads a split's image, once if its crops are made in a row."""
    return functools.lru_cache(1)(functools.partial(read_labelled_image, settings=preprocess))


class Crop(Viewport):
    """The surroundings of `box` in `image`, which is the split's image `index`.

    Each method returns a data URL. The labels but for the object `subject` are faint boxes.
    """

    def __init__(
        self, split: Split, index: int, image: AnyImage, box: np.ndarray, subject: int | None
    ) -> None:
        limits = np.array(image.size)
        sides = np.minimum(limits, max(_FEWEST_PIXELS, int(_CONTEXT * (box[2:] - box[:2]).max())))
        corner = ((box[:2] + box[2:] - sides) / 2).clip(0, limits - sides).astype(int)
        super().__init__(split, index, tuple(np.r_[corner, corner + sides].tolist()), SIDE)
        self._image, self._subject = self._resample(image), subject
        others = split.objects[(own := split.indices_of(index))[own != subject]]
        draw = ImageDraw.Draw(self._image, "RGBA")
        for other in filter(self._shows, split.corners(others)):
            draw.rectangle(((other - self._origin) * self._scale).tolist(), outline=_NEIGHBOUR)

    def plain(self) -> str:
        """Draw nothing more."""
        return embed(self._image)

    def with_label(self) -> str:
        """Draw the subject's box and mask."""
        own = self._split.objects[self._subject]
        mask = self._labelled_mask(int(own["row"])) if own["has_mask"] else None
        return self._drawn(self._split.corners(own[None])[0], mask, _LABEL)

    def with_proposal(self, box: np.ndarray, mask: Rle | None) -> str:
        """Draw a model's box and mask."""
        return self._drawn(box, self._predicted_mask(mask) if mask else None, _PROPOSAL)

    def _drawn(self, box: np.ndarray, mask: MaskPatch | None, color: Color) -> str:
        picture = self._image.copy()
        if mask is not None:  # an outline, as a fill would hide what is to be judged
            inside = Image.fromarray(mask.to_full(*self._size) * np.uint8(255))
            picture.paste(color, mask=inside.filter(ImageFilter.FIND_EDGES))
            picture.paste(color, mask=inside.point(lambda value: value // 8))
        corners = ((box - self._origin) * self._scale).tolist()
        ImageDraw.Draw(picture).rectangle(corners, outline=color, width=2)
        return embed(picture)
