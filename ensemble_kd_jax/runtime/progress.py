"""Progress on standard error: bars on a terminal, an occasional line in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_SECONDS = 30

# Markup is off because messages quote users' text and paths. A notebook gets lines: bars there need widgets.
console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    MofNCompleteColumn(),
    TimeRemainingColumn(),
    TextColumn("{task.fields[note]}", markup=False),
    console=console,
    transient=True,
    refresh_per_second=2,
    redirect_stdout=False,
    speed_estimate_period=1200,  # Several times as long as a decoding stage blocks the training stages on a CPU.
)
_lock = threading.Lock()


class _ConsoleHandler(logging.Handler):
    """Prints through `console`, which keeps messages above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


# A run takes hours, so its messages show without any logging configuration, and once if the root has a handler.
logger = logging.getLogger("ensemble_kd_jax")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


@contextmanager
def suppress_output() -> Iterator[None]:
    was_quiet = console.quiet
    console.quiet = True
    try:
        yield
    finally:
        console.quiet = was_quiet


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def track_task(
    name: str, total: int | None, done: int = 0, *, hidden: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Show one task for the length of the block. Call the yielded function with the amount done and a note."""
    with _lock:
        identifier = _bars.add_task(name, total=total, completed=done, note="")
        task = _bars.tasks[-1]
        if console.is_interactive and not hidden and logger.isEnabledFor(logging.INFO):
            _bars.start()
    logged_at = time.monotonic()

    def update_task(completed: int, note: str) -> None:
        nonlocal logged_at
        _bars.update(identifier, completed=completed, note=note)
        if not console.is_interactive and time.monotonic() - logged_at > LOG_SECONDS:
            logged_at = time.monotonic()
            remaining = f", {format_duration(task.time_remaining)} left" if task.time_remaining else ""
            logger.info(f"{name}: {completed:,}{f' of {total:,}' if total else ''}{remaining}  {note}")

    try:
        yield update_task
    finally:
        with _lock:
            _bars.remove_task(identifier)
            if console.is_interactive and not _bars.tasks:
                _bars.stop()
