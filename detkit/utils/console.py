"""Console output: log messages, tables and progress bars. Text is never parsed as Rich markup."""

import datetime
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import rich.box
import rich.progress
from rich.console import Console
from rich.table import Table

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
    """Print the `detkit` logger's messages, unless the application has given it a handler."""
    if not log.handlers:
        log.addHandler(_Printer())
        log.setLevel(log.level or logging.INFO)
        log.propagate = False


def shows_progress_bars() -> bool:
    """Return whether the output is a terminal and the logger is enabled for INFO."""
    return _out.is_terminal and log.isEnabledFor(logging.INFO)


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
            progress.update(count / len(items), f"{count} of {len(items)}")
            yield item
