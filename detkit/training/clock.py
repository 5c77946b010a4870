"""How far a run has come, by its steps or by its time budget, whichever is further."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from detkit.config.schema import TrainSettings

_MOST_VALIDATION = 0.06  # of a time budget; validations before the last are left out beyond it
_CLOSING_SECONDS = 1.0


class Clock:
    def __init__(self, settings: TrainSettings, steps_per_epoch: int, started: float) -> None:
        """`started` is the `time.monotonic()` from which the budget counts."""
        by_epochs = settings.epochs and math.ceil(settings.epochs * steps_per_epoch)
        self._steps = min(filter(None, [settings.max_steps, by_epochs]), default=math.inf)
        self._budget = 60 * (settings.max_minutes or math.inf)
        self._started, self._wanted_validations = started, settings.validations
        self._trained = 0.0  # seconds spent in steps
        self.validations = settings.validations
        self.validation_seconds = 0.0

    @property
    def has_budget(self) -> bool:
        return math.isfinite(self._budget)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def plan(self, validation_seconds: float) -> None:
        """Fits the number of validations to the budget."""
        self.validation_seconds = validation_seconds
        affordable = int(_MOST_VALIDATION * self._budget / validation_seconds)
        self.validations = max(1, min(self._wanted_validations, affordable))

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._trained += time.monotonic() - start

    def progress(self, step: int, validated: float) -> float:
        """From 0 to 1. `validated` is the progress at the last validation."""
        to_come = max(1, self.validations - self.stage(validated))
        left = self._budget - self.seconds - to_come * self.validation_seconds - _CLOSING_SECONDS
        by_time = self._trained / (self._trained + max(left, 0)) if self._trained else 0.0
        return min(1.0, max(step / self._steps, by_time))

    def stage(self, progress: float) -> int:
        """How many validations are due by then."""
        return int(progress * self.validations + 1e-9)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "trained": self._trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The budget is for the whole run, not for each time that it is resumed."""
        self._started -= state["seconds"]
        self._trained = state["trained"]
