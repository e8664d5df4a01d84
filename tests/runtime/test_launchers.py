"""Joining a pod, with mock launchers. tests/pipeline/test_slurm.py runs the same code under a real srun."""

import collections
import json
from unittest import mock

import jax
import pytest
from jax._src.distributed import global_state

from ensemble_kd_jax.config.cluster import PodConfig
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.runtime.launchers import build_initialize_options, select_local_devices

AUTO = PodConfig(coordinator="auto")
EIGHT_GPUS = "0,1,2,3,4,5,6,7"


def build_slurm_environment(tasks_per_node, local_rank, visible_ids, node_index=0):
    environment = {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURM_LOCALID": str(local_rank)}
    environment["SLURM_NODEID"] = str(node_index)
    return environment | ({"CUDA_VISIBLE_DEVICES": visible_ids, "SLURM_GPUS_ON_NODE": "8"} if visible_ids else {})


@pytest.mark.parametrize(
    ("tasks_per_node", "local_rank", "visible_ids", "expected"),
    [
        ("1(x4)", 0, EIGHT_GPUS, []),
        ("1(x4)", 0, None, []),  # The cluster does not schedule its GPUs.
        ("8(x2)", 3, None, [3]),
        ("8(x2)", 3, EIGHT_GPUS, [3]),
        ("8(x2)", 3, "3", []),  # --gpus-per-task=1
        ("8(x2)", 3, "0", []),  # The same in a device cgroup, which renumbers the GPUs.
        ("2(x2)", 1, "0,1,2,3", []),  # --gpus-per-task=4
        ("2(x2)", 1, EIGHT_GPUS, [4, 5, 6, 7]),
        ("8(x2)", 6, "4,5,6,7", [2]),  # --gpu-bind=closest
    ],
)
def test_slurm_tasks_divide_the_gpus_of_their_node(tasks_per_node, local_rank, visible_ids, expected):
    assert select_local_devices(build_slurm_environment(tasks_per_node, local_rank, visible_ids)) == expected


def test_the_task_count_is_that_of_this_node():
    environments = [build_slurm_environment("8(x2),2", 1, EIGHT_GPUS, node_index) for node_index in range(3)]
    assert list(map(select_local_devices, environments)) == [[1], [1], [4, 5, 6, 7]]


def test_open_mpi_prevails_over_the_step_of_its_daemons():
    environment = build_slurm_environment("1(x2)", 0, EIGHT_GPUS)
    assert select_local_devices(
        environment | {"OMPI_COMM_WORLD_LOCAL_RANK": "5", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
    ) == [5]


def test_an_unequal_division_is_rejected():
    with pytest.raises(UserError, match=r"8 GPUs .* 3 tasks"):
        select_local_devices(build_slurm_environment("3", 0, EIGHT_GPUS))


@pytest.mark.parametrize("pod", [AUTO, PodConfig(coordinator="127.0.0.1:7000", hosts=8, host=3)])
def test_devices_are_selected_unless_the_user_lists_them(pod):
    environment = build_slurm_environment("8", 3, EIGHT_GPUS)
    assert build_initialize_options(pod, environment)["local_device_ids"] == [3]
    assert "local_device_ids" not in build_initialize_options(pod, environment | {"JAX_LOCAL_DEVICE_IDS": "5"})
    assert "local_device_ids" not in build_initialize_options(pod, {})


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "[::1]", "localhost", "LOCALHOST", "ip6-localhost"])
def test_a_loopback_coordinator_listens_only_there(host):
    address = f"{host}:7000"
    pod = PodConfig(coordinator=address, hosts=2, host=0)
    assert build_initialize_options(pod, {})["coordinator_bind_address"] == address
    assert build_initialize_options(AUTO, {"JAX_COORDINATOR_ADDRESS": address})["coordinator_bind_address"] == address
    assert "coordinator_bind_address" not in build_initialize_options(pod, {"JAX_COORDINATOR_BIND_ADDRESS": "[::1]:1"})


def test_a_host_name_is_not_a_bind_address():
    assert "coordinator_bind_address" not in build_initialize_options(PodConfig("node1:7000", hosts=2, host=0), {})


@pytest.mark.parametrize(("process_index", "process_id"), [(0, 1), (1, 0)])
def test_the_leader_is_the_host_that_writes_the_compilation_cache(monkeypatch, process_index, process_id):
    """As on a TPU slice, whose worker 0 has the process index 1."""
    entries = {
        f"ekd/main/1/{1 - process_index}": json.dumps({"result": 1 - process_id}),
        "ekd/main/2/1": json.dumps({"result": "worker 0"}),
    }
    client = mock.Mock(key_value_set=entries.__setitem__, blocking_key_value_get=lambda key, _: entries[key])
    for name in ("host_index", "host_count", "leader_index", "_store"):
        monkeypatch.setattr(distributed, name, getattr(distributed, name))
    monkeypatch.setattr(distributed, "_channels", collections.defaultdict(distributed._Channel))
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(jax, "process_index", lambda: process_index)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(global_state, "client", client)
    monkeypatch.setattr(global_state, "process_id", process_id)
    distributed._initialize_jax(AUTO)
    assert distributed.is_leader() == (process_id == 0)
    assert distributed.run_on_leader(lambda: f"worker {process_id}") == "worker 0"


def test_failed_detection_on_kubernetes_names_the_extra(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=ValueError("No coordinator.")))
    with pytest.raises(UserError, match=r"jax\[k8s\]"), distributed.connect_cluster(AUTO):
        pass
