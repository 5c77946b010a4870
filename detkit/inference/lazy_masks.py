"""`Masks`: a prediction's masks, which are pasted into the image only when they are read."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from detkit.ops.masks import MaskPatch, MaskRuns, paste_mask
from detkit.structures import MaskFragments, Size

Rows = slice | Tensor | np.ndarray | list[int] | list[bool]


def pick_rows(count: int, index: int | Rows) -> Tensor:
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
        self._runs: dict[int, MaskRuns] = {}

    def __len__(self) -> int:
        return len(self._grids)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: Rows) -> "Masks": ...
    def __getitem__(self, index: int | Rows) -> "Tensor | Masks":
        rows, own = pick_rows(len(self), index), self._fragments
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

    def runs(self, index: int) -> MaskRuns:
        """Return the mask's runs. One that is joined from tiles is never pasted whole."""
        if (index := range(len(self))[index]) not in self._runs:
            fragments = self._fragments.get(index)
            patches = self._paste(fragments) if fragments else [self.patch(index)]
            self._runs[index] = MaskRuns.union([own.to_runs(self._size[0]) for own in patches])
        return self._runs[index]

    def _paste(self, fragments: MaskFragments) -> list[MaskPatch]:
        return [paste_mask(mask, box, *self._size) for mask, box in zip(*fragments, strict=True)]

    def __repr__(self) -> str:
        return f"Masks({len(self)} of {self._size[0]} x {self._size[1]})"
