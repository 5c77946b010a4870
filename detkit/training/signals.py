"""Turns Ctrl-C and SIGTERM into a request that the loop answers after its step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """A run was stopped by a signal, and has saved itself."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    number = 0  # of the signal, once there is one


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if request.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
