"""The processor's cores and instruction sets, and a JAX client for each core.

One executable on each core is about 1.4 times as fast as one executable that is spread over the cores.
"""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

from jaxlib import xla_client

MAX_CLIENTS = 8  # Each client loads its own copy of an executable, so further cores join these clients.


def count_cores() -> int:
    """Count the cores that this process may use, within a container's quota if it has one."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        core_count = min(core_count, math.ceil(quota / period))
    return core_count


@functools.cache
def has_cpu_flag(flag: str) -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and flag in cpu_info.read_text().split()


def create_core_devices() -> tuple[Any, ...]:
    """Create a device for each core, or for each of MAX_CLIENTS groups of cores."""
    core_count = count_cores()
    client_count = min(core_count, MAX_CLIENTS)
    return tuple(_create_device(len(range(index, core_count, client_count))) for index in range(client_count))


def _create_device(thread_count: int) -> Any:
    """Create a device with its own client. A client's devices share its thread pool, whose size is PJRT_NPROC."""
    previous = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(thread_count)
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False)
        return client.devices()[0]
    finally:
        del os.environ["PJRT_NPROC"]
        if previous is not None:
            os.environ["PJRT_NPROC"] = previous
