"""`Prediction`, the detections of one image, and its conversion to COCO results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from detkit.config.schema import AttributeTable
from detkit.config.schema.attributes import FLAG_VALUES
from detkit.ops.masks import MaskPatch, MaskRuns, paste_mask
from detkit.structures import PIXEL_CENTRE, Category, Instances, MaskFragments, Size


class Masks(Sequence[Tensor]):
    """A lazy sequence of full-size boolean masks [H, W].

    Each is pasted when it is read, so no [N, H, W] tensor exists unless you stack them.
    """

    def __init__(
        self,
        grids: Tensor,
        boxes: Tensor,
        size: Size,
        fragments: Mapping[int, MaskFragments] | None = None,
    ) -> None:
        self._grids, self._boxes, self._size = grids, boxes, size
        self._fragments = dict(fragments or {})  # by row; they stand in for its grid

    def __len__(self) -> int:
        return len(self._grids)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...
    def __getitem__(self, index: int | slice) -> "Tensor | Masks":
        if isinstance(index, slice):
            rows, own = enumerate(range(len(self))[index]), self._fragments
            fragments = {new: own[old] for new, old in rows if old in own}
            return Masks(self._grids[index], self._boxes[index], self._size, fragments)
        return torch.from_numpy(self.patch(index).to_full(*self._size))

    def patch(self, index: int) -> MaskPatch:
        """Return the mask cropped to its box, as `pixels`, `top` and `left`."""
        if fragments := self._fragments.get(range(len(self))[index]):
            return MaskPatch.union(self._paste(fragments))
        return paste_mask(self._grids[index], self._boxes[index], *self._size)

    def _rle(self, index: int) -> dict[str, Any]:
        """Return the mask as COCO's RLE. A joined one is never pasted whole."""
        if fragments := self._fragments.get(index):
            runs = [patch.to_runs(self._size[0]) for patch in self._paste(fragments)]
            return MaskRuns.union(runs).to_rle(*self._size)
        return self.patch(index).to_rle(*self._size)

    def _paste(self, fragments: MaskFragments) -> list[MaskPatch]:
        return [paste_mask(mask, box, *self._size) for mask, box in zip(*fragments, strict=True)]

    def __repr__(self) -> str:
        return f"Masks({len(self)} of {self._size[0]} x {self._size[1]})"


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The N detections of one image: best first, on the CPU, and in the original image's pixels.

    Attributes:
        boxes: [N, 4], as x1, y1, x2, y2.
        scores: [N].
        labels: int64 [N], indices into the class table, from 0.
        names: The class name of each detection.
        masks: A sequence of N boolean [H, W], each pasted when read. None without a mask head.
        size: The image's height and width.
        keypoints: [N, K, 3], as x, y and score. None without a keypoint head.
        extras: The outputs [N, ...] of `model.extra_heads`, by name.
        attributes: `extras` as plain Python values, in one dict for each detection. An integer
            output that is named after an attribute gives that attribute's value, such as "red".
        has_mask: bool [N], false for a class that was trained on boxes alone; its mask is its box.
            None without a mask head.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    names: list[str]
    masks: Masks | None
    size: Size
    keypoints: Tensor | None = None
    extras: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    attributes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    has_mask: Tensor | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> "Prediction":
        """Filter by score.

        Args:
            score: The threshold.

        Returns:
            The detections that score above it.
        """
        count = int((self.scores > score).sum())
        fields = {k: v for k, v in vars(self).items() if k not in ("size", "extras")}
        kept = {name: value[:count] for name, value in fields.items() if value is not None}
        extras = {name: value[:count] for name, value in self.extras.items()}
        return dataclasses.replace(self, **kept, extras=extras)


def make_prediction(
    objects: Instances,
    classes: Sequence[Category],
    size: Size,
    table: AttributeTable | None = None,
) -> Prediction:
    """Return a runner's detections as a `Prediction` for an image of `size`.

    `classes` names the labels, and `table` the values of the attributes.
    """
    frames = objects.boxes if objects.mask_frames is None else objects.mask_frames
    masks = None if objects.masks is None else Masks(objects.masks, frames, size, objects.fragments)
    names = [classes[label].name for label in objects.labels.tolist()]
    columns = {k: _plain_values(v, (table or {}).get(k)) for k, v in objects.extras.items()}
    attributes = [{k: column[row] for k, column in columns.items()} for row in range(len(names))]
    fields = (objects.boxes, objects.scores, objects.labels, names, masks, size, objects.keypoints)
    return Prediction(*fields, dict(objects.extras), attributes)


def _plain_values(output: Tensor, value_names: list[str] | None) -> list[Any]:
    """Return an extra output [N, ...] as JSON values, with indices replaced by `value_names`."""
    if output.is_floating_point():
        values = output.numpy()
        shortest = values.astype(str).astype(float)  # 0.1, and not 0.10000000149
        return np.where(np.isfinite(values), shortest.astype(object), np.array(None)).tolist()
    if output.ndim > 1 or not value_names:
        return output.tolist()
    named = dict(enumerate([False, True] if value_names == FLAG_VALUES else value_names))
    return [named.get(index, index) for index in output.tolist()]


def to_results(
    found: Prediction, image_id: Any, category_ids: Sequence[Any]
) -> list[dict[str, Any]]:
    """Return `found` as COCO results, with RLE masks."""
    results = []
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for index, ((x1, y1, x2, y2), score, label) in enumerate(rows):
        bbox = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
        entry = {
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": bbox,
            "score": score,
        }
        if found.masks is not None:
            entry["segmentation"] = found.masks._rle(index)
        if found.keypoints is not None:
            entry["keypoints"] = _to_coco_keypoints(found.keypoints[index].tolist())
        if found.extras:
            entry["attributes"] = found.attributes[index]
        results.append(entry)
    return results


def _to_coco_keypoints(points: list[list[float]]) -> list[float]:
    """Return keypoints as COCO's flat list, with the score in place of the visibility.

    Zeros therefore mean "no such point", as they do in annotations.
    """
    rows = (
        (round(x - PIXEL_CENTRE, 3), round(y - PIXEL_CENTRE, 3), float(f"{score:.4g}"))
        if score
        else (0, 0, 0)
        for x, y, score in points
    )
    return [value for row in rows for value in row]
