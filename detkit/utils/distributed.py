"""The processes of a run under `torchrun`. With one process, every call is trivial."""

import contextlib
import datetime
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from detkit.errors import InputError

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(hours=1)  # the others wait while the first scores a validation


class ProcessGroup:
    """Its own messages go over the CPU, so that they never stall a GPU."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = dist.get_rank() if group else 0
        self.world_size = dist.get_world_size() if group else 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every process's `value`, on every process."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first process. All get its result, or its `InputError`."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except InputError as error:
                outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, InputError):
            raise outcome
        return outcome


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Only the first process prints."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or pinned memory would open a context on the first card
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_initialized():
        yield ProcessGroup()
        return
    is_ours = not dist.is_initialized()
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    group = ProcessGroup(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    log = logging.getLogger("detkit")
    level = log.level
    log.setLevel(level if group.is_main else logging.ERROR)
    # After an error NCCL's shutdown would wait for the others, which wait for this process.
    can_leave = device.type != "cuda"
    try:
        yield group
        can_leave = True
    finally:
        log.setLevel(level)
        if is_ours and can_leave:
            dist.destroy_process_group()
