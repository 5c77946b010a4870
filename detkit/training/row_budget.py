"""The row budget: how many RoIs the mask and keypoint heads run on in a forward pass.

Counting a batch's foreground would make the host wait for the device, and running on every row
that could be foreground wastes a fifth of the step. So the budget follows the counts of earlier
steps, which are read along with the losses.
"""

import collections
import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.config.schema import Settings
from detkit.utils.distributed import ProcessGroup

log = logging.getLogger(__name__)

MIN_STEPS = 40  # before the budget first shrinks
_HISTORY_STEPS = 200
_HEADROOM = 1.15
_LEVELS = 8  # few, because each new size costs a search for kernels
_WARNING_SHARE = 0.01


class RowBudget:
    """Sets the row budget: room for every possible foreground RoI, then the recent peak."""

    def __init__(self, settings: Settings) -> None:
        head = settings.model.box_head
        self._rows_per_image = max(1, int(head.samples * head.positive_fraction))
        self._adapts = settings.train.foreground_rows == "auto"
        self._peaks: collections.deque[int] = collections.deque(maxlen=_HISTORY_STEPS)
        self._target = math.inf
        self._unread: list[tuple[Tensor, int]] = []
        self._total = self._dropped = 0

    def rows(self, images: int) -> int:
        """Return the budget for a forward pass of that many images."""
        capacity = images * self._rows_per_image
        step = math.ceil(capacity / _LEVELS)
        return min(capacity, step * max(1, math.ceil(min(self._target, capacity) / step)))

    def record(self, counts: Sequence[Tensor], rows: int) -> None:
        """Keep the foreground counts of one step's passes, which are still on the device."""
        self._unread.append((torch.stack(list(counts)), rows))

    def read(self, group: ProcessGroup) -> list[dict[str, int]]:
        """Adapt to the steps since the last call, and return their counts over all processes."""
        unread, self._unread = self._unread, []
        local = torch.stack([counts for counts, _ in unread]).cpu()
        steps = []
        for counts, (_, rows) in zip(
            torch.cat(group.all_gather(local), dim=1), unread, strict=True
        ):
            total, dropped = int(counts.sum()), int((counts - rows).clamp(min=0).sum())
            steps.append({"foreground_rois": total, "foreground_rois_dropped": dropped})
            self._total, self._dropped = self._total + total, self._dropped + dropped
            self.adapt(int(counts.max()))
        return steps

    def adapt(self, peak: int) -> None:
        """Update the budget from the largest foreground count among one step's passes."""
        self._peaks.append(peak)
        if self._adapts and len(self._peaks) >= MIN_STEPS:
            self._target = _HEADROOM * max(self._peaks)

    def log_dropped(self) -> None:
        """Log how many RoIs were left out since the last call, if any were."""
        if self._dropped:
            log.log(
                logging.WARNING if self._dropped > _WARNING_SHARE * self._total else logging.INFO,
                "A random %s of %s foreground RoIs did not fit the row budget, and trained no mask "
                "or keypoints. train.foreground_rows=all leaves none out, and is slower.",
                *(f"{count:,}" for count in (self._dropped, self._total)),
            )
        self._total = self._dropped = 0
