"""Real processes that join through jax.distributed on loopback, each with two simulated devices."""

import json
import shutil
import signal
import time

import numpy as np
import pytest
from helpers import (
    ONE_TEACHER,
    QUICK_SETTINGS,
    assert_process_succeeds,
    build_run_arguments,
    create_host_cache,
    find_free_port,
    find_stage_directory,
    has_matching_file,
    load_system_weights,
    read_report,
    start_command,
)
from test_interruptions import wait_for_file

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader, HintBatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.storage import gcs

# Rounding errors must not change a beam search, or the students of the two runs would have different data.
REPRODUCIBLE_SETTINGS = {
    "train__precision": "float32",
    "train__learning_rate": 1e-3,
    "train__steps": 4,
    "decode__precision": "float32",
    "decode__beam": 1,
    "decode__length_ratio": 0,
    "decode__length_extra": 3,
}
HOST_COUNT = 2


@pytest.fixture
def start_pod(tmp_path, session_directory):
    """Starts one `ekd run` process for each host. "{host}" in `work_directory` is replaced by the host's index."""
    processes = []

    def start_hosts(data_directory, work_directory, program=("-m", "ensemble_kd_jax"), **changes):
        changes |= {"pod__coordinator": f"127.0.0.1:{find_free_port()}", "pod__hosts": HOST_COUNT}
        for host in range(HOST_COUNT):
            cache_directory = create_host_cache(tmp_path / f"host-{host}", session_directory)
            environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(cache_directory)}
            host_directory = str(work_directory).format(host=host)
            arguments = build_run_arguments(data_directory, host_directory, pod__host=host, **changes)
            processes.append(start_command(*arguments, env=environment, program=program))
        return processes[-HOST_COUNT:]

    yield start_hosts
    for process in processes:
        process.kill()


def read_training_metrics(work_directory, name):
    lines = (find_stage_directory(work_directory, name) / "metrics.jsonl").read_text().splitlines()
    return [event[key] for event in map(json.loads, lines) for key in ("loss", "gradient_norm") if key in event]


def assert_training_close(actual_directory, expected_directory, name, tolerance=1e-4):
    expected_metrics = read_training_metrics(expected_directory, name)
    assert read_training_metrics(actual_directory, name) == pytest.approx(expected_metrics, rel=tolerance)
    actual_weights = load_system_weights(actual_directory, name)
    for key, expected_weight in load_system_weights(expected_directory, name).items():
        if not key.endswith("key_value.bias"):  # The gradient of a key bias is only rounding noise.
            np.testing.assert_allclose(actual_weights[key], expected_weight, atol=tolerance)


@pytest.mark.parametrize("parallel", [0, pytest.param(1, marks=pytest.mark.long)])
def test_two_hosts_that_share_only_a_bucket_run_swel_as_one_process_does(
    start_pod, bucket, corpus_directory, tmp_path, ekd, parallel
):
    """Each model is sharded over one host's devices or, with `parallel=1`, over those of both hosts."""
    for path in corpus_directory.iterdir():
        bucket.blob(f"corpus/{path.name}").upload_from_filename(path)
    changes = REPRODUCIBLE_SETTINGS | {"control": False, "teachers__r2l": 0, "distil__outputs": "ensembles"}
    pod_changes = {"parallel": parallel, "train__shards": 0 if parallel else 2, "train__checkpoint_seconds": 0}
    hosts = start_pod("gs://bucket/corpus", "gs://bucket/work", **changes, **pod_changes)
    single_directory = tmp_path / "single"
    ekd(*build_run_arguments(corpus_directory, single_directory, **changes))
    (leader_output, leader_log), (follower_output, _) = map(assert_process_succeeds, hosts)
    assert "gs://bucket/work/report.html" in leader_output and "swel" not in follower_output
    pod_directory = gcs.get_local_path("gs://bucket/work")
    gcs.download_path(pod_directory)
    directories = (pod_directory, single_directory)
    for name in ("teacher-l2r-1", "sel-2", "swel"):
        assert_training_close(pod_directory, single_directory, name)
        assert len({read_report(directory)["systems"][name]["target_tokens"] for directory in directories}) == 1
    paths = [find_stage_directory(directory, "decode-ensemble-l2r") / "translations.txt" for directory in directories]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert not list(pod_directory.glob("stages/*/partial"))
    if parallel:
        assert list(tmp_path.glob("host-1/*/buckets/work/bucket/work/stages/decode-*/partial"))  # It wrote shards.
    else:
        assert "teacher-l2r-2: running on host 1" in leader_log


def test_a_decoding_stage_reuses_the_shards_of_its_partitions(work_directory, corpus_directory, monkeypatch):
    experiment = Experiment.from_config(loading.load_config("tiny", QUICK_SETTINGS | {"data.dir": corpus_directory}))
    stage = next(stage for stage in sort_topologically(experiment.target_stages) if stage.name == "decode-ensemble-l2r")
    expected = stage.get_output_path(work_directory).read_bytes()
    shutil.rmtree(stage.get_directory(work_directory))
    for index in range(5):  # One more than there are shards.
        runner.run_partition(stage, work_directory, index, 5)
    monkeypatch.delattr(Translator, "generate_nbest")
    runner.run_stage(stage, work_directory)
    assert stage.get_output_path(work_directory).read_bytes() == expected


@pytest.mark.parametrize("host_count", [2, 7])
def test_the_hosts_batches_partition_the_global_batch_and_its_hints(host_count):
    corpus = Corpus.from_sentences([[9] * (3 + n % 5) for n in range(60)], [[10 + n] * (2 + n % 7) for n in range(60)])
    states = np.arange((corpus.pairs["source_length"] + 1).sum(), dtype=np.float32)[:, None]
    base_loader = BatchLoader(corpus, packing.pack_corpus(corpus), 160, order="l2r", seed=1)
    loader = HintBatchLoader(base_loader, "source", states, mean=0, deviation=1)

    def list_rows(batch):
        hints = (batch.hints[0][..., 0] * batch.hints[1]).tolist()
        return [row for row in zip(batch.labels.tolist(), batch.seeds.tolist(), hints, strict=True) if any(row[0])]

    local_batches = [loader.shard_for_host(index, host_count)[3] for index in range(host_count)]
    assert len({batch.labels.shape for batch in local_batches}) == 1
    assert sorted(row for batch in local_batches for row in list_rows(batch)) == sorted(list_rows(loader[3]))


def wait_for_checkpoint(work_directory, hosts):
    started_at = time.time()
    while not has_matching_file(work_directory / "stages", "teacher-*/partial/latest.json", started_at):
        assert all(host.poll() is None for host in hosts), [host.communicate() for host in hosts]
        time.sleep(0.01)


@pytest.mark.long
def test_a_run_resumes_after_a_signal_and_lost_hosts_and_finishes_on_one_host(
    start_pod, corpus_directory, tmp_path, ekd
):
    changes = ONE_TEACHER | REPRODUCIBLE_SETTINGS
    changes |= {"train__steps": 250, "train__learning_rate": 1e-4, "train__validate_every": 250}
    pod_changes = changes | {"train__checkpoint_seconds": 0.3, "pod__lost_seconds": 10, "parallel": 1}
    work_directory = tmp_path / "work"

    hosts = start_pod(corpus_directory, work_directory, train__shards=0, **pod_changes)
    wait_for_checkpoint(work_directory, hosts)
    hosts[1].terminate()
    for host in hosts:
        assert b"The same command resumes" in host.communicate(timeout=100)[1] and host.returncode == 130

    for lost_index, signal_number in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)):
        hosts = start_pod(corpus_directory, work_directory, **pod_changes)
        wait_for_checkpoint(work_directory, hosts)
        hosts[lost_index].send_signal(signal_number)
        remaining_host = hosts[1 - lost_index]
        stderr = remaining_host.communicate(timeout=100)[1].decode()
        print(lost_index, signal_number, stderr[-2500:])
        assert remaining_host.returncode and ("lost contact" in stderr or "another task died" in stderr)
        assert "Traceback" not in stderr
        hosts[lost_index].kill()

    assert "interrupted" in ekd("status", "--workdir", work_directory)
    ekd(*build_run_arguments(corpus_directory, work_directory, **changes))
    ekd(*build_run_arguments(corpus_directory, tmp_path / "single", **changes))
    assert_training_close(work_directory, tmp_path / "single", "teacher-l2r-1", tolerance=1e-3)


@pytest.mark.long
def test_stages_on_separate_hosts_stop_together_and_resume(start_pod, corpus_directory, tmp_path, ekd):
    changes = (
        ONE_TEACHER | REPRODUCIBLE_SETTINGS | {"teachers__l2r": 2, "train__steps": 150, "train__learning_rate": 1e-4}
    )
    work_directory = tmp_path / "work"
    hosts = start_pod(corpus_directory, work_directory, train__shards=2, **changes)
    wait_for_file(hosts[1], work_directory, ["teacher-l2r-2-*/metrics.jsonl"])
    hosts[0].terminate()
    for host in hosts:
        assert b"The same command resumes" in host.communicate(timeout=300)[1] and host.returncode == 130
    assert list(work_directory.glob("stages/teacher-l2r-2-*/partial/checkpoint-*/part-1.safetensors"))
    ekd(*build_run_arguments(corpus_directory, work_directory, **changes))
    ekd(*build_run_arguments(corpus_directory, tmp_path / "single", **changes))
    assert_training_close(work_directory, tmp_path / "single", "teacher-l2r-2", tolerance=1e-3)


# Prints the number of calls that the training thread had made to the coordinator at each step, and the keys left there.
COUNTING_SCRIPT = """
import json, sys, threading
from unittest import mock
from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.train.step import MeshTrainer

class CountingStore:
    def __getattr__(self, name):
        calls.append(threading.current_thread())
        return getattr(store, name)

def run_counted_step(*arguments, run_step=MeshTrainer.run_step):
    global store
    if not call_counts:
        store = distributed._store
        distributed._store = CountingStore()
    call_counts.append(calls.count(threading.current_thread()))
    return run_step(*arguments)

calls = []
call_counts = []
with mock.patch.object(MeshTrainer, "run_step", run_counted_step):
    assert main(sys.argv[1:]) == 0
print(json.dumps([call_counts, len(calls), distributed.run_on_all_hosts(lambda: len(store.key_value_dir_get("ekd")))]))
"""


@pytest.mark.long
def test_no_step_calls_the_coordinator_and_its_keys_are_deleted(start_pod, corpus_directory, tmp_path):
    changes = ONE_TEACHER | REPRODUCIBLE_SETTINGS | {"train__steps": 45, "train__checkpoint_seconds": 0, "parallel": 1}
    for host in start_pod(corpus_directory, tmp_path / "work", ("-c", COUNTING_SCRIPT), **changes):
        step_call_counts, call_count, key_counts = json.loads(assert_process_succeeds(host)[0].splitlines()[-1])
        assert step_call_counts == [0] * 45
        assert call_count > 50 and max(key_counts) < 15


@pytest.mark.long
def test_hosts_without_a_shared_disk_are_rejected(start_pod, corpus_directory, tmp_path):
    for host in start_pod(corpus_directory, tmp_path / "work-{host}", parallel=1, **ONE_TEACHER):
        assert b"shared disk or gs://" in host.communicate(timeout=100)[1] and host.returncode == 1


@pytest.mark.parametrize("changes", [{"pod__coordinator": "yes"}, {"pod__coordinator": "127.0.0.1:1", "pod__hosts": 2}])
def test_an_incomplete_pod_config_is_rejected(ekd, corpus_directory, tmp_path, changes):
    assert "pod.hosts and a pod.host" in ekd(*build_run_arguments(corpus_directory, tmp_path, **changes), fails=True)
