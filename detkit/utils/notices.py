"""Counts what a job drops, caps, guesses or changes, so that none of it happens in silence."""

import collections
import logging
import threading

from detkit.errors import abridge

log = logging.getLogger(__name__)

_EXAMPLES = 3


class Notices:
    """Counts by kind, each of which is logged as one line: "What: 12 (examples). Fix."."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._reported: collections.Counter[tuple[str, str]] = collections.Counter()
        self._examples: dict[tuple[str, str], list[object]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def add(self, what: str, count: int = 1, fix: str = "", example: object = None) -> None:
        """Count `count` more of `what`, a plural such as "Images that were skipped"."""
        with self._lock:
            self._counts[what, fix] += count
            if example is not None and len(examples := self._examples[what, fix]) < _EXAMPLES:
                examples.append(example)

    def report(self, growth: float = 1) -> bool:
        """Warn of each count that is over `growth` times its last report. Return whether any is."""
        with self._lock:
            due = {k: n for k, n in self._counts.items() if n > growth * self._reported[k]}
            self._reported |= collections.Counter(due)
        for (what, fix), count in due.items():
            examples = self._examples.get((what, fix))
            shown = f" ({abridge(examples)}{', ...' * (count > len(examples))})" if examples else ""
            log.warning("%s", f"{what}: {count:,}{shown}. {fix}".rstrip())
        return bool(due)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Notices, ()  # a lock cannot be pickled, and a copy counts for itself
