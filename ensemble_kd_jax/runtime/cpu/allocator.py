"""Tunes glibc's allocator for XLA's CPU executables, which allocate their temporary buffers on every call.

By default each call's large buffers go back to the kernel and are faulted in again, which costs a third of a step.
Only glibc's main arena can keep a buffer of over 64 MB, so the threads that call executables must use that arena.
MALLOC_ARENA_MAX=1 would put them there, but XLA's own threads too, and those would then contend for its lock.
"""

import contextlib
import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np

ARENA_COUNT = 32
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def _is_tunable() -> bool:
    return platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, unless a MALLOC_ variable configures it."""
    if _is_tunable():
        options = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 64 << 20, _M_ARENA_MAX: ARENA_COUNT}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Copy `array` to an address that is a multiple of 64 bytes, so that every CPU client can use it in place."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy = buffer[-buffer.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def create_main_arena_threads(thread_count: int) -> list[ThreadPoolExecutor]:
    """Create single-thread executors that allocate from the main arena, where possible.

    glibc assigns arenas to new threads round-robin, so this starts threads until enough have the main one.
    """
    threads: list[ThreadPoolExecutor] = []
    with contextlib.ExitStack() as other_threads:  # They stay alive, or the next thread would reuse their arena.
        for _ in range(2 * ARENA_COUNT * (thread_count + 1) if _is_tunable() else 0):
            thread = ThreadPoolExecutor(1)
            if thread.submit(_is_in_main_arena).result():
                threads.append(thread)
            else:
                other_threads.enter_context(thread)
            if len(threads) == thread_count:
                break
    return threads + [ThreadPoolExecutor(1) for _ in range(thread_count - len(threads))]


def _is_in_main_arena() -> bool:
    """The main arena is the one below the program break."""
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    return bool(ctypes.addressof(ctypes.create_string_buffer(4096)) < libc.sbrk(0))
