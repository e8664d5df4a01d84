"""A real Slurm of one node, on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import (
    ONE_TEACHER,
    REPOSITORY,
    assert_process_succeeds,
    build_run_arguments,
    find_free_port,
    find_stage_directory,
    has_matching_file,
    load_system_weights,
    read_report,
    start_command,
)

CLUSTER_SCRIPT = REPOSITORY / "tools" / "one_node_slurm.sh"
SLURM_SETTINGS = {"slurm__partition": "main", "slurm__gpus": 2, "slurm__cpus": 1}


def read_command_output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def preempt_jobs():
    subprocess.run(["sbatch", "-p", "urgent", "-c", "2", "-o", "/dev/null", "--wrap", "sleep 1"], check=True)


def wait_until(condition, timeout=400):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, read_command_output("squeue")
        time.sleep(0.2)


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("Slurm is not installed (Debian: slurm-wlm)")
    directory = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    with subprocess.Popen([CLUSTER_SCRIPT, directory, str(find_free_port()), str(find_free_port())]) as daemons:
        try:
            wait_until(lambda: (directory / "node.log").exists() and "idle" in read_command_output("sinfo"), 30)
            yield
        finally:
            daemons.terminate()


@pytest.mark.long
def test_swel_runs_as_jobs_through_preemptions_and_a_time_warning(
    cluster, finished_work_directory, corpus_directory, tmp_path, ekd
):
    def wait_for_training(name):
        wait_until(lambda: has_matching_file(work_directory / "stages", f"{name}-*/metrics.jsonl"))

    def read_logs(name):
        return [path.read_text() for path in work_directory.glob(f"slurm/{name}-*/*_log.out")]

    work_directory = tmp_path / "my work"
    arguments = build_run_arguments(
        corpus_directory, work_directory, control=False, slurm__decode_jobs=2, **SLURM_SETTINGS
    )
    first_process = start_command(*arguments)
    wait_for_training("teacher")
    preempt_jobs()
    wait_until(lambda: any("progress saved" in log for log in read_logs("teacher")))
    subprocess.run(["scontrol", "update", "PartitionName=main", "GraceTime=0"], check=True)
    first_process.send_signal(signal.SIGINT)
    first_process.communicate()
    status = ekd("status", "--workdir", work_directory)
    assert "queued" in status and "job " in status and "failed" not in status

    second_process = start_command(*arguments)
    wait_for_training("sel-1")
    status_lines = ekd("status", "--workdir", work_directory).splitlines()
    job_id = next(line for line in status_lines if line.startswith("sel-1")).split()[-1]
    subprocess.run(["scancel", "--signal=USR2", job_id], check=True)
    wait_for_training("swel")
    preempt_jobs()
    assert "swel" in assert_process_succeeds(second_process)[0]
    (log,) = read_logs("sel-1")
    assert "Stopped, with the progress saved" in log
    (log,) = read_logs("swel")  # The second command resubmitted no job.
    assert "PREEMPTION" in log and "progress saved" in log
    assert len(read_logs("decode-ensemble")) == 3
    for name in read_report(work_directory)["systems"]:
        expected_weights = load_system_weights(finished_work_directory, name)
        np.testing.assert_equal(load_system_weights(work_directory, name), expected_weights)
    translations = {
        (find_stage_directory(directory, "decode-ensemble-l2r") / "translations.txt").read_bytes()
        for directory in (work_directory, finished_work_directory)
    }
    assert len(translations) == 1


@pytest.mark.long
def test_a_failed_job_is_reported_with_its_message(cluster, corpus_directory, tmp_path, ekd):
    def read_error(data_directory, work_directory, **changes):
        """Run in a subprocess, since importing submitit closes this process's logging streams."""
        process = start_command(*build_run_arguments(data_directory, work_directory, **SLURM_SETTINGS | changes))
        return process.communicate(timeout=200)[1].decode().splitlines()[-1]

    data_directory = shutil.copytree(corpus_directory, tmp_path / "data")
    (data_directory / "valid.de").write_text("Eine Zeile.\n")
    assert "must align line by line" in read_error(data_directory, tmp_path / "work", **ONE_TEACHER)
    assert "failed" in ekd("status", "--workdir", tmp_path / "work")
    assert "partition" in read_error(corpus_directory, tmp_path / "other", slurm__partition="no")


# Joins the pod as `ekd run` does, and prints the node's GPUs that JAX's CUDA client would open.
DEVICE_PROGRAM = """
import json, os, jax
from ensemble_kd_jax.config.cluster import PodConfig
from ensemble_kd_jax.runtime import distributed

with distributed.connect_cluster(PodConfig(coordinator="auto")):
    visible_ids = [int(id) for id in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    selection = jax.config.values["jax_cuda_visible_devices"]
    used_ids = visible_ids if selection == "all" else [visible_ids[int(index)] for index in selection.split(",")]
    assignment = distributed.run_on_all_hosts(lambda: used_ids)
    if distributed.is_leader():
        with open(os.environ["ASSIGNMENT_PATH"], "w") as file:
            json.dump(assignment, file)
"""


@pytest.mark.long
def test_srun_tasks_use_every_allocated_gpu_once(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("ASSIGNMENT_PATH", str(tmp_path / "assignment.json"))
    expected_assignments = {
        "--ntasks-per-node=1 --gpus-per-node=4": [[0, 1, 2, 3]],
        "--ntasks=4 --overcommit --gpus-per-task=1": [[0], [1], [2], [3]],
        "--ntasks=2 --gpus-per-node=2": [[0], [1]],
        "--ntasks=2 --gpus-per-node=4": [[0, 1], [2, 3]],
        "--ntasks=2 --gpus-per-task=2": [[0, 1], [2, 3]],
    }
    for options, expected in expected_assignments.items():
        monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"127.0.0.1:{find_free_port()}")
        command = ["srun", "--kill-on-bad-exit", *options.split(), sys.executable, "-c", DEVICE_PROGRAM]
        subprocess.run(command, check=True, timeout=200)
        assert json.loads((tmp_path / "assignment.json").read_text()) == expected, options
