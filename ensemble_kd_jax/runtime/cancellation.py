"""Cooperative cancellation: long loops poll one flag, save their state and raise `CancelledError`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

requested = threading.Event()


class CancelledError(Exception):
    """Work ended early on request, with its progress saved."""

    def __str__(self) -> str:
        return "stopped. The same command resumes from the saved state."


def raise_if_cancelled() -> None:
    if requested.is_set():
        raise CancelledError


@contextmanager
def handle_signals() -> Iterator[None]:
    """Turn SIGINT and SIGTERM in the block into a stop request. After one, Ctrl-C ends the process.

    Another SIGTERM does not, as Slurm sends two at once; nor does a notebook's interrupt, which would end its kernel.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def request_cancellation(_number: int, _frame: FrameType | None) -> None:
        requested.set()
        if "ipykernel" not in sys.modules:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = {number: signal.signal(number, request_cancellation) for number in numbers}
    try:
        yield
    finally:
        requested.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
