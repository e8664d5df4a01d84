"""Clocks for stages that share devices: while n of them run, each is charged 1/n of the time that passes.

The times of the stages on one device then add up to the device's, and can be compared with each other.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Clock:
    stage_count: int = 0
    reading: float = 0.0
    read_at: float = 0.0


_lock = threading.Lock()
_clocks: defaultdict[Hashable, _Clock] = defaultdict(_Clock)
_clock_key = ContextVar[Hashable]("clock_key", default=None)


def read_shared_clock(added_stages: int = 0) -> float:
    """Read the clock of the enclosing `share_clock`. Only differences between readings are meaningful."""
    with _lock:
        clock = _clocks[_clock_key.get()]
        wall = time.monotonic()
        clock.reading += (wall - clock.read_at) / max(1, clock.stage_count)
        clock.stage_count += added_stages
        clock.read_at = wall
        return clock.reading


@contextmanager
def share_clock(devices: Hashable = None) -> Iterator[float]:
    """Count as a running stage on `devices` for the length of the block, and yield the time at its start."""
    token = _clock_key.set(devices)
    try:
        yield read_shared_clock(+1)
    finally:
        read_shared_clock(-1)
        _clock_key.reset(token)
