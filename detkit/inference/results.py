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

Rows = slice | Tensor | np.ndarray | list[int] | list[bool]


def _pick(count: int, index: int | Rows) -> Tensor:
    """Return the numbers of the rows that `index` picks of `count`, as NumPy would."""
    rows = np.arange(count)[index.cpu().numpy() if isinstance(index, Tensor) else index]
    return torch.from_numpy(np.array(rows))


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
    def __getitem__(self, index: Rows) -> "Masks": ...
    def __getitem__(self, index: int | Rows) -> "Tensor | Masks":
        rows, own = _pick(len(self), index), self._fragments
        if rows.ndim == 0:
            return torch.from_numpy(self.patch(int(rows)).to_full(*self._size))
        fragments = {new: own[old] for new, old in enumerate(rows.tolist()) if old in own}
        return Masks(self._grids[rows], self._boxes[rows], self._size, fragments)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        stacked = np.zeros((len(self), *self._size), dtype or bool)
        for row in range(len(self)):
            stacked[row] = self.patch(row).to_full(*self._size)
        return stacked

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Paste the masks for a torch function: a list for `stack` and `cat`, else [N, H, W]."""
        if not any(isinstance(value, cls) for value in args):
            return NotImplemented
        stacks = (torch.from_numpy(np.asarray(v)) if isinstance(v, cls) else v for v in args)
        first, *rest = stacks
        first = list(first) if function in (torch.stack, torch.cat) else first
        return function(first, *rest, **(kwargs or {}))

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

    def __getitem__(self, rows: int | Rows) -> "Prediction":
        """Select detections.

        Args:
            rows: An index, a slice, indices or a boolean mask.

        Returns:
            Those detections.
        """
        picked = _pick(len(self), rows).reshape(-1)
        kept: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Masks):
                kept[name] = value[picked]
            elif isinstance(value, list) and value:
                kept[name] = [value[row] for row in picked.tolist()]
        extras = {name: value[picked] for name, value in self.extras.items()}
        return dataclasses.replace(self, **kept, extras=extras)

    def above(self, score: float) -> "Prediction":
        """Filter by score.

        Args:
            score: The threshold.

        Returns:
            The detections that score above it.
        """
        return self[self.scores > score]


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
