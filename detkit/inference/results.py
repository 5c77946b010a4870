"""What a model found in one image."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from detkit.ops.masks import MaskPatch, paste_mask
from detkit.structures import PIXEL_CENTRE, Category, Instances, Size


class Masks(Sequence[Tensor]):
    """Pastes a boolean [H, W] on each access, so that no [N, H, W] exists unless you stack them."""

    def __init__(self, grids: Tensor, boxes: Tensor, size: Size) -> None:
        self._grids, self._boxes, self._size = grids, boxes, size

    def __len__(self) -> int:
        return len(self._grids)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...
    def __getitem__(self, index: int | slice) -> "Tensor | Masks":
        if isinstance(index, slice):
            return Masks(self._grids[index], self._boxes[index], self._size)
        return torch.from_numpy(self.patch(index).to_full(*self._size))

    def patch(self, index: int) -> MaskPatch:
        """The mask inside its box alone: `pixels`, `top` and `left`."""
        return paste_mask(self._grids[index], self._boxes[index], *self._size)

    def __repr__(self) -> str:
        return f"Masks({len(self)} of {self._size[0]} x {self._size[1]})"


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """Best first, on the CPU, and in the pixels of the original image."""

    boxes: Tensor  # [N, 4]: x1, y1, x2, y2
    scores: Tensor  # [N]
    labels: Tensor  # int64 [N]: rows of the class table, from 0
    names: list[str]
    masks: Masks | None  # None for a model without a mask head
    size: Size  # the image's height and width
    keypoints: Tensor | None = None  # [N, K, 3]: x, y and score; None without a keypoint head

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> "Prediction":
        """With only the detections that score above `score`."""
        count = int((self.scores > score).sum())
        fields = {name: value for name, value in vars(self).items() if name != "size"}
        cut = {name: value[:count] for name, value in fields.items() if value is not None}
        return dataclasses.replace(self, **cut)


def make_prediction(objects: Instances, classes: Sequence[Category], size: Size) -> Prediction:
    frames = objects.boxes if objects.mask_frames is None else objects.mask_frames
    masks = None if objects.masks is None else Masks(objects.masks, frames, size)
    names = [classes[label].name for label in objects.labels.tolist()]
    return Prediction(
        objects.boxes, objects.scores, objects.labels, names, masks, size, objects.keypoints
    )


def to_results(
    found: Prediction, image_id: Any, category_ids: Sequence[Any]
) -> list[dict[str, Any]]:
    """COCO results, with masks as run lengths."""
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
            entry["segmentation"] = found.masks.patch(index).to_rle(*found.size)
        if found.keypoints is not None:
            entry["keypoints"] = _as_written(found.keypoints[index].tolist())
        results.append(entry)
    return results


def _as_written(points: list[list[float]]) -> list[float]:
    """A score stands where labels have the visibility, so zeros mean "no such point" in both."""
    rows = (
        (round(x - PIXEL_CENTRE, 3), round(y - PIXEL_CENTRE, 3), float(f"{score:.4g}"))
        if score
        else (0, 0, 0)
        for x, y, score in points
    )
    return [value for row in rows for value in row]
