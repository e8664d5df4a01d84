"""The devices of this process, their tuning, and the workers that feed them.

A worker is a thread that calls compiled functions on one device. On a CPU each core is such a device.
"""

import contextlib
import copy
import dataclasses
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime.cpu import allocator, cores
from ensemble_kd_jax.runtime.tuning import TUNINGS, ComputeConfig, Tuning
from ensemble_kd_jax.storage.files import get_cache_directory

COMPILATION_CACHE_BYTES = 2 << 30
DEFAULT_WORKING_BYTES = 1 << 30  # For a device that does not report its memory.
TUNING_VARIABLE = "EKD_TUNING"
_creation_lock = threading.Lock()
_selected_backend = ContextVar["Backend | None"]("selected_backend", default=None)


class Backend:
    """What this process, or one of its stages, computes on.

    Args:
        local_devices: This host's devices.
        devices: The devices of all hosts, which a training run uses together.
        tuning_name: A key of TUNINGS, if not the devices' platform. It runs another platform's code path.
    """

    def __init__(self, local_devices: Sequence[Any], devices: Sequence[Any], tuning_name: str | None = None) -> None:
        device = local_devices[0]
        self.is_cpu: bool = device.platform == "cpu"
        self.devices = sorted(devices, key=lambda device: (device.process_index, device.id))
        self.description = (
            f"{cores.count_cores()} CPU cores" if self.is_cpu else f"{len(devices)} x {device.device_kind}"
        )
        self.tuning = _select_tuning(device, tuning_name or device.platform)
        self._has_cpu_tuning = self.tuning == TUNINGS["cpu"]
        self._has_bfloat16 = _has_fast_bfloat16(device) or (self.is_cpu and not self._has_cpu_tuning)
        self._memory_bytes: int | None = (device.memory_stats() or {}).get("bytes_limit")
        if self._memory_bytes:  # A power of two, so that similar devices share compilations.
            self.tuning = dataclasses.replace(self.tuning, loss_chunk_bytes=1 << self.working_bytes.bit_length() - 1)

        self.has_core_workers = self._has_cpu_tuning and len(devices) == 1
        self.worker_devices = cores.create_core_devices() if self.has_core_workers else tuple(local_devices)
        self._subsets: dict[range, Backend] = {}
        self._start_workers()

    def select_devices(self, indices: range) -> "Backend":
        """The backend of this host's devices at `indices`. Stages with the same `indices` share its workers."""
        with _creation_lock:
            if indices not in self._subsets:
                subset = copy.copy(self)
                subset.worker_devices = tuple(self.worker_devices[index] for index in indices)
                subset.devices = list(subset.worker_devices)
                subset._subsets = {}
                subset._start_workers()
                self._subsets[indices] = subset
            return self._subsets[indices]

    def _start_workers(self) -> None:
        workers = self.worker_devices * self.tuning.workers_per_device
        self._pool = ThreadPoolExecutor(len(workers), thread_name_prefix="worker")
        threads = (
            allocator.create_main_arena_threads(len(workers))
            if self.is_cpu
            else [ThreadPoolExecutor(1) for _ in workers]
        )
        self._idle_workers: queue.LifoQueue[tuple[Any, ThreadPoolExecutor]] = queue.LifoQueue()
        for worker in zip(workers, threads, strict=True):
            self._idle_workers.put(worker)

    @property
    def working_bytes(self) -> int:
        """The device memory that one search or one micro-batch may take."""
        return self._memory_bytes // 4 if self._memory_bytes else DEFAULT_WORKING_BYTES

    def get_compute_config(
        self, precision: Precision, *, for_search: bool = False, rematerialize: bool = False
    ) -> ComputeConfig:
        """Resolve "auto" to the fastest precision. A search tolerates int8, which scores and gradients do not."""
        if precision == "auto":
            precision = "bfloat16" if self._has_bfloat16 else "float32"
            if for_search and self._has_cpu_tuning and cores.has_cpu_flag("avx2"):
                precision = "int8"
        return ComputeConfig(precision, self.tuning, rematerialize)

    def get_micro_batch_tokens(self, architecture: Architecture, compute: ComputeConfig) -> int:
        """The target positions for one pass of a device: the tuned number, or as many as its memory holds."""
        tokens = self.tuning.micro_batch_tokens.get_size(architecture.width)
        if not self._memory_bytes:
            return tokens
        layer_count = architecture.encoder_layers + architecture.decoder_layers
        per_layer = 16 * architecture.width + 2 * architecture.feedforward
        stored = per_layer + layer_count * (2 * architecture.width if compute.rematerialize else per_layer)
        return min(tokens, self.working_bytes // (stored * jnp.dtype(compute.activation_dtype).itemsize))

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run `function(device, *arguments)` on the next idle worker. All stages share the workers."""

        def run_on_worker() -> T:
            device, thread = self._idle_workers.get()
            try:
                return thread.submit(function, device, *arguments).result()
            finally:
                self._idle_workers.put((device, thread))

        return self._pool.submit(run_on_worker)


def _has_fast_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        return cores.has_cpu_flag("avx512_bf16")
    return str(getattr(device, "compute_capability", "")).split(".")[0] not in ("5", "6", "7")


def _select_tuning(device: Any, name: str) -> Tuning:
    """The named tuning, without the parts that `device` cannot run."""
    if name not in TUNINGS:
        raise UserError(f"{TUNING_VARIABLE}={name} is not one of {', '.join(TUNINGS)}.")
    kernels = TUNINGS[name].kernels
    if device.platform == "gpu" and not _has_fast_bfloat16(device):
        kernels = dataclasses.replace(kernels, has_bfloat16=False)
    if "cuda" not in device.client.platform_version:
        kernels = dataclasses.replace(kernels, attention="xla")
    compiler_options = TUNINGS[device.platform].compiler_options
    return dataclasses.replace(TUNINGS[name], kernels=kernels, compiler_options=compiler_options)


def get_backend() -> Backend:
    """The backend of the enclosing `use_devices`, or else that of the process. The first call starts JAX."""
    with _creation_lock:
        return _selected_backend.get() or _create_backend()


@contextlib.contextmanager
def use_devices(indices: range) -> Iterator[None]:
    """In the block, this thread's `get_backend` and JAX's default device are this host's devices at `indices`."""
    backend = get_backend()
    if len(indices) == len(backend.devices):
        yield
        return
    subset = backend.select_devices(indices)
    token = _selected_backend.set(subset)
    try:
        with jax.default_device(subset.devices[0]):
            yield
    finally:
        _selected_backend.reset(token)


@functools.cache
def _create_backend() -> Backend:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.default_backend() == "cpu":
        allocator.keep_freed_memory()
    return Backend(jax.local_devices(), jax.devices(), os.environ.get(TUNING_VARIABLE))


def replicate_lazily[T](arrays: T) -> Callable[[Any], T]:
    """Return a function from a device to its copy of `arrays`, which is made on first use."""
    lock = threading.Lock()
    put_on_device = functools.cache(lambda device: jax.device_put(arrays, device))

    def get_copy(device: Any) -> T:
        with lock:  # A device's workers must not each make a copy.
            device_copy: T = put_on_device(device)
            return device_copy

    return get_copy


def iterate_results[T](jobs: Sequence[Future[T]], on_poll: Callable[[], None]) -> Iterator[T]:
    """Yield the results of `jobs` in order, calling `on_poll` several times a second. If it raises, cancel them."""
    try:
        for job in jobs:
            while wait([job], 0.2).not_done:
                on_poll()
            on_poll()
            yield job.result()
    finally:
        for job in jobs:
            job.cancel()
