"""Stops a run that can no longer learn: its losses are not finite, or its images cannot be read."""

import logging
import math
from collections.abc import Mapping, Sequence

from detkit.data.checks.images import skip_budget
from detkit.errors import InputError, abridge

log = logging.getLogger(__name__)

# fp16 skips a few steps in a row while its loss scale comes down.
_MAX_BAD_STEPS = 10


class Watchdog:
    """Counts damaged images and non-finite steps, and raises `InputError` on too many."""

    def __init__(self, images: int) -> None:
        self._budget = skip_budget(images)
        self._damaged: dict[str, None] = {}
        self._bad_steps = 0

    def check_damaged(self, messages: Sequence[str]) -> None:
        """Warn once about each damaged image, and raise if there are too many."""
        for message in messages:
            if message not in self._damaged:
                self._damaged[message] = None
                log.warning("%s Training skips it.", message)
        if len(self._damaged) > self._budget:
            raise InputError(
                f"More than {self._budget} training images are damaged. Restore them or remove "
                "them from the annotations, then continue with resume=true.\n"
                + "\n".join(list(self._damaged)[:10])
            )

    def check_step(self, record: Mapping[str, float], images: Sequence[str]) -> None:
        """Check one step's log record, and raise if too many in a row were not finite."""
        if math.isfinite(record["grad_norm"]):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        terms = [k for k, v in record.items() if k.startswith("loss_") and not math.isfinite(v)]
        error = f"{', '.join(terms) or 'the gradient'} is not finite on {abridge(images, 8)}"
        if self._bad_steps >= _MAX_BAD_STEPS:
            raise InputError(
                f"Training has diverged: {_MAX_BAD_STEPS} steps in a row were skipped, and at step "
                f"{record['step']} {error}. Lower optim.lr, lengthen optim.warmup_steps, set "
                "optim.clip_norm, or try train.precision=fp32."
            )
        if self._bad_steps == 1:
            log.warning("Step %d is skipped: %s.", record["step"], error)
