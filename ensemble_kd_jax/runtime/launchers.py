"""The arguments of `jax.distributed.initialize`, from the pod's config and the launcher's environment variables."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any

from ensemble_kd_jax.config.cluster import PodConfig
from ensemble_kd_jax.errors import UserError

_VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def build_initialize_options(pod: PodConfig, environment: Mapping[str, str]) -> dict[str, Any]:
    """Return keyword arguments for `jax.distributed.initialize`. JAX's own variables in `environment` prevail."""
    options: dict[str, Any] = {
        "heartbeat_timeout_seconds": pod.lost_seconds,
        "shutdown_timeout_seconds": pod.lost_seconds,  # How long a host that failed alone waits for the others.
    }
    if pod.coordinator == "auto":
        address = environment.get("JAX_COORDINATOR_ADDRESS", "")
    elif re.fullmatch(r".+:\d+", pod.coordinator) and pod.host is not None and pod.host < (pod.hosts or 0):
        address = pod.coordinator
        options |= {"coordinator_address": address, "num_processes": pod.hosts, "process_id": pod.host}
        options["cluster_detection_method"] = "deactivate"
    else:
        raise UserError("pod.coordinator is auto, or ADDRESS:PORT together with pod.hosts and a pod.host below that.")
    if _is_bindable(address) and "JAX_COORDINATOR_BIND_ADDRESS" not in environment:
        options["coordinator_bind_address"] = address  # JAX's default is every interface.
    if not environment.get("JAX_LOCAL_DEVICE_IDS") and (device_ids := select_local_devices(environment)) is not None:
        options["local_device_ids"] = device_ids
    return options


def _is_bindable(address: str) -> bool:
    """Whether HOST:PORT means one interface on all hosts. Debian resolves a machine's own name to loopback."""
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(re.fullmatch(r"(ip6-|.+\.)?localhost(\.localdomain)?\.?", host))
    return True


def select_local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Divide a node's GPUs equally among its Slurm or Open MPI tasks, and return this task's.

    JAX's default, the GPU whose index is the task's local rank, idles the other GPUs of a node with one task, and does
    not exist where the launcher shows each task only its own GPU.

    Returns:
        Indices into the visible GPUs; an empty list for all of them; None if there is no launcher.
    """
    if not (local_task := _get_local_task(environment)):
        return None
    local_rank, task_count = local_task
    if task_count == 1:
        return []
    visible_ids = next(filter(None, map(environment.get, _VISIBLE_DEVICE_VARIABLES)), None)
    if visible_ids is None:
        return [local_rank]
    visible_count = len(visible_ids.split(","))
    node_gpu_count = int(environment.get("SLURM_GPUS_ON_NODE", visible_count))
    if node_gpu_count > task_count and node_gpu_count % task_count:
        raise UserError(
            f"This node's {node_gpu_count} GPUs cannot be divided equally among its {task_count} tasks. "
            "Start one task per node, or one per GPU."
        )
    task_gpu_count = max(1, node_gpu_count // task_count)
    if visible_count <= task_gpu_count:
        return []
    return [(local_rank * task_gpu_count + offset) % visible_count for offset in range(task_gpu_count)]


def _get_local_task(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Return this task's rank within its node and the node's task count, or None outside mpirun and srun."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # First, since mpirun starts its daemons through srun.
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # As in "8(x3),4".
    task_counts = [int(task_count) for task_count, node_count in runs for _ in range(int(node_count or 1))]
    return int(environment["SLURM_LOCALID"]), task_counts[int(environment["SLURM_NODEID"])]
