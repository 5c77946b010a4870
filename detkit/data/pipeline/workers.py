"""Loader workers: how many to start, their signals, and what to say when one dies."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator
from typing import Any

import torch
from torch.utils.data import DataLoader

from detkit.errors import InputError

_MAX_GPU_WORKERS = 16
_UNGUARDED = 86  # the exit status of a worker that finds itself running the script's job


class WorkerDied(InputError):
    """A worker process was killed."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "A worker process has died. The usual cause is that the system killed it for lack of "
            "memory. Lower data.workers or data.cache_megabytes; data.workers=0 needs none."
        )


def count_workers(setting: int | str, device: torch.device) -> int:
    """Return the number of loader workers for this process, resolving `auto` from the cores."""
    if isinstance(setting, int):
        return setting
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # On a CPU, a worker takes its core from the model.
    return share // 8 if device.type == "cpu" else min(_MAX_GPU_WORKERS, max(share - 1, 0))


def ignore_stop_signals(worker: int) -> None:
    """Shield a worker from the signals that its process group gets, as a `worker_init_fn`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def identity_collate(item: Any) -> Any:
    """Return `item`: a `collate_fn` that, unlike a lambda, can be pickled."""
    return item


def iterate(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """Yield a loader's items. A worker's death raises `WorkerDied` here, and nowhere else."""
    can_set = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if can_set else None
    items = iter(loader)
    if handler is not None:  # PyTorch's own would raise at any line, in an update or a save too
        signal.signal(signal.SIGCHLD, handler)
    try:
        yield from items
    except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
        # An error inside a worker is passed on with its traceback, and is no death.
        is_death = not isinstance(error, RuntimeError) or "exited unexpectedly" in str(error)
        if loader.num_workers and is_death and "Original Traceback" not in str(error):
            raise WorkerDied from error
        raise
    finally:
        del items  # which stops the workers, even while a traceback holds this frame


def exit_if_in_worker() -> None:
    """End a spawned process that is running its parent's job again, as it imports the script."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(_UNGUARDED)  # a fork server would turn a SystemExit into status 1


def check_main_guard(workers: int) -> None:
    """Raise if `workers` are spawned, and would each run the calling script's job again."""
    method = multiprocessing.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    script = getattr(sys.modules["__main__"], "__file__", None)
    if workers and script and method != "fork" and not _can_start_process(method):
        raise InputError(
            f"Here each worker process imports {script}, and so would run its job again. Put the "
            'script\'s work under `if __name__ == "__main__":`, or set data.workers=0.'
        )


@functools.cache
def _can_start_process(method: str) -> bool:
    # A real worker's arguments can fill the pipe to it, and its death would then hang this process.
    probe = multiprocessing.get_context(method).Process()  # type: ignore[attr-defined]
    with contextlib.suppress(OSError, EOFError):  # a fork server imports the script too
        probe.start()
        probe.join()
        return probe.exitcode != _UNGUARDED
    return False
