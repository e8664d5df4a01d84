"""Evicts CPU executables before they exhaust the process's memory mappings.

An executable takes hundreds of mappings in each client, JAX never releases it, and Linux limits their number.
Without eviction, a few dozen architectures in one study or notebook end in a segmentation fault.
"""

import contextlib
import threading
from pathlib import Path
from typing import Any

import jax

MAPPINGS = Path("/proc/self/maps")
MAPPINGS_LIMIT = Path("/proc/sys/vm/max_map_count")
_has_new_executable = threading.Event()


def evict_near_mapping_limit() -> None:
    """Unload all executables at 80% of the limit. Those still in use are reloaded from the compilation cache."""
    if _has_new_executable.is_set():
        _has_new_executable.clear()
        with contextlib.suppress(OSError):  # Only Linux has the files, and the limit.
            if MAPPINGS.read_bytes().count(b"\n") > 0.8 * int(MAPPINGS_LIMIT.read_text()):
                jax.clear_caches()


def _record_compilation(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("/backend_compile_duration"):
        _has_new_executable.set()


jax.monitoring.register_event_duration_secs_listener(_record_compilation)
