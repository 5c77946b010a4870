"""Stop signals: Ctrl-C, SIGTERM and a closed terminal all end a job by raising `Interrupted`."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupted(KeyboardInterrupt):
    """A job was stopped by the signal `number`. The message says what was saved."""

    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """Holds the stop signal that has arrived, if any."""

    number = 0  # the signal's number, or 0 for none


@contextlib.contextmanager
def raise_on_stop_signals() -> Iterator[None]:
    """Raise `Interrupted` on a stop signal, so that `finally` blocks save what is finished."""

    def handle(number: int, frame: object) -> None:
        raise Interrupted(number)

    with _handling(handle):
        yield


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Record a stop signal in the yielded request, and raise it at the latest after the block.

    A second Ctrl-C raises at once.
    """
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        if request.number == number == signal.SIGINT:
            raise Interrupted(number)
        request.number = number

    with _handling(handle):
        yield request
    if request.number:
        raise Interrupted(request.number)


@contextlib.contextmanager
def _handling(handle: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    # A handler that was set outside Python reads as None, and could not be restored.
    previous = {n: old for n in numbers if is_main and (old := signal.getsignal(n)) is not None}
    try:
        for number in previous:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
