"""The runner, on stages that only wait, stop or fail."""

import signal
import threading
import time
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest
from jaxlib import xla_client

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.runtime import backend, cancellation, timing


@dataclass(frozen=True)
class ScriptedStage(Stage):
    """Its name selects its behavior."""

    kind = "scripted"
    dependencies: tuple = ()

    def run(self, work_directory):
        if self.name == "fail":
            raise UserError("the cause")
        if self.name == "signal":
            cancellation.requested.set()
        if self.name == "signal-thread":
            time.sleep(0.1)  # Until the main thread blocks.
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        if self.name in ("wait", "signal-thread"):
            cancellation.requested.wait(60)
            cancellation.raise_if_cancelled()
        return {}


def test_cancellation_is_raised_even_if_the_last_stage_finishes(tmp_path):
    with pytest.raises(cancellation.CancelledError):
        runner.run_stages([ScriptedStage("signal")], tmp_path, 1)
    assert ScriptedStage("signal").is_done(tmp_path) and not cancellation.requested.is_set()


def test_a_signal_that_a_worker_thread_receives_cancels_its_stage(tmp_path):
    """The kernel may select any thread, as it does when a suspended job is terminated."""
    stage = ScriptedStage("signal-thread")
    with pytest.raises(cancellation.CancelledError):
        runner.run_stages([stage], tmp_path, 1)
    assert not stage.is_done(tmp_path)


def test_a_failure_cancels_the_other_stages_and_is_the_error_raised(tmp_path):
    target_stages = [ScriptedStage("later", (ScriptedStage("fail"),)), ScriptedStage("wait")]
    with pytest.raises(UserError, match="the cause"):
        runner.run_stages(target_stages, tmp_path, 2)
    assert not list(tmp_path.glob("stages/*/stage.json")) and not target_stages[0].get_directory(tmp_path).exists()


@dataclass(frozen=True)
class ShardedStage(Stage):
    """Each attempt takes ten seconds, and the first is cancelled."""

    kind = "sharded"
    runs_on = "shards"

    def run(self, work_directory):
        attempts_path = work_directory / "attempts"
        with attempts_path.open("a") as file:
            file.write(".")
        if attempts_path.read_text() == ".":
            raise cancellation.CancelledError
        return {}


def test_the_time_of_a_cancelled_sharded_stage_is_counted(tmp_path, monkeypatch):
    attempts_path = tmp_path / "attempts"
    attempts_path.touch()
    monkeypatch.setattr(timing, "read_shared_clock", lambda added_stages=0: 10 * attempts_path.stat().st_size)
    with pytest.raises(cancellation.CancelledError):
        runner.run_stages([ShardedStage("decode")], tmp_path, 1)
    runner.run_stages([ShardedStage("decode")], tmp_path, 1)
    assert ShardedStage("decode").read_results(tmp_path)["seconds"] == 20


def test_concurrent_stages_split_the_elapsed_time(monkeypatch):
    wall_time = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: wall_time[0])
    with timing.share_clock() as first:
        wall_time[0] += 4
        with timing.share_clock() as second:
            wall_time[0] += 6
            assert (timing.read_shared_clock() - first, timing.read_shared_clock() - second) == pytest.approx((7, 3))
        with timing.share_clock(range(1, 2)) as on_other_device:
            wall_time[0] += 2
            assert timing.read_shared_clock() - on_other_device == pytest.approx(2)
        assert timing.read_shared_clock() - first == pytest.approx(9)


@dataclass(frozen=True)
class DeviceStage(Stage):
    """It ends only when `barrier` has all its parties, and reports the devices that it computed on."""

    kind = "device"
    runs_on = "device"
    barrier: threading.Barrier = field(metadata={"operational": True})

    def run(self, work_directory):
        self.barrier.wait(60)
        worker_device = backend.get_backend().submit(lambda device: device).result()
        used_devices = {worker_device, *backend.get_backend().devices, *jax.device_put(np.zeros(1)).devices()}
        return {"ids": [device.id for device in used_devices]}


def test_stages_run_concurrently_each_on_its_own_device(tmp_path, monkeypatch):
    devices = xla_client.make_cpu_client(num_devices=4).devices()
    simulated_backend = backend.Backend(devices, devices, "gpu")
    monkeypatch.setattr(backend, "_create_backend", lambda: simulated_backend)
    barrier = threading.Barrier(4)
    stages = [DeviceStage(f"stage-{index}", barrier) for index in range(4)]
    runner.run_stages(stages, tmp_path)
    results = [stage.read_results(tmp_path) for stage in stages]
    assert [(record["ids"], record["devices"]) for record in results] == [([index], 1) for index in range(4)]
