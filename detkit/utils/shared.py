"""Temporary changes to process-wide state that any number of threads may ask for at once."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

ContextFactory = Callable[[], contextlib.AbstractContextManager[object]]


def shared(change: ContextFactory) -> "Callable[[], contextlib._GeneratorContextManager[None]]":
    """Decorate a context manager so that the first caller enters it and the last one leaves it.

    If each thread saved and restored for itself, one could save another's change as the original.
    """
    lock, stack, users = threading.RLock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(change)
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                stack.enter_context(change())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    stack.close()

    return use
