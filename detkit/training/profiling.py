"""`train.profile=true`: times each part of a step, and writes a table and a Chrome trace."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from detkit.models.rcnn import RCNN
from detkit.training.hooks import Hook
from detkit.training.step import TrainStep
from detkit.utils.console import print_table
from detkit.utils.files import explain_write_errors

log = logging.getLogger(__name__)

_STEPS = 10
_PARTS = ("data", "backbone", "RPN", "RoI heads", "backward", "optimiser")


class Profiler(Hook):
    """Profiles a few steps by wrapping their methods, so that other steps pay nothing.

    It starts after the losses are first read, when the slow first step is over.
    """

    def __init__(
        self, model: RCNN, train_step: TrainStep, device: torch.device, trace: Path
    ) -> None:
        self._device, self._trace = device, trace
        self._methods = [
            ("backbone", model, "features"),
            ("RPN", model.rpn, "train_proposals"),
            ("RPN", model.rpn, "losses"),
            ("RoI heads", model.roi_heads, "losses"),
            ("backward", train_step, "backward"),
            ("optimiser", train_step, "update"),
        ]
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._waits: list[float] = []
        self._steps, self._has_started = 0, False
        self._undo = contextlib.ExitStack()

    def on_step(self, record: Mapping[str, Any]) -> None:
        self._waits.append(record["data_seconds"])
        if not self._has_started:
            self._has_started = True
            self._profile = self._undo.enter_context(torch.profiler.profile(record_shapes=True))
            for part, owner, name in self._methods:
                setattr(owner, name, self._timed(part, getattr(owner, name)))
                self._undo.callback(delattr, owner, name)
        elif self._steps >= _STEPS:
            self.on_end()

    def _timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def now() -> float:
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            return time.perf_counter()

        def timed(*arguments: Any) -> Any:
            if not torch.is_grad_enabled():  # a validation
                return method(*arguments)
            start = now()
            with torch.profiler.record_function(part):
                result = method(*arguments)
            self._seconds[part] += now() - start
            self._steps += part == "optimiser"
            return result

        return timed

    def on_end(self) -> None:
        self._undo.close()
        steps, self._steps = self._steps, 0
        if steps == 0:
            return
        self._seconds["data"] = sum(self._waits[-steps:])
        total = sum(self._seconds.values())
        rows = [
            [
                part,
                f"{1000 * self._seconds[part] / steps:.1f}",
                f"{self._seconds[part] / total:.0%}",
            ]
            for part in _PARTS
        ]
        print_table(["part of a step", "ms", "share"], rows)
        with explain_write_errors(self._trace):
            self._profile.export_chrome_trace(str(self._trace))
        log.info("Times are the mean of %d steps. Open %s in Perfetto.", steps, self._trace)
