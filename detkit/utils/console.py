"""Console output: log messages, tables and progress bars. Text is never parsed as Rich markup."""

import contextlib
import datetime
import logging
import random
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, TextIO, TypeVar

from detkit.utils.shared import shared

_random_state = random.getstate()  # importing Rich draws from the host's generator
import rich.box  # noqa: E402
import rich.progress  # noqa: E402
from rich.console import Console  # noqa: E402
from rich.table import Table  # noqa: E402

random.setstate(_random_state)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15  # of progress, when the output is not a terminal

log = logging.getLogger("detkit")
_out = Console(markup=False, highlight=False, emoji=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().encode(errors="replace").decode()
        text = text.replace("\x1b", "\\x1b")  # a name must not inject terminal escape codes
        if record.levelno < logging.WARNING:
            _out.print(text, soft_wrap=True)
        else:
            style = "yellow" if record.levelno == logging.WARNING else "red"
            _err.print(f"{record.levelname.capitalize()}: {text}", style=style, soft_wrap=True)


def start_logging() -> None:
    """Print the `detkit` logger's messages from now on. Only a command's `main` may call this."""
    if not log.handlers:
        log.addHandler(_Printer())
        log.setLevel(log.level or logging.INFO)
        log.propagate = False


@shared
@contextlib.contextmanager
def default_logging() -> Iterator[None]:
    """Print the `detkit` logger's messages inside the block, if the host has set up no logging."""
    if log.hasHandlers():
        yield
        return
    printer, level = _Printer(), log.level
    printer.addFilter(lambda _: not logging.root.handlers)  # a hook may yet set logging up
    log.addHandler(printer)
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        if log.level == logging.INFO:  # any other level is the host's choice
            log.setLevel(level)


class _FilteredStream:
    """Passes a stream's use on, except for what the threads in `muted` write."""

    muted: ClassVar[list[int]] = []

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() in self.muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@shared
def _filtered_stdout() -> contextlib.AbstractContextManager[Any]:
    return contextlib.redirect_stdout(sys.stdout and _FilteredStream(sys.stdout))


@contextlib.contextmanager
def mute_prints() -> Iterator[None]:
    """Drop what this thread prints inside the block. The host's other threads still print."""
    _FilteredStream.muted.append(threading.get_ident())
    try:
        with _filtered_stdout():
            yield
    finally:
        _FilteredStream.muted.remove(threading.get_ident())


def shows_progress_bars() -> bool:
    """Return whether this is the main thread, on a terminal, with the logger enabled for INFO.

    A bar redirects `sys.stdout` while it shows, which two threads could not undo in order.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and _out.is_terminal and log.isEnabledFor(logging.INFO)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Log a table with its first column aligned left and the others right."""
    table = Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, title in enumerate(header):
        table.add_column(title, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    plain = Console(markup=False, emoji=False, color_system=None, width=max(_out.width, 120))
    with plain.capture() as capture:
        plain.print(table)
    log.info(capture.get().rstrip())


class Progress:
    """A context manager that shows a progress bar on a terminal, and periodic lines elsewhere."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._printed = time.monotonic()
        self._first: float | None = None
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(title, markup=False),
            rich.progress.BarColumn(20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=_out,
            transient=True,
            refresh_per_second=2,
            disable=not shows_progress_bars(),
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, note: str = "") -> None:
        """Set the completed fraction `done`, from 0 to 1, and the note beside the time left."""
        now = time.monotonic()
        if self._first is None:  # a resumed run does not start at 0
            self._first, self._started = done, now
        text = f"{done:.0%}"
        if done > self._first:
            left = (now - self._started) * (1 - done) / (done - self._first)
            text += f", {datetime.timedelta(seconds=round(left))} left"
        text = f"{text}  {note}".rstrip()
        self._bar.update(self._task, completed=done, description=text)
        if self._bar.disable and now - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = now
            log.info("%s %s", self._title, text)


def track(items: Sequence[T], title: str) -> Iterator[T]:
    """Yield `items` while showing their progress under `title`."""
    with Progress(title) as progress:
        for count, item in enumerate(items):
            if count % (len(items) // 10_000 + 1) == 0:  # an update takes as long as a small file
                progress.update(count / len(items), f"{count} of {len(items)}")
            yield item
