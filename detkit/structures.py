"""What the parts of detkit hand to each other.

Batches are padded tensors with validity masks. Boxes are x1, y1, x2, y2 in the pixels of the
resized image. B counts images, and labels index the class table from 0.
"""

from typing import NamedTuple

from torch import Tensor

# The side of an object's box-local mask: twice the mask head's output, so that a RoI that covers
# half of the object still finds a value for each of its pixels.
MASK_SIDE = 56

# COCO's files give a keypoint as a pixel's index. That pixel's centre lies this much further on.
PIXEL_CENTRE = 0.5
Size = tuple[int, int]


class Category(NamedTuple):
    """A row of the class table."""

    id: int | None  # the data set's own, used in files; None if a file does not list the class
    name: str


class FeatureSpec(NamedTuple):
    channels: int
    stride: int


class Images(NamedTuple):
    pixels: Tensor  # uint8 RGB [B, 3, H, W], padded at the bottom and right
    sizes: Tensor  # int64 [B, 2]: height and width before padding


class Targets(NamedTuple):
    """G is at least 1. Rows that are not valid may hold anything."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # int64 [B, G]
    valid: Tensor  # bool [B, G]
    masks: Tensor | None = None  # uint8 [B, G, M, M]: how much of each cell of the box is covered
    has_mask: Tensor | None = None  # bool [B, G]; None means that every object has one
    crowds: Tensor | None = None  # [B, R, 4], padded with zeros: regions that are not background
    keypoints: Tensor | None = None  # [B, G, K, 3]: x, y, and above 0 if the point is labelled


class Proposals(NamedTuple):
    boxes: Tensor  # [B, P, 4]
    valid: Tensor  # bool [B, P]


class Foreground(NamedTuple):
    """The sampled RoIs that lie on an object."""

    boxes: Tensor  # [B, F, 4]
    objects: Tensor  # int64 [B, F]: rows of the targets
    valid: Tensor  # bool [B, F]
    budgeted: Tensor | None = None  # int64 [R]: under a row budget, the flat rows that train


class Detections(NamedTuple):
    """Best first. Rows that are not valid come last and hold zeros."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # int64 [B, D]
    valid: Tensor  # bool [B, D]
    masks: Tensor | None = None  # [B, D, 28, 28]: probabilities inside each box
    keypoints: Tensor | None = None  # [B, D, K, 3]: x, y and score; zeros if the class lacks it


class Instances(NamedTuple):
    """The detections of one image, on the CPU, without padding and in the original's pixels."""

    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N]
    labels: Tensor  # int64 [N]
    masks: Tensor | None = None  # [N, M, M]: probabilities inside each box
    mask_frames: Tensor | None = None  # [N, 4]: what the masks span, if that is not their boxes
    keypoints: Tensor | None = None  # [N, K, 3]: x, y and score

    def select(self, rows: Tensor) -> "Instances":
        return Instances(*(None if field is None else field[rows] for field in self))  # type: ignore[arg-type]
