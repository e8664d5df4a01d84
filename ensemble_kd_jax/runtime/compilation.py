"""Compiles functions with the backend's options, and stores traced functions on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax import export

from ensemble_kd_jax.runtime import IMPORTED_AT
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.runtime.cpu import executables
from ensemble_kd_jax.storage.files import (
    compute_digest,
    compute_file_digest,
    get_cache_directory,
    write_bytes,
)

MAX_STORED_TRACES = 200
_launch_locks: dict[int, Any] = {}  # By device ID.


class JitFunction[T]:
    """`jax.jit` with the backend's compiler options. The backend is not started until the first call."""

    def __init__(self, function: Callable[..., T], **options: Any) -> None:
        self.function = function
        self.options = options

    @functools.cached_property
    def jitted(self) -> Any:
        return jax.jit(self.function, compiler_options=dict(get_backend().tuning.compiler_options), **self.options)

    def __call__(self, *arguments: Any) -> T:
        executables.evict_near_mapping_limit()
        with _lock_devices(arguments) if get_backend().tuning.serializes_launches else contextlib.nullcontext():
            result: T = self.jitted(*arguments)
        return result


@contextlib.contextmanager
def _lock_devices(arguments: Any) -> Iterator[None]:
    """Hold the launch locks of the devices that `arguments` are on, or else those of the backend's devices.

    A launch lasts for a compilation or a whole search, so a single lock would leave the other devices idle.
    """
    devices = get_backend().devices
    if len(devices) > 1:
        arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
        devices = next((list(x.devices()) for x in arrays if not isinstance(x, jax.core.Tracer)), devices)
    with contextlib.ExitStack() as locks:
        for device_id in sorted(device.id for device in devices):
            locks.enter_context(_launch_locks.setdefault(device_id, threading.RLock()))
        yield


class ExportedFunction[T]:
    """A compiled `function(static, *arguments)` whose trace is stored on disk.

    JAX's compilation cache is keyed by the lowered module, so each process and each CPU client would trace and lower
    it again, which for a search takes several times as long as loading it.

    Args:
        result_type: Builds the result from its arrays, as a NamedTuple does.
        function: It may depend only on this package's code, and the repr of `static` must show all of its value.
    """

    def __init__(self, result_type: Callable[..., T], function: Callable[..., T]) -> None:
        self._function = function
        self._result_type = result_type
        self._by_signature: dict[str, JitFunction[Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, static: Any, *arguments: Any) -> T:
        leaves, tree = jax.tree.flatten(arguments)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        signature = repr((self._function.__qualname__, static, tree, types))

        def call_flat(*values: Any) -> list[Any]:
            return jax.tree.leaves(self._function(static, *jax.tree.unflatten(tree, values)))

        with self._lock:
            if signature not in self._by_signature:
                self._by_signature[signature] = JitFunction(_load_or_export(signature, call_flat, types).call)
        return self._result_type(*self._by_signature[signature](*leaves))


def _load_or_export(signature: str, function: Callable[..., Any], types: list[Any]) -> export.Exported:
    if not (jax.config.values["jax_enable_compilation_cache"] and _get_code_version()):
        return export.export(jax.jit(function))(*types)
    key = compute_digest([signature, _get_code_version(), get_backend().description, repr(jax.config.values)])
    path = get_cache_directory() / "traces" / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return export.deserialize(bytearray(stored[32:]))
    content = bytes(export.export(jax.jit(function))(*types).serialize())
    with contextlib.suppress(OSError):  # Only time is lost without a cache.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(content).digest() + content)
        for old_path in sorted(path.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_STORED_TRACES]:
            old_path.unlink()
    # The original lowers to a module with another cache key, so the next process would compile it again.
    return export.deserialize(bytearray(content))


@functools.cache
def _get_code_version() -> list[str]:
    """Digests of the source files and library versions, or nothing if a file changed after it was imported."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    if not sources or any(path.stat().st_ctime > IMPORTED_AT for path in sources):
        return []
    return [*map(compute_file_digest, sources), *map(importlib.metadata.version, ("jax", "jaxlib", "flax"))]
