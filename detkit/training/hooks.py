"""Hooks, which follow a run. detkit's own logs are hooks too."""

from collections.abc import Mapping
from typing import Any


class Hook:
    """The base class of callbacks. Override what you need; only the main process calls them."""

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        """Called before the first step.

        Args:
            step: The steps already taken, which is 0 unless the run resumes.
            config: Every setting by dotted key.
        """

    def on_step(self, record: Mapping[str, Any]) -> None:
        """Called once for each step; on a GPU, a few steps late.

        Args:
            record: The step's line of `log.jsonl`.
        """

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        """Called after each validation.

        Args:
            step: The steps taken.
            metrics: The figures, in the form of `metrics.json`.
            losses: The mean losses on validation images.
        """

    def on_end(self) -> None:
        """Called however the run ends."""
