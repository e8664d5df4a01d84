"""The jobs that a run submits, with a mock in place of Slurm."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from ensemble_kd_jax.config.cluster import SlurmConfig
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline import slurm
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.pipeline.work_directory import read_statuses


@dataclass(frozen=True)
class HostStage(Stage):
    kind = "host"
    dependencies: tuple = ()

    def run(self, work_directory):
        return {}


class InputStage(HostStage):
    validates_input = True


class ShardedStage(HostStage):
    runs_on = "shards"

    def run_partition(self, work_directory, index, count):
        (self.get_directory(work_directory) / f"partition-{index}-of-{count}").touch()


MODEL = HostStage("model")
DECODE = ShardedStage("decode", (MODEL,))
TEXT = InputStage("text")


@pytest.fixture
def queue_lines(monkeypatch, tmp_path):
    """The lines that squeue prints, without the work directory's suffix."""
    lines = []
    suffix = slurm._get_job_suffix(tmp_path)
    (tmp_path / slurm.LOG_DIRECTORY).mkdir()
    monkeypatch.setattr(slurm, "shutil", SimpleNamespace(which=bool))
    monkeypatch.setattr(slurm, "_run_command", lambda *_: "".join(f"{line}{suffix}\n" for line in lines))
    return lines


def test_jobs_depend_on_their_inputs_and_on_input_validation(queue_lines, tmp_path, monkeypatch):
    jobs = []

    def submit_job(submitter, name, tasks, dependency_ids, gpu_count):
        jobs.append((name, set(dependency_ids), gpu_count))
        for task in tasks:
            task()
        return name

    monkeypatch.setattr(slurm._Submitter, "submit_job", submit_job)
    stages = [DECODE, TEXT]
    slurm.run_on_slurm(
        lambda: stages, stages, (tmp_path / "report").touch, tmp_path, SlurmConfig(gpus=4, decode_jobs=2)
    )
    assert jobs[:-1] == [
        (TEXT.key, set(), None),
        (MODEL.key, {TEXT.key}, None),
        (f"{DECODE.key}.shards", {TEXT.key, MODEL.key}, 1),
        (DECODE.key, {f"{DECODE.key}.shards"}, 1),
    ]
    assert jobs[-1][1] == {TEXT.key, MODEL.key, DECODE.key} and (tmp_path / "report").exists()
    assert {path.name for path in tmp_path.rglob("partition-*")} == {"partition-0-of-2", "partition-1-of-2"}


def test_statuses_and_errors_come_from_the_queue_and_the_latest_log(queue_lines, tmp_path, monkeypatch):
    queue_lines += [f"7 RUNNING {DECODE.key}.shards", f"7 PENDING {DECODE.key}.shards", f"8 PENDING {TEXT.key}"]
    log_directory = tmp_path / slurm.LOG_DIRECTORY / MODEL.key
    log_directory.mkdir()
    for name, content in {"9_0": "ekd: old", "10_0": "killed", "10_1": "ekd: the cause\nexit 1"}.items():
        (log_directory / f"{name}_log.out").write_text(content)
    statuses = slurm.add_job_states(read_statuses(tmp_path, [DECODE.key, TEXT.key, MODEL.key]), tmp_path)
    assert [(status.state, status.note) for status in statuses] == [
        ("running", "job 7"),
        ("queued", "job 8"),
        ("failed", str(log_directory / "10_1_log.out")),
    ]
    monkeypatch.setattr(slurm._Submitter, "submit_job", lambda *arguments, **options: "11")
    with pytest.raises(UserError, match=r"job of model ended unfinished.* ends: the cause$"):
        slurm.run_on_slurm(list, [MODEL], list, tmp_path, SlurmConfig())
