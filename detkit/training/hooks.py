"""The way to follow a run. detkit's own logs are hooks too."""

from collections.abc import Mapping
from typing import Any


class Hook:
    """Override what you need. With several processes, hooks run on the first alone."""

    def on_start(self, step: int, config: Mapping[str, Any]) -> None:
        """`step` is 0 unless the run resumes. `config` holds every setting by dotted key."""

    def on_step(self, record: Mapping[str, Any]) -> None:
        """`record` is the step's line of `log.jsonl`. On a GPU these come a few steps late."""

    def on_validation(
        self, step: int, metrics: Mapping[str, Any], losses: Mapping[str, float]
    ) -> None:
        """`metrics` has the form of `metrics.json`, and `losses` are on validation images."""

    def on_end(self) -> None:
        """Called however the run ends."""
