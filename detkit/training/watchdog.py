"""Stops a run that can no longer learn: it has diverged, or its images cannot be read."""

import logging
import math
from collections.abc import Mapping, Sequence

from detkit.data.checks.images import skip_budget
from detkit.errors import InputError, abridge
from detkit.utils.notices import Notices

log = logging.getLogger(__name__)

# fp16 skips a few steps in a row while its loss scale comes down.
_MAX_BAD_STEPS = 10
_HEALTHY_LOSS, _EXPLODED_LOSS = 3, 1e4  # times the run's first loss, or 1 if that is less


class Diverged(InputError):
    """The weights have blown up."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training has diverged: {symptom}. Lower optim.lr, lengthen optim.warmup_steps, set "
            "optim.clip_norm, or try train.precision=fp32."
        )


class Watchdog:
    """Counts unreadable images and bad steps, and raises `InputError` on too many.

    Attributes:
        first_loss: The run's first finite loss, against which the others are judged.
        healthy_step: The last step whose weights gave an ordinary loss in the step after it.
    """

    def __init__(self, images: int, notices: Notices) -> None:
        self._budget, self._notices = skip_budget(images), notices
        self._damaged: dict[str, None] = {}
        self._bad_steps = 0
        self.first_loss: float | None = None
        self.healthy_step = -1

    def check_damaged(self, messages: Sequence[str]) -> None:
        """Warn once about each unreadable image, and raise if there are too many."""
        for message in messages:
            if message not in self._damaged:
                self._damaged[message] = None
                self._notices.add("Training images that could not be read, and were skipped")
                log.warning("%s Training skips it.", message)
        if len(self._damaged) > self._budget:
            raise InputError(
                f"More than {self._budget} training images are damaged or missing. Restore them, "
                "or remove them from the annotations.\n" + "\n".join(list(self._damaged)[:10])
            )

    def check_step(self, record: Mapping[str, float], images: Sequence[str]) -> None:
        """Check one step's log record, and raise `Diverged` if too many in a row were bad."""
        step, loss = int(record["step"]), record["loss"]
        if math.isfinite(record["grad_norm"]):
            self.first_loss = loss if self.first_loss is None else self.first_loss
            growth = loss / max(abs(self.first_loss), 1)
            self.healthy_step = step - 1 if growth <= _HEALTHY_LOSS else self.healthy_step
            if growth <= _EXPLODED_LOSS:
                self._bad_steps = 0
                return
            symptom = f"the loss is {loss:.3g}, after {self.first_loss:.3g} at the start"
        else:
            self._notices.add("Steps that were skipped, as their gradient was not finite")
            terms = [k for k, v in record.items() if k.startswith("loss_") and not math.isfinite(v)]
            symptom = f"{', '.join(terms) or 'the gradient'} is not finite on {abridge(images, 8)}"
            if self._bad_steps == 0:
                log.warning("Step %d is skipped: %s.", step, symptom)
        self._bad_steps += 1
        if self._bad_steps >= _MAX_BAD_STEPS:
            raise Diverged(
                f"{_MAX_BAD_STEPS} steps in a row were bad, and at step {step} {symptom}"
            )

    def check_end(self, losses: Mapping[str, float], has_batch_norm: bool) -> None:
        """Raise `Diverged` if the last validation's `losses` have blown up, in too few steps."""
        limit = _EXPLODED_LOSS * max(abs(self.first_loss or 0), 1)
        # Early in a run, BatchNorm's lagging statistics alone can give such a loss.
        if (self._bad_steps or not has_batch_norm) and not losses.get("loss", 0) <= limit:
            raise Diverged(f"the last validation loss is {losses['loss']:.3g}")
