"""What a model sees in one labelled image, as rows of numbers: for labels, and for detections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.inference.probing import Opinions, Probe
from detkit.inference.tta import fuse
from detkit.labelling.decoys import SPURIOUS, Claims
from detkit.ops import nms
from detkit.ops.boxes import box_area, box_intersection, box_iou
from detkit.structures import Instances

MATCH_IOU = 0.5

_SUPPORT_IOUS = (0.1, 0.3, 0.5, 0.7, 0.85)
_EDGE_PIXELS = 2
_LOWEST = 1e-7  # of a probability whose logarithm is taken


class Verdicts(NamedTuple):
    """The model's view of N claims."""

    features: Tensor  # [N, F]
    boxes: Tensor  # [N, 4]: where it would put each
    scores: Tensor  # the probability of each one's class there
    rivals: Tensor  # the likeliest of the other classes


def _max(values: Tensor, dim: int = -1) -> Tensor:
    """Return the maximum of non-negative `values`, which is 0 if there are none."""
    return F.pad(values.movedim(dim, -1), (0, 1)).amax(-1)


def _iou(first: Tensor, second: Tensor) -> Tensor:
    return box_iou(first, second).nan_to_num(0)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU [...] of each of `first` [..., 4] with its own of `second`."""
    return _iou(first[..., None, :], second[..., None, :])[..., 0, 0]


def describe_shapes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Return [N, 2]: the logarithms of each box's share of the image, and of its aspect ratio."""
    width, height = ((boxes[:, 2:] - boxes[:, :2]).clamp(min=0.1)).log().T
    return torch.stack([width + height - torch.tensor(size).log().sum(), width - height], 1)


class Evidence:
    """The `views` of an image of `size` (width, height), of which the first is plain.

    `known` [K] marks the model's classes that the data has too.
    """

    def __init__(self, views: Sequence[Probe], size: tuple[int, int], known: Tensor) -> None:
        self._views, self._size, self._known = views, size, known
        detected = [view.detect() for view in views]
        self._by_view = [found.select(known[found.labels]) for found, _ in detected]
        self._proposals = [_likeliest(own) for _, own in detected]
        fused = fuse(self._by_view)
        self.detections = fused.select(nms(fused.boxes, fused.scores, MATCH_IOU))

    def judge(self, claims: Claims, labelled: Tensor) -> Verdicts:
        """Weigh `claims`, in an image whose labels have the boxes `labelled` [M, 4]."""
        rows, columns = torch.arange(len(claims.boxes)), list[Tensor]()
        # How sure any proposal is of an object that overlaps the claim by more than each IoU.
        overlaps = [(_iou(claims.boxes, boxes), own.sum(1)) for own, boxes in self._proposals]
        for least in _SUPPORT_IOUS:
            support = torch.stack([_max((iou > least) * sure) for iou, sure in overlaps])
            columns.append(support.logit(1e-4).mean(0))

        as_they_are, opinions = zip(
            *(view.judge(claims.boxes) for view in self._views), strict=True
        )
        is_rival = self._known & (claims.labels[:, None] != torch.arange(len(self._known)))
        votes = torch.zeros(is_rival.shape)
        for probabilities in (as_they_are, [own.probabilities for own in opinions]):
            stacked = torch.stack(list(probabilities))  # [V, N, K]
            logs = (stacked + _LOWEST).log().mean(0)
            own, rivals = logs[rows, claims.labels], torch.where(is_rival, logs, -16)
            columns += [own, rivals.amax(1) - own, (stacked.sum(2) + _LOWEST).log().mean(0)]
            votes += torch.where(is_rival, logs, -torch.inf)

        corrected = torch.stack([own.boxes[rows, claims.labels] for own in opinions])  # [V, N, 4]
        mean = corrected.mean(0)
        is_own = claims.owners[:, None] == torch.arange(len(labelled))
        is_other = ~is_own | (claims.kinds == SPURIOUS)[:, None]
        columns += [
            paired_iou(mean, claims.boxes),
            paired_iou(corrected, mean).mean(0),
            (box_area(mean) / box_area(claims.boxes)).clamp(1e-2, 1e2).log(),
            _max(_iou(mean, labelled) * is_other),  # the object there may be another label's
        ]
        return Verdicts(torch.stack(columns, 1), mean, own.exp(), votes.argmax(1))

    def describe_detections(self, labelled: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the detections' features [D, F], and which of them have a label.

        A detection's own label is hidden from its features, so that it looks like a missing one.
        """
        boxes, scores, classes = self.detections[:3]
        iou, shared = _iou(boxes, labelled), box_intersection(boxes, labelled)  # [D, M]
        is_own = (iou >= MATCH_IOU) & (iou == _max(iou)[:, None]) & (iou == _max(iou, 0))
        is_alike = ~is_own & (classes[:, None] == labels)
        agreement = [
            _max(_iou(boxes, own.boxes) * (classes[:, None] == own.labels)) for own in self._by_view
        ]
        overlaps = [(_iou(boxes, own), sure[:, classes].T) for sure, own in self._proposals]
        weakest = torch.stack([_max((own > 0.6) * sure) for own, sure in overlaps]).amin(0)
        votes = torch.stack([((own > 0.7) * sure).sum(1) for own, sure in overlaps]).mean(0)
        margins = torch.cat([boxes[:, :2], torch.tensor(self._size) - boxes[:, 2:]], 1)
        columns = [
            scores.logit(1e-4),
            weakest.logit(1e-4),
            votes.log1p(),
            torch.stack(agreement).mean(0),
            _max(iou * ~is_own),
            _max(shared / box_area(boxes)[:, None] * is_alike),  # it may be a part of an object
            _max(shared / box_area(labelled) * is_alike),  # or a group of them
            (margins < _EDGE_PIXELS).any(1).float(),
            describe_shapes(boxes, self._size)[:, 0],
        ]
        return torch.stack(columns, 1), is_own.any(1)

    def snapped(self, boxes: Tensor) -> Tensor:
        """Replace each of `boxes` with the detection that matches it, as that is more exact."""
        found: Instances = self.detections
        if len(found.boxes) == 0:
            return boxes
        iou, nearest = _iou(boxes, found.boxes).max(1)
        return torch.where((iou > 0.6)[:, None], found.boxes[nearest], boxes)


def _likeliest(proposals: Opinions) -> tuple[Tensor, Tensor]:
    """Return the proposals' probabilities [P, K], and their boxes [P, 4] as the likeliest class."""
    probabilities, boxes = proposals
    return probabilities, boxes[torch.arange(len(boxes)), probabilities.argmax(1)]
