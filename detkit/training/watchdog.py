"""Stops a run that can no longer learn: its losses are not finite, or its images cannot be read."""

import logging
import math
from collections.abc import Mapping, Sequence

from detkit.data.checks.images import skip_budget
from detkit.errors import InputError, abridge

log = logging.getLogger(__name__)

# fp16 skips a few steps in a row while its loss scale comes down.
MOST_BAD_STEPS = 10


class Watchdog:
    def __init__(self, images: int) -> None:
        self._budget = skip_budget(images)
        self._damaged: dict[str, None] = {}
        self._bad_steps = 0

    def note_damaged(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self._damaged:
                self._damaged[message] = None
                log.warning("%s Training skips it.", message)
        if len(self._damaged) > self._budget:
            raise InputError(
                f"More than {self._budget} training images are damaged. Restore them or unlist "
                f"them, then go on with resume=true.\n" + "\n".join(list(self._damaged)[:10])
            )

    def note_step(self, record: Mapping[str, float], images: Sequence[str]) -> None:
        if math.isfinite(record["grad_norm"]):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        terms = [k for k, v in record.items() if k.startswith("loss_") and not math.isfinite(v)]
        fault = f"{', '.join(terms) or 'the gradient'} is not finite on {abridge(images, 8)}"
        if self._bad_steps >= MOST_BAD_STEPS:
            raise InputError(
                f"Training has diverged: {MOST_BAD_STEPS} steps in a row were skipped, and at step "
                f"{record['step']} {fault}. Lower optim.lr, lengthen optim.warmup_steps, set "
                "optim.clip_norm, or try train.precision=fp32."
            )
        if self._bad_steps == 1:
            log.warning("Step %d is skipped: %s.", record["step"], fault)
