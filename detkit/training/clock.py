"""Tracks a run's progress, by its steps or by its time budget, whichever is further along."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from detkit.config.schema import TrainSettings

log = logging.getLogger(__name__)

_MAX_VALIDATION_SHARE = 0.06  # of a time budget; only the final validation may exceed it
_CLOSING_SECONDS = 1.0  # reserved for the end of the run


class Clock:
    """Measures a run's progress from 0 to 1, and schedules its validations.

    `started` is the `time.monotonic()` from which the time budget counts.
    """

    def __init__(self, settings: TrainSettings, steps_per_epoch: int, started: float) -> None:
        by_epochs = settings.epochs and math.ceil(settings.epochs * steps_per_epoch)
        self._steps = min(filter(None, [settings.max_steps, by_epochs]), default=math.inf)
        self._budget = 60 * (settings.max_minutes or math.inf)
        self._started, self._requested_validations = started, settings.validations
        self._step_seconds = 0.0  # the total over all training steps
        self.validations = settings.validations
        self.validation_seconds = 0.0

    @property
    def has_budget(self) -> bool:
        return math.isfinite(self._budget)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def plan(self, validation_seconds: float) -> None:
        """Fit the number of validations to the time budget, given how long one takes."""
        self.validation_seconds = validation_seconds
        affordable = int(_MAX_VALIDATION_SHARE * self._budget / validation_seconds)
        self.validations = max(1, min(self._requested_validations, affordable))
        if not self._step_seconds and self.seconds + validation_seconds > self._budget:
            log.warning(
                "Starting took %.0f s and a validation takes about %.0f s, which leaves nothing "
                "of the budget's %.0f s to train in. Raise train.max_minutes.",
                *(self.seconds, validation_seconds, self._budget),
            )

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Count the time inside the block as training time."""
        start = time.monotonic()
        yield
        self._step_seconds += time.monotonic() - start

    def progress(self, step: int, validated: float) -> float:
        """Return the progress from 0 to 1. `validated` is the progress at the last validation."""
        pending = max(1, self.validations - self.validations_due(validated))
        left = self._budget - self.seconds - pending * self.validation_seconds - _CLOSING_SECONDS
        by_time = (
            self._step_seconds / (self._step_seconds + max(left, 0)) if self._step_seconds else 0.0
        )
        return min(1.0, max(step / self._steps, by_time))

    def validations_due(self, progress: float) -> int:
        """Return how many validations are due by `progress`."""
        return int(progress * self.validations + 1e-9)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "trained": self._step_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the elapsed time, as the budget covers the whole run and not each resumption."""
        self._started -= state["seconds"]
        self._step_seconds = state["trained"]
