"""Threads beside the model, and iterators that work ahead in them, in bounded memory."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
U = TypeVar("U")

_starting = threading.Lock()


def side_threads(count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads each run torch's operators on one core.

    Otherwise each would start a team of OpenMP workers. With more of those than cores, they sleep
    between operators instead of spinning, which costs the model a third of its speed.
    """
    return ThreadPoolExecutor(count, initializer=_use_one_core)


def _use_one_core() -> None:
    with _starting, ThreadPoolExecutor(1) as other:
        default = torch.get_num_threads()
        torch.set_num_threads(1)  # for this thread, but also for those that start later
        other.submit(torch.set_num_threads, default).result()


def map_ahead(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Yield `function` of each item, with the next `threads` of them under way meanwhile.

    `items` is read in the caller's thread. With no threads, this is `map`.
    """
    if threads == 0:
        yield from map(function, items)
        return
    pool, pending = side_threads(threads), collections.deque[Future[U]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, of which none is None, while another thread produces the next."""
    with side_threads(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
