"""The process group of a run under `torchrun`. With one process, nothing is communicated."""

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

_TIMEOUT = datetime.timedelta(hours=1)  # the other ranks wait while rank 0 scores a validation


class ProcessGroup:
    """The rank, the world size and collectives, which use Gloo so that they never stall a GPU."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = dist.get_rank() if group else 0
        self.world_size = dist.get_world_size() if group else 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its `InputError`."""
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
def join_process_group(
    device: torch.device, timeout: datetime.timedelta = _TIMEOUT, others_level: int = logging.ERROR
) -> Iterator[ProcessGroup]:
    """Yield this process's `ProcessGroup`, initialising `torch.distributed` if necessary.

    Inside the block, ranks other than 0 log only from `others_level` up.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or pinned memory would create a CUDA context on GPU 0
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_initialized():
        yield ProcessGroup()
        return
    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    group = ProcessGroup(dist.new_group(backend="gloo", timeout=timeout))
    log = logging.getLogger("detkit")
    level = log.level
    log.setLevel(level if group.is_main else others_level)
    # After an error NCCL's shutdown would wait for the others, which wait for this process.
    can_destroy = device.type != "cuda"
    try:
        yield group
        can_destroy = True
    finally:
        log.setLevel(level)
        if owns_group and can_destroy:
            dist.destroy_process_group()
