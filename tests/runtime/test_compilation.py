"""Launches of compiled functions, and traced functions that are stored on disk."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import create_backend
from jaxlib import xla_client

from ensemble_kd_jax.runtime import compilation
from ensemble_kd_jax.runtime.backend import Backend


@pytest.fixture
def call_exported(tmp_path, monkeypatch):
    """Calls an exported function as a new process would, and returns its result and whether it was traced."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    traced_factors = []

    def scale_values(factor, values):
        traced_factors.append(factor)
        return (values["x"] * factor,)

    def call_exported(factor, size=2):
        traced_factors.clear()
        function = compilation.ExportedFunction(lambda x: x.tolist(), scale_values)
        return function(factor, {"x": np.ones(size, np.float32)}), bool(traced_factors)

    return call_exported


def test_a_trace_is_reused_only_for_the_same_static_argument_shapes_and_code(call_exported, monkeypatch):
    assert [call_exported(2), call_exported(2)] == [([2, 2], True), ([2, 2], False)]
    assert [call_exported(3), call_exported(2, size=1)] == [([3, 3], True), ([2], True)]
    monkeypatch.setattr(compilation, "_get_code_version", lambda: ["changed"])
    assert [call_exported(2), call_exported(2)] == [([2, 2], True), ([2, 2], False)]


def test_no_trace_is_stored_if_the_source_changed_after_import(call_exported, monkeypatch):
    monkeypatch.setattr(compilation, "IMPORTED_AT", 0)
    monkeypatch.setattr(compilation, "_get_code_version", compilation._get_code_version.__wrapped__)
    assert [call_exported(2), call_exported(2)] == [([2, 2], True)] * 2


def test_a_corrupt_trace_is_replaced_and_old_traces_are_evicted(call_exported, tmp_path, monkeypatch):
    call_exported(2)
    (path,) = tmp_path.glob("cache/*/traces/*")
    path.write_bytes(path.read_bytes()[:-9])
    assert [call_exported(2), call_exported(2)] == [([2, 2], True), ([2, 2], False)]
    monkeypatch.setattr(compilation, "MAX_STORED_TRACES", 1)
    call_exported(3)
    assert len(list(path.parent.iterdir())) == 1


def test_an_unwritable_cache_is_ignored(call_exported, tmp_path):
    (tmp_path / "cache").write_text("")
    assert [call_exported(2), call_exported(2)] == [([2, 2], True)] * 2


def test_a_gpu_runs_one_launch_at_a_time(monkeypatch):
    events = []

    def record_launch(index):
        events.append(index)
        time.sleep(0.01)  # Releases the GIL, as a launch does.
        events.append(index)

    monkeypatch.setattr(compilation, "get_backend", lambda: create_backend("gpu"))
    monkeypatch.setattr(compilation.JitFunction, "jitted", staticmethod(record_launch))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: compilation.JitFunction(record_launch)(index), range(8)))
    assert len(events) == 16 and events[::2] == events[1::2]


def test_launches_on_different_gpus_overlap(monkeypatch):
    devices = xla_client.make_cpu_client(num_devices=2).devices()
    simulated_backend = Backend(devices, devices, "gpu")
    barrier = threading.Barrier(2)
    monkeypatch.setattr(compilation, "get_backend", lambda: simulated_backend)
    monkeypatch.setattr(compilation.JitFunction, "jitted", staticmethod(lambda _: barrier.wait(60)))
    with ThreadPoolExecutor(2) as pool:
        arrays = [jax.device_put(np.zeros(1), device) for device in devices]
        assert sorted(pool.map(compilation.JitFunction(print), arrays)) == [0, 1]
