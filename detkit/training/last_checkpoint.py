"""`last.pt`: when it is written, and the healthy copy that a diverged run goes back to."""

import shutil
import time
from typing import Any

from detkit.checkpoint.format import Checkpoint, save_checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.training.run_folder import RunFolder
from detkit.utils.files import explain_write_errors, replace_atomically

# Between saves lie 30 seconds, or a tenth of the time so far, or 50 times what a save takes.
_MIN_SECONDS, _SHARE_AT_RISK, _TIMES_A_SAVE = 30, 0.1, 50


class LastCheckpoint:
    """Writes `last.pt`, and keeps the newest one that proved healthy as `healthy.pt`.

    Weights that have blown up can still be finite, so only the steps after a save can prove it.

    Attributes:
        step: The step that `last.pt` holds, or 0 if there is none.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.step = folder, 0
        self._is_only_copy = False
        self._started = time.monotonic()
        self._due = self._started + _MIN_SECONDS

    def resume(self, step: int) -> None:
        """Note that `last.pt` holds `step`, which counts as healthy if there is no older state."""
        self.step, self._is_only_copy = step, not self._folder.healthy.exists()

    def is_due(self, step: int, every_steps: int) -> bool:
        """Return whether it is time to save, by the steps or by the clock."""
        return step != self.step and (step % every_steps == 0 or time.monotonic() > self._due)

    def write(self, checkpoint: Checkpoint, step: int, healthy_step: int) -> None:
        """Save the state of `step`. Those up to `healthy_step` are known to be healthy."""
        start = time.monotonic()
        if self._is_proven(healthy_step):
            self._keep_as_healthy()
        save_checkpoint(self._folder.last, checkpoint)
        self.step, self._is_only_copy, now = step, False, time.monotonic()
        waits = (_SHARE_AT_RISK * (now - self._started), _TIMES_A_SAVE * (now - start))
        self._due = now + max(_MIN_SECONDS, *waits)

    def roll_back(self, healthy_step: int, best_metrics: dict[str, Any] | None) -> int:
        """Make `last.pt` the newest healthy state, if any, or else remove it. Return its step."""
        folder = self._folder
        if self._is_proven(healthy_step):
            return self.step
        if not folder.healthy.exists():
            for path in (folder.best, folder.metrics, folder.last):  # of the blown-up weights
                path.unlink(missing_ok=True)
            return 0
        checkpoint = read_checkpoint(folder.healthy)
        assert checkpoint.training is not None
        state = checkpoint.training["state"]
        state["best_metrics"] = best_metrics  # `best.pt` may be newer than this state
        save_checkpoint(folder.last, checkpoint)
        return state["step"]

    def finish(self) -> None:
        """Remove the copy, which a finished run does not need."""
        self._folder.healthy.unlink(missing_ok=True)

    def _is_proven(self, healthy_step: int) -> bool:
        return (self.step <= healthy_step or self._is_only_copy) and self._folder.last.exists()

    def _keep_as_healthy(self) -> None:
        last, healthy = self._folder.last, self._folder.healthy
        with explain_write_errors(healthy), replace_atomically(healthy) as partial:
            try:
                partial.hardlink_to(last)
            except OSError:  # FAT and some network file systems have no links
                shutil.copyfile(last, partial)
