"""The named tuples of tensors that the parts of detkit hand to each other.

Batches are padded tensors with validity masks. Boxes are x1, y1, x2, y2 in the pixels of the
resized image. B counts images, and labels index the class table from 0.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

# The side of an object's box-local mask: twice the mask head's output, so that a RoI that covers
# half of the object still finds a value for each of its pixels.
MASK_SIDE = 56
# How far `MaskPoints` reach beyond each side of their object's box, as a share of that box.
POINT_MARGIN = 0.125
# COCO's files give a keypoint as a pixel's index. That pixel's centre lies this much further on.
PIXEL_CENTRE = 0.5
# Goes before the name of an extra head's output wherever it stands beside detkit's own.
EXTRA_PREFIX = "extra_"
# The outputs of an exported file that fine masks are drawn from.
FINE_MASK_OUTPUTS = ("mask_coefficients", "mask_bases", "mask_scale")

BatchPart = TypeVar("BatchPart", "Images", "Targets", "MaskPoints")
Size = tuple[int, int]  # height and width


class Category(NamedTuple):
    """A row of the class table."""

    id: int | None  # the data set's own, used in files; None if a file does not list the class
    name: str


class FeatureSpec(NamedTuple):
    """The description of a feature map, which the builder hands to a neck or a head.

    Attributes:
        channels: Its number of channels.
        stride: The pixels of the resized image for each of its cells, along one side.
    """

    channels: int
    stride: int


class Images(NamedTuple):
    """A padded batch of resized images.

    Attributes:
        pixels: uint8 RGB [B, 3, H, W], padded at the bottom and right. Under
            `preprocess.levels`, float32 [B, C, H, W] from 0 to 1.
        sizes: int64 [B, 2], the height and width before padding.
    """

    pixels: Tensor
    sizes: Tensor

    def to(self, device: str | torch.device) -> "Images":
        """Move the batch.

        Args:
            device: Where to. From pinned memory, the copy runs in the background.

        Returns:
            The batch on `device`.
        """
        return Images(*_moved(self, device))


class Targets(NamedTuple):
    """The ground truth of a batch, padded to G objects an image. `make_batch` builds one.

    G is at least 1. Rows that are not valid may hold anything.

    Attributes:
        boxes: [B, G, 4], as x1, y1, x2, y2 in the resized image.
        labels: int64 [B, G], from 0. The background has no label.
        valid: bool [B, G], false for padding.
        masks: uint8 [B, G, M, M], how much of each cell of the box is covered, from 0 to 255.
        has_mask: bool [B, G]. None means that every object has one.
        crowds: [B, R, 4], regions that are neither object nor background, padded with zeros.
        keypoints: [B, G, K, 3], as x, y, and above 0 if the point is labelled.
        attributes: [B, G, A], for each of `model.attributes` the number, or the index of the
            value. NaN if it is not labelled.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor | None = None
    has_mask: Tensor | None = None
    crowds: Tensor | None = None
    keypoints: Tensor | None = None
    attributes: Tensor | None = None

    def to(self, device: str | torch.device) -> "Targets":
        """Move the batch.

        Args:
            device: Where to. From pinned memory, the copy runs in the background.

        Returns:
            The batch on `device`.
        """
        return Targets(*_moved(self, device))


class MaskPoints(NamedTuple):
    """The points at which fine masks are trained, for S objects of each image."""

    objects: Tensor  # int64 [B, S]: rows of the targets, or -1
    # [B, S, P, 4]: x and y from 0 to 1 across the object's box, whether the object is there, and
    # the share of the box's area that the point stands for
    points: Tensor

    def to(self, device: str | torch.device) -> "MaskPoints":
        return MaskPoints(*_moved(self, device))


def _moved(fields: Sequence[Tensor | None], device: str | torch.device) -> list[Any]:
    # A copy to the CPU must wait, or its values could be read before they arrive.
    waits = torch.device(device).type == "cpu"
    return [None if own is None else own.to(device, non_blocking=not waits) for own in fields]


class Proposals(NamedTuple):
    """The RPN's boxes for a batch, best first."""

    boxes: Tensor  # [B, P, 4]
    valid: Tensor  # bool [B, P]


class Foreground(NamedTuple):
    """The sampled RoIs that are matched to an object."""

    boxes: Tensor  # [B, F, 4]
    objects: Tensor  # int64 [B, F]: rows of the targets
    valid: Tensor  # bool [B, F]
    budgeted: Tensor | None = None  # int64 [R]: under a row budget, the flat rows that train


class FineMasks(NamedTuple):
    """The masks of `model.mask_head.detail`, before they are drawn.

    Stretch a detection's coefficients over its box. A pixel's logit is then the first coefficient,
    plus each further one times its basis.
    """

    coefficients: Tensor  # [B, D, 1 + K, M, M]
    bases: Tensor  # [B, K, H, W], in the pixels of the resized image


class _DetectionFields(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor | None = None
    keypoints: Tensor | None = None


class Detections(_DetectionFields):
    """The detections of a batch, best first. Rows that are not valid come last and hold zeros.

    Attributes:
        boxes: [B, D, 4], as x1, y1, x2, y2 in the resized image.
        scores: [B, D].
        labels: int64 [B, D], from 0.
        valid: bool [B, D], false for padding.
        masks: [B, D, 28, 28], probabilities inside each box. None without a mask head.
        keypoints: [B, D, K, 3], as x, y and score; zeros for a point that the class lacks. None
            without a keypoint head.
        extras: The outputs [B, D, ...] of `model.extra_heads`, by name.
        fine_masks: Under `model.mask_head.detail`, what `Predictor` draws the masks from.
    """

    # Not fields, so that programs which unpack the six fields keep working.
    extras: Mapping[str, Tensor] = MappingProxyType({})
    fine_masks: FineMasks | None = None

    def _replace(self, **changes: Any) -> "Detections":
        extras = changes.pop("extras", self.extras)
        fine_masks = changes.pop("fine_masks", self.fine_masks)
        replaced = Detections(**(self._asdict() | changes))
        if extras:
            replaced.extras = extras
        if fine_masks is not None:
            replaced.fine_masks = fine_masks
        return replaced


class MaskFragments(NamedTuple):
    """A mask as the union of F parts: a fine mask has one, and one more for each further tile."""

    masks: Sequence[Tensor]  # each [h, w]: probabilities inside its box
    boxes: Tensor  # [F, 4]


class Instances(NamedTuple):
    """The detections of one image, on the CPU, without padding and in the original's pixels."""

    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N]
    labels: Tensor  # int64 [N]
    masks: Tensor | None = None  # [N, M, M]: probabilities inside each box
    mask_frames: Tensor | None = None  # [N, 4]: what the masks span, if that is not their boxes
    keypoints: Tensor | None = None  # [N, K, 3]: x, y and score
    extras: Mapping[str, Tensor] = MappingProxyType({})  # [N, ...]: the extra heads' outputs
    # By row: fine masks, and those of joined objects. Such a row of `masks` is only a preview.
    fragments: Mapping[int, MaskFragments] = MappingProxyType({})

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Tensor]) -> "Instances":
        """Undo `named_outputs`."""
        own = {k: v for k, v in outputs.items() if not k.startswith(EXTRA_PREFIX)}
        extras = {k.removeprefix(EXTRA_PREFIX): v for k, v in outputs.items() if k not in own}
        return cls(**own, extras=extras, fragments={})

    @classmethod
    def concatenate(cls, parts: Sequence["Instances"]) -> "Instances":
        """Join the rows of `parts`, which have the same outputs."""
        outputs = [named_outputs(part) for part in parts]
        joined = cls.from_outputs({k: torch.cat([own[k] for own in outputs]) for k in outputs[0]})
        fragments: dict[int, MaskFragments] = {}
        first = 0
        for part in parts:
            fragments |= {first + row: own for row, own in part.fragments.items()}
            first += len(part.boxes)
        return joined._replace(fragments=fragments)

    def select(self, rows: Tensor) -> "Instances":
        """Return the detections that `rows`, indices or a mask, picks."""
        picked = self.from_outputs({k: v[rows] for k, v in named_outputs(self).items()})
        if not self.fragments:
            return picked
        old_rows = enumerate(torch.arange(len(self.boxes))[rows].tolist())
        fragments = {new: self.fragments[old] for new, old in old_rows if old in self.fragments}
        return picked._replace(fragments=fragments)


def named_outputs(found: Detections | Instances) -> dict[str, Tensor]:
    """Return every tensor of `found` by name, with those of the extra heads last."""
    own = {name: value for name, value in found._asdict().items() if isinstance(value, Tensor)}
    return own | {EXTRA_PREFIX + name: value for name, value in found.extras.items()}
