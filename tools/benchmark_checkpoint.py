"""Time how long a checkpoint blocks training, with processes that join on loopback and simulate CPU devices.

  python tools/benchmark_checkpoint.py --size base --hosts 2

"Synchronous" is the alternative: all hosts gather the whole state and then wait while the leader writes it.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.cluster import PodConfig
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.train.checkpoints import CheckpointStore, TrainProgress
from ensemble_kd_jax.train.optimizer import TrainState
from ensemble_kd_jax.train.step import create_trainer


def time_checkpoint(save: Callable[[CheckpointStore], None], directory: Path) -> tuple[float, float]:
    """Return the seconds until `save` returns on the slowest host, and until the checkpoint is complete."""
    with CheckpointStore(directory) as store:
        distributed.run_on_all_hosts(lambda: None)
        started_at = time.perf_counter()
        save(store)
        blocking_seconds = time.perf_counter() - started_at
        store.wait_until_written()
        return max(distributed.run_on_all_hosts(lambda: blocking_seconds)), time.perf_counter() - started_at


def measure_checkpoints(arguments: argparse.Namespace, shard_count: int) -> None:
    backend = get_backend()
    network_config = TransformerConfig(SIZES[arguments.size], arguments.vocabulary)
    objective = TranslationObjective(network_config, backend.get_compute_config("auto"))
    state = TrainState.from_weights(network_config.init_params(0))
    state = state.map_weights(lambda _: state.weights)  # Zero moments would compress too well.
    trainer = create_trainer(objective, LossInputs(0.1, 0.1), TrainConfig(shards=shard_count), state, backend)

    def save_synchronously(store: CheckpointStore) -> None:
        whole_state = trainer.copy_state().to_dict()
        distributed.run_on_leader(lambda: (store.start_save(whole_state, TrainProgress()), store.wait_until_written()))

    def save_asynchronously(store: CheckpointStore) -> None:
        store.start_save(trainer.copy_local_state(), TrainProgress())

    for method, save in (("synchronous", save_synchronously), ("asynchronous", save_asynchronously)):
        times = [time_checkpoint(save, arguments.directory / method) for _ in range(arguments.repeats)]
        blocking_seconds, total_seconds = map(statistics.median, zip(*times, strict=True))
        if distributed.is_leader():
            print(f"| {shard_count} | {method} | {blocking_seconds:.2f} | {total_seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--vocabulary", type=int, default=32_000)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="on the disk to measure (default: the temporary directory)")
    parser.add_argument("--join", nargs=2, help=argparse.SUPPRESS)  # The coordinator's address and the host's index.
    arguments = parser.parse_args()
    if arguments.join:
        jax.config.update("jax_platforms", "cpu")
        with distributed.connect_cluster(PodConfig(arguments.join[0], arguments.hosts, int(arguments.join[1]))):
            for shard_count in (1, 0):
                measure_checkpoints(arguments, shard_count)
        return
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    print("| train.shards | checkpoint | seconds blocked | seconds until complete |\n|---|---|---:|---:|", flush=True)
    with TemporaryDirectory(dir=arguments.directory) as directory:
        command = [sys.executable, *sys.argv, "--directory", directory, "--join", address]
        hosts = [subprocess.Popen([*command, str(index)]) for index in range(arguments.hosts)]
        sys.exit(max(abs(host.wait()) for host in hosts))


if __name__ == "__main__":
    main()
