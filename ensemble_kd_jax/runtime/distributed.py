"""Several hosts that run one command, through jax.distributed. On a single host every call here is a plain call.

Hosts agree through the coordinator's key-value store, where they can wait for hours, and never through the devices.
Within a channel, they must all call `run_on_leader` and `run_on_all_hosts` in the same order, with functions whose
results suit JSON.
"""

import contextlib
import json
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ensemble_kd_jax.config.cluster import PodConfig
from ensemble_kd_jax.errors import UserError, format_user_error
from ensemble_kd_jax.runtime import cancellation, launchers, progress
from ensemble_kd_jax.runtime.progress import logger

host_index = 0  # `jax.process_index()`.
host_count = 1
# The host of the coordinator. JAX lets only that host write the compilation cache, and the leader compiles the most.
# A TPU slice orders its hosts by topology, so there the index need not be 0.
leader_index = 0
_store: Any = None


@dataclass
class _Channel:
    call_count: int = 0
    written_keys: list[str] = field(default_factory=list)  # By this host, and not deleted yet.


_channels: defaultdict[str, _Channel] = defaultdict(_Channel)
_channel_name = ContextVar[str | None]("channel_name", default="main")


@contextlib.contextmanager
def use_channel(name: str | None) -> Iterator[None]:
    """In the block, this thread's calls are ordered independently of other channels. With None, it acts as one host."""
    token = _channel_name.set(name)
    try:
        yield
    finally:
        _channel_name.reset(token)


def get_partition() -> tuple[int, int]:
    """Return this host's index among the hosts of the current channel, and their number."""
    return (host_index, host_count) if _channel_name.get() else (0, 1)


def is_leader() -> bool:
    return host_index == leader_index or not _channel_name.get()


@contextlib.contextmanager
def connect_cluster(pod: PodConfig) -> Iterator[None]:
    """Join the pod, if there is one. Only the leader prints progress, and a signal to any host cancels all."""
    if not pod.coordinator:
        yield
        return
    if _store is None:
        _initialize_jax(pod)
    leader_name = run_on_leader(socket.gethostname)
    logger.info(f"This is host {host_index} of {host_count}. Host {leader_index}, {leader_name}, shows the progress.")
    is_leaving = threading.Event()
    stop_key = f"ekd/stop/{_channels['main'].call_count}"
    relay = threading.Thread(target=_relay_cancellation, args=(stop_key, is_leaving), daemon=True)
    with cancellation.handle_signals(), contextlib.nullcontext() if is_leader() else progress.suppress_output():
        relay.start()
        try:
            yield
        finally:
            is_leaving.set()
            relay.join(5)


def _initialize_jax(pod: PodConfig) -> None:
    global host_index, host_count, leader_index, _store
    options = launchers.build_initialize_options(pod, os.environ)

    import jax
    from jax._src.distributed import global_state  # The store has no public name.

    jax.config.update("jax_enable_preemption_service", False)  # It would handle SIGTERM itself.
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        needs_kubernetes = pod.coordinator == "auto" and "KUBERNETES_SERVICE_HOST" in os.environ
        hint = " On Kubernetes, detection requires: pip install 'jax[k8s]'" if needs_kubernetes else ""
        raise UserError(f"Could not join the pod at pod.coordinator={pod.coordinator}: {error}{hint}") from error
    # JAX's backend starts only when every host asks for it, so this cannot wait for a stage that one runs alone.
    host_index = jax.process_index()
    host_count = jax.process_count()
    _store = global_state.client
    leader_index = run_on_all_hosts(lambda: global_state.process_id).index(0)


def _relay_cancellation(key: str, is_leaving: threading.Event) -> None:
    while not is_leaving.wait(0.3):
        with contextlib.suppress(RuntimeError):  # There is no such key yet.
            if cancellation.requested.is_set():
                _store.key_value_set(key, "stop", allow_overwrite=True)
            elif _store.key_value_try_get(key):
                cancellation.requested.set()


def run_on_leader[T](function: Callable[[], T]) -> T:
    """The leader calls the function, and every host gets its result or its failure."""
    return _run_on_hosts(range(leader_index, leader_index + 1), function)[0]


def run_on_all_hosts[T](function: Callable[[], T]) -> list[T]:
    """Every host calls the function, and gets all the results or the first failure."""
    return _run_on_hosts(range(host_count), function)


def _run_on_hosts[T](callers: range, function: Callable[[], T]) -> list[T]:
    if host_count == 1 or not (channel_name := _channel_name.get()):
        return [function()]
    channel = _channels[channel_name]
    channel.call_count += 1
    key = f"ekd/{channel_name}/{channel.call_count}"
    failure = None
    if host_index in callers:
        try:
            with use_channel(None):
                outcome: dict[str, Any] = {"result": function()}
        except cancellation.CancelledError:
            outcome = {}
        except Exception as error:
            outcome = {"failure": f"{socket.gethostname()}: {format_user_error(error) or repr(error)}"}
            failure = error
            if callers[1:]:
                cancellation.requested.set()
        _store.key_value_set(f"{key}/{host_index}", json.dumps(outcome))
        channel.written_keys.append(f"{key}/{host_index}")
    outcomes = [_wait_for_outcome(f"{key}/{host}") for host in callers]
    # Every host has made this call, and so has read the keys of all earlier calls.
    while len(callers) == host_count and len(channel.written_keys) > 1:
        _store.key_value_delete(channel.written_keys.pop(0))
    for host, outcome in zip(callers, outcomes, strict=True):
        if "failure" in outcome:
            raise failure or UserError(f"On host {host}, {outcome['failure']}")
    if not all(outcomes):
        raise cancellation.CancelledError
    return [outcome["result"] for outcome in outcomes]


def _wait_for_outcome(key: str) -> dict[str, Any]:
    """It waits a second at a time, so that signals are seen. JAX ends the process if a host is lost meanwhile."""
    while True:
        try:
            return dict(json.loads(_store.blocking_key_value_get(key, 1000)))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
